"""Checks that a resume goes on as the interrupted run did, and records what the next resume will be checked against."""

import contextlib
import dataclasses
import json
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash

from harness.protocol.events import ResumeChecked
from harness.protocol.side_files.resumes import NO_DATA, NO_LOSS, BatchLog, BatchRecord, Resume
from harness.protocol.spec import AttemptSpec
from harness.ranks import Ranks
from harness.training.data.fingerprint import batch_fingerprint
from harness.training.metrics import all_on_host
from harness.training.reporting.attempt import Attempt

_log = logging.getLogger("harness")
# The loss tells of every batch's data. Fingerprints, which cost more, tell whether the data was the cause.
_FINGERPRINTED_AFTER_A_SAVE, _FINGERPRINTED_EVERY = 2, 256
# After a start or a save, a kill loses no record. Later a write waits for a poll, since it slows the quickest steps.
_WRITTEN_AT_ONCE = 256
_SECONDS_TO_WAIT_FOR_A_BATCH = 0.5
_SECONDS_ON_THE_DEVICE = 5  # Fetching losses makes the host wait, so they are fetched together.
_NUMBERS = (np.float32, float)
_OTHER_DATA = (
    "has other data than before. Look for changed files, and for a sampler or dataset that draws from the clock or "
    "from an unseeded generator"
)
_OTHER_LOSS = "Look for state that the log says is not saved, kernels that are not deterministic, or failing hardware"


@dataclasses.dataclass(frozen=True)
class Expectations:
    """What a checkpoint says of the resume from it."""

    is_built_alike: bool = False  # whether the code and the settings are those that saved it
    next_data: str | None = None
    cause: str | None = None  # why it cannot be exact


class ResumeCheck:
    """Every rank compares its own batches, and rank 0 reports for all."""

    def __init__(self, attempt: Attempt, ranks: Ranks, first_batch: int) -> None:
        self._attempt = attempt
        self._ranks = ranks
        self._log = BatchLog(attempt.folder.path, ranks.rank, _conditions_of(attempt.spec), first_batch)
        self._found = Resume(first_batch)
        self._expected: list[BatchRecord] = []
        self._recorded = first_batch  # the position up to which batches have been compared
        self.open_until = 0  # The check is settled at this position, if not before.
        self._loss_name: Any = "loss"
        self._data = NO_DATA
        self._fingerprints_until = first_batch + _FINGERPRINTED_AFTER_A_SAVE
        self.next_fingerprint = first_batch
        self._writes_at_once_until = first_batch + _WRITTEN_AT_ONCE
        self._unwritten: list[tuple[int, Any]] = []
        self._fetched_at = time.monotonic()
        self._awaited: _AwaitedBatch | None = None

    def begin(self, is_a_resume: bool, next_data: str | None, cause: str | None) -> None:
        """Begin to compare, as a collective. `cause` is what is already known to make the resume inexact."""
        with contextlib.suppress(OSError):
            self._expected = self._log.of_earlier_attempts()
        if next_data is not None:
            loss = self._expected[0].loss if self._expected else NO_LOSS
            self._expected[:1] = [BatchRecord(int(next_data, 16), loss)]
        counts, causes = zip(*self._ranks.allgather((len(self._expected), cause)), strict=True)
        self._found = dataclasses.replace(self._found, cause=next(filter(None, causes), None))
        if max(counts):
            self.open_until = self._found.batches + (min(counts) or 1)
            self._fingerprints_until = max(self._fingerprints_until, self.open_until)
        if is_a_resume or self.open_until:
            self._attempt.emit(ResumeChecked(self._found))

    def note_data(self, batch: Any) -> None:
        """Take the batch's fingerprint. Call this for the batch at `next_fingerprint`."""
        self._data, batch_idx = batch_fingerprint(batch), self.next_fingerprint
        self.next_fingerprint += 1 if batch_idx + 1 < self._fingerprints_until else _FINGERPRINTED_EVERY
        if self._awaited is not None:
            self._awaited.arrive(self._data)
            self._awaited = None

    def note_metrics(self, batch_idx: int, metrics: dict[str, Any]) -> None:
        loss = metrics.get(self._loss_name)
        if type(loss) not in _NUMBERS:
            self._loss_name = name_of_the_loss(metrics)
            loss = metrics.get(self._loss_name, NO_LOSS)
            self.next_fingerprint = batch_idx + 1 if loss is NO_LOSS else self.next_fingerprint
        self._unwritten.append((self._data, loss))
        self._data = NO_DATA
        if batch_idx < self._writes_at_once_until:
            self.write()

    def write(self, waits: bool = False) -> None:
        """Record and compare the latest batches. Losses on a device are fetched only now and then, unless `waits`."""
        if not self._unwritten:
            return
        if isinstance(last := self._unwritten[-1][1], torch.Tensor) and not last.is_cpu:
            # On XLA, a fetch at a time that the clock chooses could cut the step's graph, and so change its bits.
            is_due = last.is_cuda and time.monotonic() >= self._fetched_at + _SECONDS_ON_THE_DEVICE
            if not (waits or is_due):
                return
            self._fetched_at = time.monotonic()
            fetched = all_on_host([{"data": data, "loss": loss} for data, loss in self._unwritten])
            self._unwritten = [(each["data"], np.asarray(each["loss"]).item()) for each in fetched]
        records, self._unwritten = [(data, float(loss)) for data, loss in self._unwritten], []
        self._log.append(records)
        if self.open_until:
            for data, loss in records:
                self._compare(data, loss)

    def _compare(self, data: int, loss: float) -> None:
        found, index = self._found, self._recorded - self._found.batches
        self._recorded += 1
        if self._recorded > self.open_until or index >= len(self._expected) or found.differs_at is not None:
            return
        before = self._expected[index]
        knows_the_data = NO_DATA not in (before.data, data)
        changes: dict[str, Any] = {"next_data_matches": before.data == data} if knows_the_data and not index else {}
        if fault := _difference(before, BatchRecord(data, loss)):
            rank = f" on rank {self._ranks.rank}" if self._ranks.size > 1 else ""
            changes |= {"differs_at": self._recorded - 1, "cause": f"batch {self._recorded - 1}{rank} {fault}"}
        elif before.loss != NO_LOSS or (knows_the_data and loss == NO_LOSS and len(self._expected) > 1):
            changes["reproduced"] = found.reproduced + 1
        self._found = dataclasses.replace(found, **changes)
        if fault and self._ranks.size == 1:
            self._settle()

    def settle(self) -> None:
        """Report what the ranks have found so far. Every rank calls this at `open_until`, and at reports and saves."""
        self.write(waits=True)
        if self.open_until:
            self._settle()

    def _settle(self) -> None:
        everywhere = self._ranks.allgather(self._found)
        differing = [each for each in everywhere if each.differs_at is not None]
        matches = {each.next_data_matches for each in everywhere} - {None}
        self._found = dataclasses.replace(
            min(differing, key=lambda each: each.differs_at or 0, default=everywhere[0]),
            reproduced=min(each.reproduced for each in everywhere),
            next_data_matches=all(matches) if matches else None,
        )
        self._attempt.emit(ResumeChecked(self._found))
        if differing:
            _log.warning("This resume is not exact: %s.", self._found.cause)
            with contextlib.suppress(OSError):
                self._log.supersede_earlier()
        elif self._recorded >= self.open_until and self._found.reproduced:
            _log.info("Checked: %s.", self._found)
        if differing or self._recorded >= self.open_until:
            self.open_until, self._expected = 0, []

    def await_next_data(self, batches: int) -> Callable[[], str | None]:
        """Return a function with which a save in the background gets the fingerprint of the batch that follows it."""
        self._fingerprints_until = max(self._fingerprints_until, batches + _FINGERPRINTED_AFTER_A_SAVE)
        self.next_fingerprint, self._writes_at_once_until = batches, batches + _WRITTEN_AT_ONCE
        self._awaited = self._awaited or _AwaitedBatch()
        return self._awaited.fingerprint

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # The device may have failed, and that error comes first.
            self.write()
        self._log.close()


