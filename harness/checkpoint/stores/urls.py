"""Checks a URL that a user has given, and downloads the checkpoint that it names."""

import re
from pathlib import Path

from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.stores.remote import Remote, Runner
from harness.errors import InputError
from harness.system.libraries import check_installed

_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}


def check_store_library(url: str) -> None:
    scheme = url.partition(":")[0]
    if scheme not in _LIBRARIES:
        raise InputError(f"{scheme}:// is no object store that is known here. Use s3://, gs:// or az://, or a path.")
    check_installed(_LIBRARIES[scheme], f"Storage at {scheme}://")


def checked_url(given: str) -> str:
    """Return the URL of the checkpoint that a user means, or raise an InputError if it cannot name one."""
    check_store_library(given)
    scheme, _, path = given.partition("://")
    steps = path.rstrip("/").split("/")
    if ":" in steps[0] or "?" in path:  # not shown, since it may hold a password or a token
        raise InputError(
            f"A checkpoint's URL takes no port, password or query. Write it as {scheme}://BUCKET/FOLDER, "
            "and put the address and the credentials in the environment."
        )
    if not re.fullmatch(r"\w[\w.@-]*", steps[0]) or {"", ".", ".."} & set(steps):
        raise InputError(f"{given} names no place in a bucket. Write it as {scheme}://BUCKET/FOLDER.")
    return given.rstrip("/").removesuffix(f"/{MANIFEST_FILE}")


def download_checkpoint(runner: Runner, remote: Remote, folder: Path) -> Path:
    """Download a file, a checkpoint or the newest of a folder of them into `folder`, and return the copy's path."""
    target = folder / remote.url.rpartition("/")[2]  # Keep the name, which may be the only record of the step number.
    runner.run("download_newest", remote, str(target))
    return target / target.name if [entry.name for entry in target.iterdir()] == [target.name] else target
