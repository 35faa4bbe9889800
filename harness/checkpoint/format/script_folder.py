"""A checkpoint whose files a script wrote. All that is added is `metadata.json`, and a list of checksums."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from harness.errors import cause_of
from harness.system.files import has_appeared, uncached, write_durably
from harness.text import one_line

METADATA_FILE = "metadata.json"
CHECKSUMS_FILE = ".checksums.json"
OUR_PART = ".harness"  # In an attached trainer's checkpoint, it holds what that library does not save.


def files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != CHECKSUMS_FILE:
            yield str(path.relative_to(folder)), path


def seal(folder: Path, metadata: Mapping[str, Any]) -> int:
    """Add the metadata and the checksums, and return the folder's size."""
    write_metadata(folder, metadata)
    files = dict(files_in(folder))
    # The metadata has no checksum, since it may be edited.
    checksums = {name: checksum_of(path) for name, path in files.items() if name != METADATA_FILE}
    write_durably(folder / CHECKSUMS_FILE, [json.dumps(checksums).encode()])
    return sum(path.stat().st_size for path in files.values())


def is_sealed(folder: Path) -> bool:
    return has_appeared(folder / CHECKSUMS_FILE)


def fault_in(folder: Path) -> str | None:
    path = folder / CHECKSUMS_FILE
    try:
        for name, checksum in dict(json.loads(uncached(path).read_bytes())).items():
            if checksum_of(path := folder / name) != checksum:
                return f"{one_line(str(path))} does not match its checksum"
    except OSError as error:
        return f"{one_line(str(path))} cannot be read: {cause_of(error)}"
    except (ValueError, TypeError):
        return f"{one_line(str(path))} is no list of checksums"
    return None


def read_metadata(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / METADATA_FILE).read_bytes())) if (folder / METADATA_FILE).exists() else {}


def write_metadata(folder: Path, metadata: Mapping[str, Any]) -> None:
    draft = folder / f"{METADATA_FILE}.partial"
    write_durably(draft, [json.dumps(metadata, indent=2).encode()])
    draft.rename(folder / METADATA_FILE)


def checksum_of(path: Path) -> str:
    digest: Any = xxhash.xxh3_64
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, digest).hexdigest())
