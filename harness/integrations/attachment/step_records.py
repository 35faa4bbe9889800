"""Records each step's data and loss, for the check that a resume makes of itself and for `harness check`."""

import logging
from typing import Any

import torch

from harness.ranks import Ranks
from harness.training.reporting.attempt import Attempt
from harness.training.reporting.tracing import Tracer
from harness.training.resume_check import ResumeCheck

_log = logging.getLogger("harness")


class StepRecords:
    def __init__(self, attempt: Attempt, ranks: Ranks, first_step: int) -> None:
        self._check = ResumeCheck(attempt, ranks, first_step)
        self._tracer = Tracer(attempt.folder.trace) if attempt.spec.dry_run and attempt.rank == 0 else None
        self._step = first_step
        self._has_a_batch = False

    def begin(self, is_a_resume: bool, departure: str | None) -> None:
        if departure:
            _log.warning("This resume is not exact: %s.", departure)
        self._check.begin(is_a_resume, None, departure)

    def note_batch(self, batch: Any) -> None:
        """Take note of a step's first batch, and ignore its others."""
        if self._has_a_batch:
            return
        self._has_a_batch = True
        if self._step == self._check.next_fingerprint:
            self._check.note_data(batch)
        if self._tracer is not None:
            self._tracer.note_data(self._step, batch)

    def note_loss(self, loss: Any) -> None:
        self.note_batch(None)
        metrics = {"loss": loss.detach() if isinstance(loss, torch.Tensor) else loss}
        is_a_number = isinstance(loss, float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
        self._check.note_metrics(self._step, metrics if is_a_number else {})
        if self._tracer is not None:
            self._tracer.note_metrics(metrics)
        self._step, self._has_a_batch = self._step + 1, False
        if self._step == self._check.open_until:
            self._check.settle()

    def write(self) -> None:
        self._check.write()

    def settle(self) -> None:
        self._check.settle()

    def close(self) -> None:
        self._check.close()
