"""Finds where the two runs of `harness check` first differ, and the likely reason."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.tools.difference import differences
from harness.service.check.dry_run import DryRunResult

# Causes are listed before their effects, since a wrong batch or learning rate also changes the weights.
_ORDER = ("data", "dataset", "rng", "lr_schedulers", "scaler", "callbacks", "objects", "models", "optimizers")
_UNSEEDED = (
    "the two runs differ even before the pause. Look for the clock, an unseeded generator such as "
    "np.random.default_rng(), or kernels that are not deterministic."
)
_CAUSES = {
    "data": "the loader gives other batches after a resume. Draw from the global generators, and keep no other state.",
    "rng": "the trial draws another amount of randomness after a resume, as when it sets something up on first use.",
    "callbacks": "that callback's state_dict leaves something out, or it counts starts or checkpoints.",
    "objects": "that object's state_dict or load_state_dict leaves something out.",
}
_UNWRAPPED_STATE = "state outside what is wrapped: a global, a plain attribute of a layer or optimizer, or a file."


@dataclass(frozen=True)
class Divergence:
    batches: int
    state: str
    cause: str


def first_divergence(straight: DryRunResult, paused: DryRunResult) -> Divergence | None:
    pause = paused.paused_at or 0
    traces = list(zip(_trace(straight), _trace(paused), strict=False))
    # The middle number orders the findings at one batch: 0 is its checkpoint, 1 the inputs that follow, 2 metrics.
    found = [(batches, 0, state) for batches, state in _checkpoint_differences(straight, paused)]
    found += [(batches, 1, state) for batches, state in _trace_differences(traces)]
    found += [
        (batches, 2, f"metrics/{group}")
        for (group, batches, metrics), other in zip(straight.metrics, paused.metrics, strict=False)
        if json.dumps((group, batches, metrics)) != json.dumps(other)
    ]
    if not found:
        return None
    batches, order, state = min(found, key=lambda each: each[:2])
    if batches < pause or (batches == pause and order != 1):
        return Divergence(batches, state, _UNSEEDED)
    reset = _reset_attributes(traces, pause)
    if state in reset:
        return Divergence(batches, state, "it is not wrapped, so a resume resets it. Pass it to context.wrap_state.")
    if reset and state != "data":
        cause = f"a resume resets {', '.join(reset)}. Derive that from batch_idx, or save it with context.wrap_state."
        return Divergence(batches, state, cause)
    return Divergence(batches, state, _CAUSES.get(state.partition("/")[0], _UNWRAPPED_STATE))


def _trace(run: DryRunResult) -> list[dict[str, Any]]:
    return [json.loads(line) for path in run.traces if path.exists() for line in path.read_text().splitlines()]


def _differing(pair: tuple[Any, Any]) -> list[str]:
    a, b = (entry["attributes"] for entry in pair)
    return [name for name in a | b if a.get(name) != b.get(name)]


def _trace_differences(traces: list[tuple[Any, Any]]) -> Iterator[tuple[int, str]]:
    for a, b in traces:
        yield from ((a["batch"], name) for name in _differing((a, b)) if name in a["stateful"])
        if a["data"] != b["data"]:
            yield a["batch"], "data"


def _reset_attributes(traces: list[tuple[Any, Any]], pause: int) -> list[str]:
    """Return the attributes that first differ at the resume. Times and paths differ all along, and prove nothing."""
    always = {name for pair in traces if pair[0]["batch"] < pause for name in _differing(pair)}
    return [name for pair in traces if pair[0]["batch"] == pause for name in _differing(pair) if name not in always]


def _checkpoint_differences(straight: DryRunResult, paused: DryRunResult) -> Iterator[tuple[int, str]]:
    def rank(name: str) -> int:
        kind = name.partition("/")[0]
        return _ORDER.index(kind) if kind in _ORDER else len(_ORDER)

    for batches in sorted(straight.checkpoints.keys() & paused.checkpoints.keys()):
        a, b = (open_checkpoint(run.checkpoints[batches]) for run in (straight, paused))
        if names := [difference["name"] for difference in differences(a, b)]:
            yield batches, min(names, key=rank)
            return
