"""How far a checkpoint had trained, where its files do not say."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.foreign.by_shape import as_count
from harness.checkpoint.format.lazy_tensor import leaves
from harness.checkpoint.format.saved_state import SavedPosition, SavedState

_BATCH_NORM = "BatchNorm's num_batches_tracked"
_SCHEDULER = "the scheduler's last_epoch"


class UnknownPosition(CheckpointError):
    pass


def known_position(saved: SavedState) -> SavedPosition | None:
    """Return the position as far as it can be told without a trial, taking one batch for each step."""
    with contextlib.suppress(UnknownPosition):
        position = position_of(saved, aggregation_frequency=1, strides={})
        return None if position.source == _inferred([_SCHEDULER]) else position  # which may have counted epochs
    return None


def position_of(saved: SavedState, aggregation_frequency: int, strides: Mapping[str, int | None]) -> SavedPosition:
    """Return the position in batches. `strides` has each scheduler's batches per step (default 1, None if unknown)."""
    if saved.position is not None:
        times = f", times {aggregation_frequency}" if saved.position.counts_steps and aggregation_frequency > 1 else ""
        return SavedPosition(saved.position.batches(aggregation_frequency), saved.position.source + times)
    evidence = list(_evidence(saved, aggregation_frequency, strides))
    if counter := _confirmed_counter(saved.counters, evidence, aggregation_frequency):
        return counter
    evidence += [(c.source, c.batches(aggregation_frequency), 1) for c in saved.counters]
    # Each piece of evidence allows the batches from its count up to its next step.
    lowest = max((batches for _, batches, _ in evidence), default=0)
    agrees = all(lowest < batches + stride for _, batches, stride in evidence)
    # BatchNorm alone also counts pretraining, and a coarse scheduler leaves a range.
    if agrees and any(stride <= aggregation_frequency and name != _BATCH_NORM for name, _, stride in evidence):
        return SavedPosition(lowest, _inferred(name for name, _, _ in evidence))
    found = "; ".join(f"{name} suggests {batches}" for name, batches, _ in evidence)
    raise UnknownPosition(
        f"{saved.path} does not say how many batches it was trained for{f' ({found})' if found else ''}. "
        "Give the number with --at-batch N, or count from 0 with --warm-start."
    )


def _inferred(sources: Iterable[str]) -> str:
    return "inferred from " + " and ".join(dict.fromkeys(sources))


def _confirmed_counter(
    counters: list[SavedPosition], evidence: list[tuple[str, int, int]], aggregation_frequency: int
) -> SavedPosition | None:
    """Return a counter that other evidence bears out. A key such as `step` may count within the epoch, or be a goal."""
    counts = [(c.batches(aggregation_frequency), c.source) for c in counters] + [(c.count, c.source) for c in counters]
    for name, batches, stride in evidence:
        # Savers count from 0 or from 1, and a scaler skips the odd step.
        near = [each for each in counts if abs(each[0] - batches) <= max(stride, batches // 100)]
        if near and name != _BATCH_NORM:
            count, source = min(near, key=lambda each: abs(each[0] - batches))
            return (
                SavedPosition(count, source) if count >= batches else SavedPosition(batches, _inferred([name, source]))
            )
    is_uncontested = not any(batches for name, batches, _ in evidence if name != _BATCH_NORM)
    return SavedPosition(*counts[0]) if is_uncontested and len({c.count for c in counters}) == 1 else None


def _evidence(
    saved: SavedState, aggregation_frequency: int, strides: Mapping[str, int | None]
) -> Iterator[tuple[str, int, int]]:
    # The largest count, since a layer may have been frozen or unused for a while.
    if steps := _counts(saved.of_kind("optimizers"), "/step"):
        yield "the optimizer's step count", max(steps) * aggregation_frequency, aggregation_frequency
    for name, scheduler in saved.of_kind("lr_schedulers").items():
        stride, count = strides.get(name, 1), as_count(scheduler.get("last_epoch"))
        is_on_plateau = "num_bad_epochs" in scheduler  # it counts validations
        if stride is not None and count is not None and not is_on_plateau:
            yield _SCHEDULER, count * stride, max(stride, aggregation_frequency)
    if passes := _counts(saved.of_kind("models"), "num_batches_tracked"):
        yield _BATCH_NORM, max(passes), 1


def _counts(parts: Mapping[str, object], ending: str) -> list[int]:
    counts = (as_count(value) for path, value in leaves(parts) if path.endswith(ending))
    return [count for count in counts if count is not None]
