"""The version of the spec and the events.

A trial may be running while the package is upgraded, so every earlier version stays readable. A new field needs only
a default. The version is raised when a field changes its meaning, or when the modules that a worker runs have moved.
A new kind of event raises it too, since an earlier reader would not know the kind.
"""

from pathlib import Path

from harness.errors import HarnessError

VERSION = 2
UNVERSIONED = 1  # what release 0.1.0 wrote


def check_is_readable(version: int, file: Path) -> None:
    if version > VERSION:
        raise HarnessError(
            f"{file} has protocol version {version}, and this release reads up to {VERSION}. "
            "Upgrade trial-harness in every Python environment that uses this home."
        )
