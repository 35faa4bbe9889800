"""Hands out a `Loop`'s epochs, steps and batches. By itself it saves nothing, which is how a script runs alone."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from harness.integrations.attachment.attachment import data_seed
from harness.integrations.attachment.data.resumable_loader import DataSettings, ResumableLoader
from harness.integrations.attachment.script_objects import is_machinery
from harness.integrations.loop.for_statements import inside_progress_bars
from harness.integrations.loop.named_state import NamedState
from harness.ranks import RankInfo, Ranks
from harness.seeds import derive_seed
from harness.training.data.stream import END
from trial_api import TrialError

_stages = itertools.count()


class Driver:
    def __init__(self, state: NamedState, numbers: range, counts_epochs: bool) -> None:
        self.state = state
        self.numbers = numbers
        self.counts_epochs = counts_epochs
        self.turn = 0  # the index in `numbers` of the epoch or step that is under way
        self.loader: ResumableLoader | None = None
        self.has_trained_this_epoch = self.is_in_the_pass = False
        self._seed = derive_seed(data_seed(next(_stages)), 0)

    def epochs(self) -> Iterator[Any]:
        while self.turn < len(self.numbers) and not self.is_over():
            self.has_trained_this_epoch = False
            self.begin_epoch()
            yield self.numbers[self.turn]
            if not self.has_trained_this_epoch:
                raise TrialError(
                    f"Epoch {self.numbers[self.turn]} has not called loop.batches(), so it could not be paused. "
                    "Write `for batch in loop.batches(loader):`, or count with loop.steps(n) if there is no loader."
                )
            self.turn, self.has_trained_this_epoch = self.turn + 1, False

    def batches(self, source: Iterable[Any]) -> Iterable[Any]:
        if self.has_trained_this_epoch:  # It is no training loader, or one that a resume does not come back into.
            return source
        self.has_trained_this_epoch = self.is_in_the_pass = True
        self._use(source, self.turn).begin_pass(self.turn)
        self.before_the_pass()
        return Pass(self, source)

    def steps(self, source: Iterable[Any] | None) -> Iterator[Any]:
        if source is not None:
            self._use(source, 0).begin_pass()
        self.before_the_steps()
        while self.turn < len(self.numbers) and not self.is_over():
            self.before_a_batch()
            batch = None if self.loader is None else self._next_of_any_pass(self.loader)
            self.begin_step(batch)
            yield self.numbers[self.turn] if self.loader is None else (self.numbers[self.turn], batch)
            self.end_step()
            self.turn += 1

    def _use(self, source: Iterable[Any], first_pass: int) -> ResumableLoader:
        # A loader resumes sooner than a progress bar around it, which could only be read again.
        source = inside_progress_bars(source) if type(source).__module__.startswith("tqdm") else source
        if self.loader is None or self.loader.source is not source:
            if self.loader is not None:
                self.loader.close()
            self.loader = self.open_loader(source, first_pass)
        return self.loader

    @staticmethod
    def _next_of_any_pass(loader: ResumableLoader) -> Any:
        if (batch := next(loader, END)) is END:
            loader.begin_pass()
            if (batch := next(loader, END)) is END:
                raise TrialError(
                    f"The loader yields no batch on pass {loader.pass_index + 1}. Give loop.steps() something that "
                    "can be iterated again and again, and check its batch size and drop_last."
                )
        return batch

    def open_loader(self, source: Iterable[Any], first_pass: int) -> ResumableLoader:
        ranks = Ranks(RankInfo(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None)
        settings = DataSettings(self._seed, ranks, self.state.device, lambda text: False, is_machinery)
        return ResumableLoader(source, settings, first_pass)

    def close(self) -> None:
        if self.loader is not None:
            self.loader.close()

    # In an experiment, these save and restore.

    def is_over(self) -> bool:
        return False

    def begin_epoch(self) -> None:
        pass

    def before_the_pass(self) -> None:
        pass

    def before_the_steps(self) -> None:
        pass

    def before_a_batch(self, batches: "Pass | None" = None) -> None:
        pass

    def begin_step(self, batch: Any) -> None:
        pass

    def end_step(self) -> None:
        pass

    def finish(self, may_exit: bool) -> None:
        pass


class Pass:
    """One epoch's batches. For all but iterating, it stands for the script's loader."""

    def __init__(self, driver: Driver, source: Any) -> None:
        self._driver = driver
        self._source = source
        self._was_iterated = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        driver = self._driver
        if self._was_iterated:
            raise TrialError(
                "What loop.batches() gave was iterated a second time. For that, iterate the loader itself."
            )
        self._was_iterated = True
        assert driver.loader is not None
        try:
            while not driver.is_over():
                driver.before_a_batch(self)
                if (batch := next(driver.loader, END)) is END:
                    return
                driver.begin_step(batch)
                yield batch
                del batch
                driver.end_step()
        finally:
            driver.is_in_the_pass = False
