"""Finds the checkpoint that a user means by a path: the path itself, or the newest in a folder of steps."""

import contextlib
import re
from pathlib import Path

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint, UntrustedPickle
from harness.checkpoint.foreign.companions import is_named_as_a_companion
from harness.checkpoint.foreign.source import STATE_SUFFIXES
from harness.checkpoint.format.file_names import MANIFEST_FILE, is_uuid
from harness.checkpoint.restore.opening import NoCheckpoint, open_checkpoint
from harness.checkpoint.restore.position import position_of
from harness.system.files import uncached

_UNFINISHED = re.compile(r"^\.|^tmp[-_]|\.(tmp|partial)$")
_NAMED_AS_NEWEST = re.compile(r"(?<![a-z])(last|latest|final|current)(?![a-z])", re.IGNORECASE)
_METRIC = r"(?<![a-z])(acc|accuracy|loss|score|m?iou|m?ap|auc|psnr|bleu|ppl|wer)[-_=]?\d+(?![\d.]\d)"
# A metric's value, or Lightning's mark for a repeated name.
_NO_COUNT = re.compile(rf"-?\d+\.\d+(e-?\d+)?|{_METRIC}|-v\d+", re.IGNORECASE)
_COUNT = re.compile(r"(\d+)(k(?![a-z]))?")
_WRITTEN_LATE = re.compile(r"optimizer(_0|\.\w+)$|scheduler\.\w+$|trainer_state\.json|\.manager_metadata")


def locate(path: Path) -> tuple[Path, list[str]]:
    """Return the checkpoint, and notes on others that were passed over."""
    if uncached(path).is_file():
        return path.parent if path.name == MANIFEST_FILE else path, []
    try:
        saved = open_checkpoint(path)
    except NoCheckpoint:
        steps = _steps_in(path) if path.is_dir() else []
        if not steps:
            raise
    except CheckpointError:
        return path, []  # opening it will say why
    else:
        # Trainers leave their final weights, or a copy of one step, beside the steps.
        is_one_among_files, is_bare_weights = saved.path.name == "checkpoint.pt", saved.layout == "model files"
        steps = _steps_in(path) if is_one_among_files or is_bare_weights else []
        if not any(_name_counts(step) if is_one_among_files else step.is_dir() and _position(step) for step in steps):
            return path, []
    found, notes = _newest_complete(path, *_newest_first(path, steps))
    unranked = [entry.name for entry in _entries(path) if _NAMED_AS_NEWEST.search(entry.name) and entry not in steps]
    return found, [*notes, *(f"Passed over {name}, which tells no position." for name in unranked)]


def _entries(folder: Path) -> list[Path]:
    entries = (entry for entry in sorted(folder.iterdir()) if not _UNFINISHED.search(entry.name))
    found = [entry for entry in entries if entry.is_dir() or entry.suffix in STATE_SUFFIXES]
    # A file such as `optimizer_200.pt` is a part of a step, unless no other file is there to be that step.
    parts = [entry for entry in found if entry.is_file() and is_named_as_a_companion(entry)]
    rest = [entry for entry in found if entry not in parts]
    return [entry for entry in found if entry in rest or _is_whole(entry)] if any(map(Path.is_file, rest)) else found


def _is_whole(file: Path) -> bool:
    """Return whether the file has both weights and an optimizer, whatever its name suggests."""
    try:
        return bool(open_checkpoint(file).of_kind("optimizers"))
    except CheckpointError as error:
        return isinstance(error, UntrustedPickle)


def _steps_in(folder: Path) -> list[Path]:
    entries = _entries(folder)
    files = [entry for entry in entries if entry.is_file()]
    numbered = [entry for entry in entries if entry.is_dir() and re.search(r"\d", entry.name)]
    named = [each for each in entries if each.is_dir() and each not in numbered and _NAMED_AS_NEWEST.search(each.name)]
    if files and not any(map(_holds_something, numbered)):  # such as a logger's `version_0`
        return files + [entry for entry in named if _position(entry) is not None]
    return numbered + [entry for entry in named + files if _position(entry) is not None]


def _holds_something(folder: Path) -> bool:
    try:
        locate(folder)
    except CheckpointError as error:
        return not isinstance(error, NoCheckpoint)
    return True


def _name_counts(entry: Path) -> tuple[int, ...]:
    found = _COUNT.findall(_NO_COUNT.sub("", entry.name))
    return tuple(int(digits) * (1000 if thousands else 1) for digits, thousands in found)


def _position(entry: Path) -> int | None:
    """Return a count to rank the entry by. It need not be in batches."""
    with contextlib.suppress(CheckpointError):
        return position_of(open_checkpoint(locate(entry)[0]), aggregation_frequency=1, strides={}).count
    return None


def _newest_first(folder: Path, steps: list[Path]) -> tuple[list[Path], list[str]]:
    """Sort steps by their names if those follow one pattern, and otherwise by the positions that they hold."""
    patterns = {_COUNT.sub("#", _NO_COUNT.sub("", step.name)) for step in steps}
    if len(steps) == 1 or (len(patterns) == 1 and all(_name_counts(s) and not is_uuid(s.name) for s in steps)):
        return sorted(steps, key=_name_counts, reverse=True), []
    positions = {step: position for step in steps if (position := _position(step)) is not None}
    unknown = [step for step in steps if step not in positions]
    # A step that opens and tells no position may well be the newest.
    if not positions or any(_fault(step) is None for step in unknown):
        names = ", ".join(step.name for step in steps[:8])
        raise CheckpointError(f"{folder} holds several checkpoints, and which is newest is unclear: {names}. Give one.")
    notes = [f"Passed over {step.name}, because {_fault(step)}." for step in unknown]
    return sorted(positions, key=positions.__getitem__, reverse=True), notes


def _newest_complete(folder: Path, steps: list[Path], notes: list[str]) -> tuple[Path, list[str]]:
    faults = []
    for index, step in enumerate(steps):
        older = steps[index + 1 :]
        # Savers write file after file, so one that was cut off may well open.
        lacking = set().union(*map(_late_files, older)) - _late_files(step)
        if step.is_dir() and lacking:
            faults.append(f"{step} lacks {', '.join(sorted(lacking))}")
        elif fault := _fault(step, read_everything=bool(older)):
            faults.append(fault)
        else:
            found, inner_notes = locate(step)
            return found, [*notes, *(f"Passed over a newer checkpoint, because {f}." for f in faults), *inner_notes]
    raise DamagedCheckpoint(folder, "holds no complete checkpoint: " + "; ".join(faults[:5]))


def _fault(step: Path, read_everything: bool = False) -> str | None:
    try:
        saved = open_checkpoint(locate(step)[0])
        if read_everything:
            saved.verify()
    except DamagedCheckpoint as error:
        return str(error)
    except UntrustedPickle:
        pass  # whole, as far as can be told
    return None


def _late_files(step: Path) -> set[str]:
    return {entry.name for entry in step.iterdir() if _WRITTEN_LATE.match(entry.name)} if step.is_dir() else set()
