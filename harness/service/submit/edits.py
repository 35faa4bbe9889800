"""Which edits to a code folder would change an experiment's result, so that `harness run` has to start anew.

Source files always count. Any other file counts if a trial has read it, which its working folder tells. Where that
is not known, or not known yet, the names in the code and the kind of edit decide.
"""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from harness.checkpoint.format.file_names import is_uuid
from harness.checkpoint.format.script_folder import checksum_of
from harness.records import BUSY, ExperimentRecord, State
from harness.service.submit.outside_edits import changed_files, changed_modules, looks_like_a_log
from harness.snapshots.code_folder import CodeFolder, is_source
from harness.snapshots.linked_paths import last_activity, last_change
from harness.snapshots.mentions import Mentions
from harness.snapshots.snapshot import LINK
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store

_LOG_SUFFIXES = (".log", ".out", ".err")


class Edits:
    """The differences between an experiment's snapshot and the code folder as it is now."""

    def __init__(self, store: Store, experiment: ExperimentRecord, code: CodeFolder) -> None:
        self._store = store
        self._experiment = experiment
        self._code = code
        self._snapshot = store.home.snapshot_of(experiment)
        self._digests = self._snapshot.digests()

    def that_count(self) -> list[str]:
        edited = (name for name in self._edited() if is_source(name) or self._may_be_read(name))
        added = (name for name in self._added() if is_source(name) or self._would_be_found(name))
        return sorted({*edited, *added, *self._changed_links(), *self._changed_start(), *self._changed_outside()})

    def everything(self) -> set[str]:
        """Return every difference in the copied files, whether or not it counts."""
        return {*self._edited(), *self._added()}

    def _edited(self) -> Iterator[str]:
        for name, digest in self._digests.items():
            if digest != LINK and digest != _digest_like(digest, self._original(name)):
                yield name

    def _original(self, name: str) -> Path | None:
        """Return the file's path in the user's code folder, or None if it is no longer part of the code."""
        return self._code.original(name) if name in self._code.files or _is_within(name, self._code.links) else None

    def _added(self) -> Iterator[str]:
        return (name for name in (*self._code.files, *self._code.links) if not self._was_there(name))

    def _was_there(self, name: str) -> bool:
        return _is_within(name, self._digests) or (name in self._code.links and (self._snapshot.code / name).exists())

    def _changed_links(self) -> Iterator[str]:
        for name, state in self._snapshot.linked_states().items():
            yield from state.changes(self._code.original(name), name, self._idle_since)

    def _changed_start(self) -> Iterator[str]:
        """Yield the checkpoint that it started from, if another has taken its place. One named by a uuid never does."""
        start = self._experiment.start
        if start and not is_uuid(Path(start.path).name) and last_change(Path(start.path)) > self._submitted_at:
            yield start.path

    def _changed_outside(self) -> Iterator[str]:
        """Yield what was edited outside the code folder, once the result is final.

        A trial that has yet to run or to be retried reads those files as they are now. A data file counts only if it
        changed after the trials' end, since they may have written it themselves.
        """
        if all(trial.state is State.COMPLETED for trial in self._store.trials(self._experiment.id)):
            ignored = self._store.home.root, self._code.root, *map(Path, filter(None, [self._experiment.storage]))
            yield from changed_files(self._mentions.absolute_paths(), self._idle_since, ignored)
            yield from changed_modules(self._mentions.imports(), self._submitted_at, self._code.root)

    @property
    def _submitted_at(self) -> float:
        return self._snapshot.index.stat().st_ctime

    @functools.cached_property
    def _idle_since(self) -> float:
        is_busy = self._experiment.state in BUSY
        folder = self._store.home.experiment(self._experiment.id)
        return math.inf if is_busy else last_activity(folder.glob("trial-*/attempt-*"))

    @functools.cached_property
    def _reads(self) -> set[str] | None:
        """The files that its trials have read so far, or None if that cannot be told."""
        home, experiment, reads = self._store.home, self._experiment, set[str]()
        for trial in self._store.trials(experiment.id):
            if self._store.attempts(trial.id):
                if (own := WorkingFolder(home.trial(experiment.id, trial.id)).files_read()) is None:
                    return None
                reads |= own
        return reads

    @functools.cached_property
    def _mentions(self) -> Mentions:
        return Mentions(self._snapshot, self._experiment.config)

    def _may_be_read(self, name: str) -> bool:
        if self._reads is not None and (name in self._reads or self._experiment.state is State.COMPLETED):
            # Code may ask whether a file is there, and never read it.
            return name in self._reads or (self._original(name) is None and self._would_be_found(name))
        if self._is_a_log_or_the_config(name):
            return False
        if self._reads is None:
            return self._mentions.names(name) or not self._has_only_grown(name)
        return self._mentions.names(name) and not self._has_only_grown(name)

    def _has_only_grown(self, name: str) -> bool:
        try:
            before = (self._snapshot.code / name).read_bytes()
            with self._code.original(name).open("rb") as file:
                return file.read(len(before)) == before and not self._lies_among_data(name)
        except OSError:
            return False

    def _would_be_found(self, name: str) -> bool:
        if self._is_a_log_or_the_config(name) or (looks_like_a_log(name) and not self._has_a_listed_sibling(name)):
            return False
        path = PurePosixPath(name)
        is_named = self._mentions.names(name) or self._mentions.has_all(path.stem, path.suffix)  # as in f"{stem}.json"
        is_in_a_named_folder = len(path.parts) > 1 and self._mentions.has_all(*path.parts[:-1])
        joins_its_kind = is_in_a_named_folder and _kind_of(path) in self._kinds
        return is_named or joins_its_kind or self._lies_among_data(name) or self._has_a_listed_sibling(name)

    @functools.cached_property
    def _kinds(self) -> set[tuple[PurePosixPath, str]]:
        return {_kind_of(PurePosixPath(name)) for name in self._digests}

    def _has_a_listed_sibling(self, name: str) -> bool:
        """Return whether a trial seems to list this folder: it read a file here of this suffix that no code names."""
        return _kind_of(PurePosixPath(name)) in self._listed_kinds

    @functools.cached_property
    def _listed_kinds(self) -> set[tuple[PurePosixPath, str]]:
        reads = map(PurePosixPath, self._reads or ())
        return {_kind_of(path) for path in reads if not self._mentions.may_lead_to(path.name)}

    def _is_a_log_or_the_config(self, name: str) -> bool:
        """Return whether no edit to the file counts. A config is compared by its values, and not as a file."""
        return name.endswith(_LOG_SUFFIXES) or str(self._code.original(name)) == self._experiment.config_path

    def _lies_among_data(self, name: str) -> bool:
        """Return whether it lies in a folder that trials take data from, which they may do by listing it."""
        folder = next(each for each in PurePosixPath(name).parents if (self._snapshot.code / each).is_dir())
        return bool(folder.parts) and (
            self._mentions.may_lead_to(name) if self._reads is None else folder in self._data
        )

    @functools.cached_property
    def _data(self) -> set[PurePosixPath]:
        return {folder for name in self._reads or () if not is_source(name) for folder in PurePosixPath(name).parents}


def _kind_of(path: PurePosixPath) -> tuple[PurePosixPath, str]:
    return path.parent, path.suffix


def _is_within(name: str, names: dict[str, str] | dict[str, Path]) -> bool:
    return any(str(each) in names for each in (PurePosixPath(name), *PurePosixPath(name).parents))


def _digest_like(digest: str, path: Path | None) -> str | None:
    """Return the file's digest in the form of `digest`. Release 0.1.0 used size and time for large, linked files."""
    if path is None or not os.path.isfile(path):  # noqa: PTH113 (Path's raises where permission is lacking)
        return None
    return f"{LINK} {path.stat().st_size} {path.stat().st_mtime_ns}" if digest.startswith(LINK) else checksum_of(path)
