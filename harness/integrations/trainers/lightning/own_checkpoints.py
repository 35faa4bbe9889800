"""Keeps a resumed script's `ModelCheckpoint` callbacks to the files that an undisturbed run would have."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.integrations.trainers.patching import wrapped


def folders_of(callbacks: Sequence[Any]) -> list[str | None]:
    return [each.dirpath and str(each.dirpath) for each in callbacks]


def keep_apart(callbacks: Sequence[Any], working_folder: Path, trial_id: int) -> None:
    """Give a fork's callbacks folders of their own, or they would replace and delete the files of its parent."""
    for callback in callbacks:
        if callback.dirpath and not Path(callback.dirpath).resolve().is_relative_to(working_folder.resolve()):
            callback.dirpath = f"{str(callback.dirpath).removesuffix(f'/trial-{trial_id}')}/trial-{trial_id}"


def go_on_as_saved(
    callbacks: Sequence[Any], folders: Sequence[str | None], saved_at: float, working_folder: Path
) -> contextlib.ExitStack:
    """Point the callbacks at their saved folders, and let them overwrite what a lost attempt wrote after the save.

    A logger takes a new version in each process. With another folder, a callback would forget its best models.
    """
    undo, began = contextlib.ExitStack(), time.time()

    def is_in_the_working_folder(path: str) -> bool:
        return Path(path).resolve().is_relative_to(working_folder.resolve())

    def is_taken(exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
        is_left_over = (
            is_in_the_working_folder(path) and Path(path).exists() and saved_at < Path(path).stat().st_mtime < began
        )
        return exists(path, trainer) and not trainer.strategy.broadcast(is_left_over)

    for callback, folder in zip(callbacks, folders, strict=False):
        if folder and is_in_the_working_folder(folder):
            callback.dirpath = folder
        undo.enter_context(wrapped(callback, "file_exists", is_taken))
    return undo
