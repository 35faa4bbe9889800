"""Finds where the runs of `harness check` first differ, and the likely reason."""

import contextlib
import json
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.script_folder import OUR_PART
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.tools.difference import differences
from harness.service.check.dry_run import DryRunResult

# Causes are listed before their effects, since a wrong batch or learning rate also changes the weights.
_ORDER = ("dataset", "rng", "lr_schedulers", "scaler", "callbacks", "objects", "attributes", "models", "optimizers")
# These say how a run would be resumed, which depends on its saves. The batches show what comes of them.
_NOT_COMPARED = ("before_closing/", "data/", "attributes/set_up", "attributes/lost", "loop/")
_TRAINED = ("models", "optimizers", "lr_schedulers", "scaler")
_UNSEEDED = (
    "two runs differ even without a save or a pause. Look for the clock, an unseeded generator such as "
    "np.random.default_rng(), or kernels that are not deterministic."
)
_SAVING = (
    "saving changes the training, even without a pause. Look for a state_dict or a checkpoint hook that changes "
    "something, or counts its calls."
)
_CAUSES = {
    "data": "the loader gives other batches after a resume. Look for state in its workers, or in a file.",
    "rng": "the trial draws another amount of randomness after a resume, as when it sets something up on first use.",
    "callbacks": "that callback's load_state_dict does not undo its state_dict, or it counts starts or checkpoints.",
    "objects": "that object's load_state_dict does not undo its state_dict.",
}
_OUT_OF_REACH = "state that no checkpoint holds: what the warnings above name, a file, or an extension's own."


@dataclass(frozen=True)
class Divergence:
    batches: int
    state: str
    cause: str


class _Difference(NamedTuple):
    batches: int
    order: int  # At one position, the checkpoint comes before the next batch's data, and that before its results.
    state: str


def first_divergence(
    never_saved: DryRunResult, paused: DryRunResult, run_straight: Callable[[bool], DryRunResult]
) -> Divergence | None:
    """Compare the two runs. If they differ, `run_straight(saves)` makes the further runs that tell why."""
    if not any(_differences(never_saved, paused)):
        return None
    between_equals = list(_differences(never_saved, run_straight(False)))
    if unseeded := [each for each in between_equals if _kind(each.state) != "attributes"]:
        return _divergence(min(unseeded), _UNSEEDED)
    times = {each.state for each in between_equals}  # An attribute that differs by itself holds a time or the like.
    if not any(_differences(never_saved, paused, times)):
        return None
    saving = run_straight(True)
    if disturbed := list(_differences(never_saved, saving, times)):
        return _divergence(min(disturbed), _SAVING)
    first = min([*_differences(saving, paused, times), *_differences(never_saved, paused, times)])
    return _divergence(first, _CAUSES.get(_kind(first.state), _OUT_OF_REACH))


def _divergence(difference: _Difference, cause: str) -> Divergence:
    return Divergence(difference.batches, difference.state, cause)


def _kind(state: str) -> str:
    return _without_rank(state).partition("/")[0]


def _without_rank(state: str) -> str:
    return state.split("/", 2)[2] if state.startswith("ranks/") else state


def _differences(one: DryRunResult, other: DryRunResult, ignored: Container[str] = ()) -> Iterator[_Difference]:
    for a, b in zip(_trace(one), _trace(other), strict=False):
        for order, key in enumerate(("data", "loss"), start=len(_ORDER) + 1):
            if a[key] != b[key]:
                yield _Difference(a["batch"], order, key)
    for (group, batches, metrics), theirs in zip(one.metrics, other.metrics, strict=False):
        if json.dumps((group, batches, metrics)) != json.dumps(theirs):
            yield _Difference(batches, len(_ORDER) + 3, f"metrics/{group}")
    for batches in one.checkpoints.keys() & other.checkpoints.keys():
        for found in _differences_in(one.checkpoints[batches], other.checkpoints[batches]):
            name, kind = found["name"], _kind(found["name"])
            if name not in ignored and not _without_rank(name).startswith(_NOT_COMPARED):
                yield _Difference(batches, _ORDER.index(kind) if kind in _ORDER else len(_ORDER), name)


def _differences_in(one: Path, other: Path) -> Iterator[Any]:
    if not (one / OUR_PART).is_dir():
        yield from differences(open_checkpoint(one), open_checkpoint(other))
        return
    yield from _differences_in(one / OUR_PART, other / OUR_PART)
    with contextlib.suppress(CheckpointError):  # A PEFT adapter does not open, and our part has its weights too.
        first, second = (open_checkpoint(locate(folder)[0], trust_pickle=True) for folder in (one, other))
        # The rest of a library's files holds times, and paths in the working folder.
        yield from (each for each in differences(first, second) if _kind(each["name"]) in _TRAINED)


def _trace(run: DryRunResult) -> list[dict[str, Any]]:
    return [json.loads(line) for path in run.traces if path.exists() for line in path.read_text().splitlines()]
