"""Lengths and periods, as `Trainer.fit` takes them."""

import numbers
from collections.abc import Container
from typing import Any

from harness.config.sections.base import LARGEST_COUNT
from harness.config.sections.length import Length
from harness.training.schedule import Points, Setting
from trial_api import TrialError


class TrainUnit:
    """A number is a period, and a container lists exact points."""

    def __init__(self, value: int | Container[int]) -> None:
        self.value = value

    def should_stop(self, step_num: int) -> bool:
        if isinstance(self.value, Container):
            return step_num in self.value
        return self.value < 1 or step_num % self.value == 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Batch(TrainUnit):
    """Counts batches."""


class Epoch(TrainUnit):
    """Counts passes over the training loader."""


def setting_of(name: str, given: object, is_a_length: bool = False) -> Setting:
    if not isinstance(given, Batch | Epoch):
        raise TrialError(f"{name} is {given!r}. Give it a unit, as in Batch(100) or Epoch(3).")
    value: Any = given.value
    are_epochs = isinstance(given, Epoch)
    if isinstance(value, Container) and not isinstance(value, str) and not is_a_length:
        return Setting(name, Points(value, are_epochs))
    if not isinstance(value, numbers.Real) or value != value // 1:
        raise TrialError(f"{name} is {given!r}. Give a whole number{'' if is_a_length else ', or a list of them'}.")
    count = max(int(float(value)), 1)
    if count >= LARGEST_COUNT:  # sys.maxsize stands for never
        return Setting(name, Length(batches=LARGEST_COUNT))
    return Setting(name, Length(epochs=count) if are_epochs else Length(batches=count))
