"""What the config says of an attached loop's length and periodic checkpoints. A script's batch is one of its steps."""

from dataclasses import dataclass
from typing import Self

from harness.config.sections.length import Length
from harness.errors import HarnessError
from harness.protocol.spec import AttemptSpec


@dataclass(frozen=True)
class Limits:
    steps: int | None
    epochs: int | None
    period: Length
    dry_run_stops: tuple[int, ...] = ()

    @classmethod
    def of(cls, spec: AttemptSpec) -> Self:
        searcher, period = spec.config.searcher, spec.config.min_checkpoint_period
        # A bare number has no unit, and Determined's configs had to give one even if the script never read it.
        lengths = [None if isinstance(searcher.max_length, int) else searcher.length]
        lengths += [searcher.as_length(rung) for rung in spec.rungs[-1:]]
        given = [length for length in lengths if length is not None]
        if period.records or any(length.records for length in given):
            raise HarnessError("The config counts records, which a script's loop does not. Count batches or epochs.")
        steps = [length.batches for length in given if length.batches]
        epochs = min((length.epochs for length in given if length.epochs), default=None)
        if spec.dry_run is None:
            return cls(min(steps, default=None), epochs, period)
        last = min([spec.dry_run.batches, *steps])
        halfway = max(last // 2, 1)
        return cls(last, epochs, period, (halfway, halfway + 1) if spec.dry_run.saves else ())

    def are_reached(self, steps: int, epochs: float) -> bool:
        return (self.steps is not None and steps >= self.steps) or (self.epochs is not None and epochs >= self.epochs)

    def total_steps(self, own: int | None, epoch_length: int | None) -> int | None:
        """Return the step at which a script ends, if its own end is at that one."""
        of_epochs = self.epochs * epoch_length if self.epochs and epoch_length else None
        return min(filter(None, (own, self.steps, of_epochs)), default=None)

    def periods_in(self, steps: int, epochs: float) -> int:
        """Return how many periodic checkpoints have fallen due by then."""
        done = int(epochs) if self.period.epochs else steps
        whole = done // self.period.amount if self.period.amount else 0
        return whole + sum(stop <= steps for stop in self.dry_run_stops)
