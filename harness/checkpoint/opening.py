"""From a path to the checkpoint that it means: the path itself, or the newest in a folder of steps."""

import contextlib
import re
from pathlib import Path

from harness.checkpoint.containers.safe_pickle import parsing
from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint, UntrustedPickle
from harness.checkpoint.formats import LAYOUTS, Layout
from harness.checkpoint.formats.source import Source
from harness.checkpoint.manifest import MANIFEST_FILE
from harness.checkpoint.saved import SavedState
from harness.checkpoint.storage import is_uuid
from harness.checkpoint.upgrades import upgrade

_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_UNFINISHED = re.compile(r"^\.|^tmp[-_]|\.(tmp|partial)$")
_NAMED_STEP = re.compile(r"(?:step|iter(?:ation)?|batch|checkpoint|ckpt)s?[-_=]?(\d+)")


class NoCheckpoint(DamagedCheckpoint):
    """Nothing at this path looks like a checkpoint."""


def detect(source: Source) -> Layout:
    if not source.path.exists():
        raise NoCheckpoint(source.path, "does not exist")
    for layout in LAYOUTS:
        if layout.detect(source):
            return layout
    names = sorted(entry.name for entry in source.path.iterdir()) if source.path.is_dir() else []
    holds = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    raise NoCheckpoint(source.path, f"holds no saved state{f', only {holds}' if names else ''}")


def open_checkpoint(path: Path, trust_pickle: bool = False) -> SavedState:
    """Exactly this checkpoint, in today's form."""
    source = Source(path, trust_pickle)
    with parsing(path, "a checkpoint in any known layout"):
        return upgrade(detect(source).read(source))


def locate(path: Path) -> tuple[Path, list[str]]:
    """The checkpoint that a user means by `path`, and notes on newer ones that were passed over."""
    if path.is_file():
        return path.parent if path.name == MANIFEST_FILE else path, []
    try:
        detect(Source(path, trust_pickle=False))
    except UntrustedPickle:
        pass
    except NoCheckpoint:
        if not (path.is_dir() and (steps := _steps_in(path))):
            raise
        return _newest_complete(path, steps)
    return path, []


def _steps_in(folder: Path) -> list[Path]:
    """Newest first."""
    entries = [entry for entry in sorted(folder.iterdir()) if not _UNFINISHED.search(entry.name)]
    entries = [
        entry for entry in entries if (entry.suffix in _SUFFIXES if entry.is_file() else re.search(r"\d", entry.name))
    ]
    if len(entries) == 1:
        return entries
    numbers = {entry: number for entry in entries if (number := _step_number(entry)) is not None}
    newest = sorted(numbers, key=numbers.__getitem__, reverse=True)
    # `last.ckpt` often repeats the newest step. Two named files with one number are pieces of a checkpoint.
    rivals = [entry for entry in newest if numbers[entry] == numbers[newest[0]] and re.search(r"\d", entry.stem)]
    if (entries and not newest) or len([entry for entry in rivals if entry.is_file()]) > 1:
        names = ", ".join(entry.name for entry in (rivals or entries)[:8])
        raise CheckpointError(f"{folder} holds several files, and none is the newest: {names}. Give one of them.")
    return newest


def _step_number(entry: Path) -> int | None:
    if not is_uuid(entry.name) and (digits := _NAMED_STEP.findall(entry.name) or re.findall(r"\d+", entry.name)):
        return int(digits[-1])
    with contextlib.suppress(CheckpointError):
        position = open_checkpoint(entry).position
        return None if position is None else position.count
    return None


def _newest_complete(folder: Path, steps: list[Path]) -> tuple[Path, list[str]]:
    faults = []
    for step, older in zip(steps, [*steps[1:], None], strict=True):
        # Savers write file after file, so one that was cut off may well open.
        if older is not None and step.is_dir() and older.is_dir() and _names(step) < _names(older):
            faults.append(f"{step} lacks {', '.join(sorted(_names(older) - _names(step)))}")
            continue
        try:
            with contextlib.suppress(UntrustedPickle):
                open_checkpoint(step)
        except DamagedCheckpoint as error:
            faults.append(str(error))
            continue
        return step, [f"Passed over a newer checkpoint, because {fault}." for fault in faults]
    raise DamagedCheckpoint(folder, "holds no complete checkpoint: " + "; ".join(faults[:5]))


def _names(folder: Path) -> set[str]:
    """The files that a saver writes, without what people and tools put beside them later."""
    kinds = (*_SUFFIXES, ".pkl", ".distcp")
    marks = ("trainer_state.json", ".manager_metadata", ".metadata")
    return {e.name for e in folder.iterdir() if e.name in marks or e.suffix in kinds or e.name.startswith("optimizer")}
