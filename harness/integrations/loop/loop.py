"""The class that a script sees."""

import atexit
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar, overload

from harness.integrations.attachment.reporting.report_log import ReportLog
from harness.integrations.loop.driver import Driver
from harness.integrations.loop.for_statements import is_left_on_purpose, iterates_directly
from harness.integrations.loop.in_an_experiment import ResumingDriver
from harness.integrations.loop.named_state import NamedState
from harness.integrations.loop.source import place_of
from harness.integrations.loop.variables import script_frames
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.training.data.loader_workers import end_leftover_workers
from trial_api import TrialError

_Item = TypeVar("_Item")


class Loop:
    """Makes a script's own training loop resume exactly. Name its models, optimizers and schedulers, in any order.

    Outside an experiment the loop runs on the same batches, and saves nothing.
    """

    def __init__(self, *state: object) -> None:
        self._state = NamedState(state)
        if not self._state.models:
            raise TrialError("Loop() was given no model. Name the script's state, as in Loop(model, optimizer).")
        self._driver: Driver | None = None
        atexit.register(end_leftover_workers)

    def epochs(self, epochs: int | range) -> "Turns[int]":
        """Stand for `range(epochs)` or for that range. A resumed script goes on in the epoch that it was in."""
        return Turns(self, _as_range("epochs", epochs), counts_epochs=True, loader=None)

    def batches(self, loader: Iterable[_Item]) -> Iterable[_Item]:
        """Stand for the training loader in one epoch. The script is saved and paused between two batches."""
        if self._driver is None or not self._driver.counts_epochs:
            raise TrialError(
                "batches() was called outside `for epoch in loop.epochs(n)`, so a resume would not know its epoch. "
                "Put that around it, or count steps with `for step, batch in loop.steps(n, loader)`."
            )
        return self._driver.batches(_as_loader(loader))

    @overload
    def steps(self, steps: int | range) -> "Turns[int]": ...
    @overload
    def steps(self, steps: int | range, loader: Iterable[_Item]) -> "Turns[tuple[int, _Item]]": ...
    def steps(self, steps: int | range, loader: Iterable[_Item] | None = None) -> "Turns[Any]":
        """Stand for `range(steps)`. With a loader, give each step a batch, through as many passes as it takes."""
        source = None if loader is None else _as_loader(loader)
        return Turns(self, _as_range("steps", steps), counts_epochs=False, loader=source)


class Turns(Generic[_Item]):
    """The epochs or steps of one `for` statement."""

    def __init__(self, loop: Loop, numbers: range, counts_epochs: bool, loader: Iterable[Any] | None) -> None:
        self._loop = loop
        self._numbers = numbers
        self._counts_epochs = counts_epochs
        self._loader = loader

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[_Item]:
        name = "epochs" if self._counts_epochs else "steps"
        if self._loop._driver is not None or ReportLog.current is not None:
            raise TrialError(f"loop.{name}() was begun inside another training loop. Use range() for the inner one.")
        frames = script_frames()
        if frames and place_of(frames[-1]) and not iterates_directly(self, may_enumerate=False):
            raise TrialError(
                f"A resume could not put the statement that takes loop.{name}() back where it was. Write "
                f"`for {name[:-1]} in loop.{name}(n):`, with nothing around it but a progress bar."
            )
        driver = self._loop._driver = _driver_for(self._loop._state, self._numbers, self._counts_epochs)
        try:
            yield from driver.epochs() if self._counts_epochs else driver.steps(self._loader)
        except GeneratorExit:
            # Python closes this alike after a `break` and after an exception, which leaves half a step behind.
            if is_left_on_purpose():
                driver.finish(may_exit=False)
            raise
        else:
            driver.finish(may_exit=True)
        finally:
            self._loop._driver = None
            driver.close()


def _driver_for(state: NamedState, numbers: range, counts_epochs: bool) -> Driver:
    folder = AttemptFolder.of_this_process()
    if folder is None or not AttemptSpec.read(folder.spec).config.entry.is_a_command:
        return Driver(state, numbers, counts_epochs)
    return ResumingDriver(state, numbers, counts_epochs, folder)


def _as_range(name: str, given: Any) -> range:
    if isinstance(given, range):
        return given
    try:
        return range(operator.index(given))
    except TypeError:
        raise TrialError(f"loop.{name}() was given {given!r}. Give a whole number, or a range.") from None


def _as_loader(given: Any) -> Iterable[Any]:
    if not isinstance(given, Iterable):
        raise TrialError(f"The loop was given a {type(given).__name__} to take batches from. Give it a DataLoader.")
    return given
