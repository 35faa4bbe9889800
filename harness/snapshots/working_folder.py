"""A trial's own copy of its experiment's code, where its relative paths lead.

Between attempts it holds only what the trial has written. The unchanged copies are dropped when an attempt ends and
made again for the next, so a search's waiting trials take no room. A copy's access time tells whether it was read.
"""

import contextlib
import dataclasses
import filecmp
import json
import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.snapshots.code_folder import is_source
from harness.snapshots.linked_paths import LinkedState
from harness.snapshots.snapshot import SnapshotFolder
from harness.system.files import clone_file, exists_uncached, replace_durably, stat_uncached, uncached

_SECONDS_BACK = 3600  # under relatime, a read moves the access time only if that is before the last change


@dataclass
class _Inventory:
    # Each file of the snapshot that is as it was copied, with the stamp of its copy, or None while it is dropped.
    copies: dict[str, list[int] | None]
    unread_at: int = 0  # the access time that the copies were given
    read: list[str] | None = field(default_factory=list)  # None on a disk that does not keep access times
    version: int = 1  # of the code


class WorkingFolder:
    def __init__(self, trial_folder: Path) -> None:
        self.trial_folder = trial_folder
        self.path = trial_folder / "work"
        self._inventory_file = trial_folder / "work.json"
        self._links_file = trial_folder / "linked.json"

    def fill(self, snapshot: Path, version: int = 1) -> None:
        """Copy in the snapshot's files, except for those that the trial has changed or deleted."""
        inventory = self._load() or self._lay_out(snapshot, version)
        if inventory.version != version:
            inventory = self._change_version(inventory, snapshot, version)
        dropped = [name for name, stamp in inventory.copies.items() if stamp is None]
        for folder in {(self.path / name).parent for name in dropped}:
            folder.mkdir(parents=True, exist_ok=True)
        if len(dropped) == len(inventory.copies):
            inventory.unread_at = _an_hour_ago()
        for name in dropped:
            clone_file(snapshot / name, self.path / name, accessed_at=inventory.unread_at)
            inventory.copies[name] = _stamp(_status(self.path / name))
        if not self._keeps_access_times():
            inventory.read = None
        self._save(inventory)

    def _change_version(self, old: _Inventory, snapshot: Path, version: int) -> _Inventory:
        """Lay out other code. A file that the trial has written stays, unless the user has edited that very file."""
        before = SnapshotFolder.in_experiment(self.trial_folder.parent, old.version)
        self.drop_unchanged()
        for name in before.digests():
            if (before.code / name).is_symlink() and (self.path / name).is_symlink():
                (self.path / name).unlink()
        inventory = self._lay_out(snapshot, version)
        for name in inventory.copies.keys() - old.copies.keys():
            if (before.code / name).is_file():
                stays = filecmp.cmp(before.code / name, snapshot / name, shallow=False)
            else:
                stays = os.path.lexists(self.path / name) and not is_source(name)
            if stays:
                del inventory.copies[name]
        return dataclasses.replace(inventory, read=old.read)

    def _lay_out(self, snapshot: Path, version: int) -> _Inventory:
        """Make the snapshot's folders and links, and return an inventory in which every file is yet to be copied."""
        inventory = _Inventory({}, version=version)
        self.path.mkdir(parents=True, exist_ok=True)
        for parent, inner, names in os.walk(snapshot):
            inner[:] = [name for name in inner if name != "__pycache__"]
            (self.path / Path(parent).relative_to(snapshot)).mkdir(exist_ok=True)
            for path in (Path(parent, name) for name in (*inner, *names)):
                name = str(path.relative_to(snapshot))
                if path.is_symlink():
                    (self.path / name).unlink(missing_ok=True)
                    (self.path / name).symlink_to(path.readlink())
                elif path.is_file():
                    inventory.copies[name] = None
        return inventory

    def drop_unchanged(self) -> None:
        """Delete the copies that are as they were made. No process of the trial may be running."""
        if (inventory := self._load()) is None:
            return
        inventory.copies = dict.fromkeys(inventory.copies)
        self._save(inventory)  # first, so that no missing file is taken for one that the trial has deleted
        for name in inventory.copies:
            (self.path / name).unlink(missing_ok=True)
        for folder in {Path(name).parent for name in inventory.copies if name.endswith(".py")}:
            shutil.rmtree(self.path / folder / "__pycache__", ignore_errors=True)
        for folder in sorted({each for name in inventory.copies for each in Path(name).parents[:-1]}, reverse=True):
            with contextlib.suppress(OSError):  # it holds something of the trial's
                (self.path / folder).rmdir()

    @property
    def is_laid_out(self) -> bool:
        return exists_uncached(self._inventory_file)

    def copy_to(self, other: "WorkingFolder", written_by: float = math.inf) -> list[str]:
        """Give another folder what the trial had written by that time, and return the names of what it wrote later."""
        if (inventory := self._load()) is None:
            return []

        snapshot = SnapshotFolder.in_experiment(self.trial_folder.parent, inventory.version)
        too_new: list[str] = []

        def copy(source: str, target: str) -> None:
            if (name := str(Path(source).relative_to(self.path))) not in inventory.copies and Path(source).is_file():
                with contextlib.suppress(FileNotFoundError):  # The trial may be running.
                    if Path(source).stat().st_mtime <= written_by:
                        clone_file(Path(source), Path(target))
                    else:
                        too_new.append(name)

        shutil.rmtree(other.path, ignore_errors=True)  # A copy may have been cut short.
        shutil.copytree(self.path, other.path, symlinks=True, copy_function=copy)
        reverted = (name for name in too_new if (snapshot.code / name).is_file())
        other._save(dataclasses.replace(inventory, copies=dict.fromkeys([*inventory.copies, *reverted])))
        return sorted(too_new)

    def files_read(self) -> set[str] | None:
        """Return the snapshot's files that the trial has read so far, or None if that cannot be told."""
        inventory = self._load()
        return None if inventory is None or inventory.read is None else set(inventory.read)

    def changed_links(self, names: Sequence[str], snapshot: Path, idle_since: float) -> list[str]:
        """Return what has changed under those linked paths since the trial began. The first call notes their state."""
        if not exists_uncached(self._links_file):
            replace_durably(self._links_file, json.dumps({name: LinkedState.of(snapshot / name) for name in names}))
            return []
        changed = []
        for name, state in json.loads(self._links_file.read_text()).items():
            changed += LinkedState(*state).changes(snapshot / name, name, idle_since)
        return changed

    def accept_changed_links(self) -> None:
        uncached(self._links_file).unlink(missing_ok=True)

    def _load(self) -> _Inventory | None:
        """Return the saved inventory, updated with what the trial has read and changed since."""
        if not (exists_uncached(self._inventory_file) and self.path.is_dir()):
            return None
        inventory = _Inventory(**json.loads(self._inventory_file.read_text()))
        read = set(inventory.read or ())
        for name, stamp in list(inventory.copies.items()):
            if stamp is None:
                continue
            status = _status(self.path / name)
            if status is None or int(status.st_atime) != inventory.unread_at:
                read.add(name)
            if _stamp(status) != stamp:
                del inventory.copies[name]  # from now on it is the trial's own
        inventory.read = None if inventory.read is None else sorted(read)
        return inventory

    def _keeps_access_times(self) -> bool:
        probe, before = self.trial_folder / "access-probe", _an_hour_ago()
        try:
            probe.write_bytes(b"\n")
            os.utime(probe, (before, before))
            probe.read_bytes()
            return int(probe.stat().st_atime) != before
        finally:
            probe.unlink(missing_ok=True)

    def _save(self, inventory: _Inventory) -> None:
        replace_durably(self._inventory_file, json.dumps(dataclasses.asdict(inventory)))


def holds_output(folder: Path) -> bool:
    """Return whether a trial that is not running has left files in its working folder."""
    return any(not Path(parent, name).is_symlink() for parent, _, names in os.walk(folder) for name in names)


def _an_hour_ago() -> int:
    return int(time.time()) - _SECONDS_BACK


def _status(path: Path) -> os.stat_result | None:
    """Return a copy's status, or None if the trial has deleted it, or put a link in its place."""
    try:
        status = stat_uncached(path)
        return None if path.is_symlink() else status
    except OSError:
        return None


def _stamp(status: os.stat_result | None) -> list[int]:
    """Return a fingerprint of a file that any write or replacement changes, and that reading does not."""
    return [status.st_ino, status.st_mtime_ns, status.st_ctime_ns] if status else []
