"""Settles a home that has been moved or copied. A copy must not touch the storage that the original goes on using."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint.stores.remote import parent_location
from harness.scheduler.experiment_storage import settle_folder
from harness.scheduler.launch_variables import forget_shell_variables
from harness.service.recovery.identity import noted_identity, present_identity
from harness.store.home import Home
from harness.store.store import Store
from harness.system.disks import MARKER
from harness.system.files import replace_durably


def settle(store: Store, say: Callable[[str], object]) -> None:
    """Update the records after a move or a copy of the home, and note where it is now."""
    home, now = store.home, present_identity(store.home)
    before = noted_identity(home) or _identity_by_the_attempts(home) or now
    is_a_copy = before["inode"] != now["inode"] and (before["path"], before["host"]) != (now["path"], now["host"])
    with store.transaction():
        if before["path"] != now["path"]:
            _follow_the_home(store, Path(before["path"]))
        if is_a_copy and (folders := _stop_using_the_storage(store)):
            say(
                f"This home is a copy of {before['path']}, which may still use its checkpoints in {folders[0]}"
                f"{' and elsewhere' * (len(folders) > 1)}. They are read and left alone, and new ones go beside them."
            )
        for experiment in store.experiments():
            store.write_experiment_file(experiment)
        forget_shell_variables(store)
    replace_durably(home.identity_file, json.dumps(now))


def _identity_by_the_attempts(home: Home) -> dict[str, Any] | None:
    """Return where the home was by its newest attempt's spec, since release 0.1.0 noted no identity."""
    specs = home.experiments.glob("*/trial-*/attempt-*/spec.json")
    if (newest := max(specs, key=lambda spec: int(spec.parents[1].name.removeprefix("trial-")), default=None)) is None:
        return None
    root = Path(json.loads(newest.read_text())["code_archive"]).parents[2]
    original = root if (root / MARKER).exists() else home.root
    return present_identity(home) | {"path": str(root), "inode": original.stat().st_ino}


def _follow_the_home(store: Store, old_root: Path) -> None:
    def moved(path: str) -> str:
        return str(store.home.root / Path(path).relative_to(old_root)) if Path(path).is_relative_to(old_root) else path

    for experiment in store.experiments():
        start = experiment.start and experiment.start.model_copy(update={"path": moved(experiment.start.path)})
        store.update(experiment, start=start, storage=experiment.storage and moved(experiment.storage))


def _stop_using_the_storage(store: Store) -> list[str]:
    """Give each experiment a new folder in its storage, and return the old ones, which are borrowed from now on."""
    used = {parent_location(storage) for storage in store.attempt_storages()}
    outside = [each for each in store.experiments() if each.storage and not store.home.holds(each.storage)]
    folders = sorted({*(each.storage or "" for each in outside), *(f for f in used if not store.home.holds(f))})
    store.home.note_borrowed(folders)
    for experiment in outside:
        store.update(experiment, storage=None)
        root = parent_location(experiment.storage or "")
        settle_folder(store, store.experiment(experiment.id), experiment.config, root)
    return folders