class _AwaitedBatch:
    def __init__(self) -> None:
        self._training = threading.current_thread()
        self._has_arrived = threading.Event()
        self._data = NO_DATA

    def arrive(self, data: int) -> None:
        self._data = data
        self._has_arrived.set()

    def fingerprint(self) -> str | None:
        """Return None if training waits for this save, or if the batch is slow to come."""
        if threading.current_thread() is not self._training:
            self._has_arrived.wait(_SECONDS_TO_WAIT_FOR_A_BATCH)
        return as_text(self._data)


def as_text(fingerprint: int) -> str | None:
    return None if fingerprint == NO_DATA else f"{fingerprint:016x}"


def _difference(before: BatchRecord, now: BatchRecord) -> str | None:
    if before.loss == now.loss != NO_LOSS:
        return None  # Whatever else differs in the batch has no effect.
    if NO_DATA not in (before.data, now.data) and before.data != now.data:
        return _OTHER_DATA
    if NO_LOSS not in (before.loss, now.loss) and repr(before.loss) != repr(now.loss):
        return f"had loss {before.loss!r} and now has {now.loss!r}. {_OTHER_LOSS}"
    return None


def name_of_the_loss(metrics: dict[str, Any]) -> Any:
    """Choose a metric that has to repeat: a loss, or else a tensor. Other numbers may be times."""
    scalars = {name: value for name, value in metrics.items() if _is_one_real_number(value)}
    losses = sorted((name for name in scalars if "loss" in str(name).lower()), key=lambda name: name != "loss")
    return next(
        iter(losses or (n for n, value in scalars.items() if isinstance(value, np.float32 | torch.Tensor))), None
    )


def _is_one_real_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float | np.floating)


def _conditions_of(spec: AttemptSpec) -> str:
    """Return a digest of all that the user can change between two attempts, and that decides their batches."""
    config = spec.config
    settings = config.optimizations, config.searcher.length, config.min_validation_period, config.scheduling_unit
    layout = config.resources.ranks, config.runtime.backend, config.runtime.mesh, config.runtime.precision
    conditions = spec.code_version, spec.hparams, config.data, settings, layout, spec.restart_state.skipped_batches
    return xxhash.xxh3_64_hexdigest(json.dumps(conditions, default=repr).encode())
