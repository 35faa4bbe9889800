"""The type of `max_length` and of the periods between validations and checkpoints."""

from typing import Self

from pydantic import model_serializer, model_validator

from harness.config.sections.base import Count, Section

UNITS = ("batches", "records", "epochs")
LENGTH_PATHS = (("searcher", "max_length"), ("min_validation_period",), ("min_checkpoint_period",))


class Length(Section):
    """An amount of training, in exactly one unit."""

    batches: Count | None = None
    records: Count | None = None
    """Rounded down to whole batches of `global_batch_size`, and at least one."""
    epochs: Count | None = None
    """Passes over the training loader, which must have a length."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        given = list(self._as_written())
        if len(given) != 1:
            raise ValueError(f"takes exactly one of batches, records or epochs, got {' and '.join(given) or 'none'}.")
        return self

    @model_serializer
    def _as_written(self) -> dict[str, int]:
        return {unit: getattr(self, unit) for unit in UNITS if getattr(self, unit) is not None}

    @property
    def unit(self) -> str:
        return next(iter(self._as_written()))

    @property
    def amount(self) -> int:
        return self._as_written()[self.unit]

    def in_batches(self, global_batch_size: int | None, epoch_length: int | None) -> int | None:
        """Return the length in batches, or None if the size of its unit is unknown."""
        if self.records:
            return max(self.records // global_batch_size, 1) if global_batch_size else None
        if self.epochs:
            return self.epochs * epoch_length if epoch_length else None
        return self.batches or 0
