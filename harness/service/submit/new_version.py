"""Gives an experiment a new version of its code, for `continue --code`."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.config.experiment import ExperimentConfig
from harness.errors import InputError
from harness.records import ExperimentRecord
from harness.service.submit.submission import checked_code_path, our_folders, take_snapshot
from harness.snapshots.code_archive import prepare_for_sharing
from harness.snapshots.code_folder import CodeFolder, is_source
from harness.snapshots.snapshot import SnapshotFolder
from harness.store.store import Store
from harness.system.files import sync
from harness.system.locks import holding


@dataclass(frozen=True)
class NewCode:
    folder: Path
    includes: Sequence[Path] = ()


@dataclass(frozen=True)
class Draft:
    """A snapshot that has been taken, and is not yet the experiment's."""

    snapshot: SnapshotFolder
    code_path: Path

    def adopt(self, store: Store, experiment: ExperimentRecord) -> None:
        """Make it the next version, unless it is the present one. Call this last in the transaction."""
        present, version = store.home.snapshot_of(experiment), experiment.code_version + 1
        if (self.snapshot.digests(), str(self.code_path)) == (present.digests(), experiment.code_path):
            return
        # Code of release 0.1.0 has yet to be searched for secrets, which needs the folder that it came from.
        prepare_for_sharing(present, experiment.config, Path(experiment.code_path).joinpath)
        place = SnapshotFolder.in_experiment(store.home.experiment(experiment.id), version).path
        shutil.rmtree(place, ignore_errors=True)  # A command that died before its commit may have left it.
        self.snapshot.path.rename(place)
        sync(place.parent)
        store.update(experiment, code_version=version, code_path=str(self.code_path))


@contextlib.contextmanager
def drafting(
    store: Store, experiment: ExperimentRecord, config: ExperimentConfig, storage_root: str | None, new: NewCode
) -> Iterator[Draft]:
    excluded = our_folders(store.home, storage_root)
    code = CodeFolder(checked_code_path(new.folder), excluded, new.includes, config.runtime.linked_paths)
    sources = set(filter(is_source, store.home.snapshot_of(experiment).digests()))
    if sources and sources.isdisjoint(code.files) and config.entrypoint == experiment.config.entrypoint:
        raise InputError(
            f"{code.root} has none of experiment {experiment.id}'s source files, such as {min(sources)}. "
            f"Give the folder that takes the place of {experiment.code_path}."
        )
    with holding(store.home.submission_lock):
        snapshot = take_snapshot(store.home, code, config)
        try:
            yield Draft(snapshot, code.root)
        finally:
            shutil.rmtree(snapshot.path, ignore_errors=True)
