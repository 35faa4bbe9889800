"""Where a home is, and where it was last used. A difference means that it has been moved or copied."""

import json
import socket
from typing import Any

from harness.store.home import Home
from harness.system.files import exists_uncached


def present_identity(home: Home) -> dict[str, Any]:
    """Return where the home is. A move on one disk keeps the inode, and a restore in place keeps path and host."""
    return {"path": str(home.root), "host": socket.gethostname(), "inode": home.root.stat().st_ino}


def noted_identity(home: Home) -> dict[str, Any] | None:
    return dict(json.loads(home.identity_file.read_text())) if exists_uncached(home.identity_file) else None


def is_where_it_was(home: Home) -> bool:
    noted, now = noted_identity(home), present_identity(home)
    return noted is not None and (noted["path"], noted["inode"]) == (now["path"], now["inode"])
