"""What ten times the tensors, trials and metrics cost. The scheduler is the real one, and its workers only report."""

import contextlib
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from programs.notes import timed
from table import HERE, Row, config, ratio

from harness.config.loading import config_from
from harness.executors.base import Exit
from harness.executors.local.executor import LocalExecutor
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended, Event, EventWriter, MetricsReported, RungsReached, Started
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.spec import AttemptSpec
from harness.records import AttemptRecord, Launch
from harness.scheduler.loop import Scheduler
from harness.service.queries import experiments, metrics
from harness.service.submit import submission
from harness.store.home import Home
from harness.store.store import Store
from parts import restoring, saving


class InstantWorkers(LocalExecutor):
    def __init__(self, reports: int = 0) -> None:
        super().__init__()
        self.seconds_reporting = 0.0
        self._reports = reports

    def start(
        self, folder: AttemptFolder, spec: AttemptSpec, launch: Launch, variables: Mapping[str, str], slots: list[str]
    ) -> None:
        began = time.perf_counter()
        rung, loss = spec.rungs_cleared, spec.seed / 2**31
        batches, earlier = (
            spec.rungs[rung] if spec.rungs else 16,
            spec.checkpoints[0].name if spec.checkpoints else None,
        )
        events: list[Event] = [Started(earlier, 0, rung, 16, None)]
        events += [MetricsReported(n + 9, "training", n, {"loss": loss}) for n in range(self._reports)]
        events += [MetricsReported(rung, "validation", batches, {"loss": loss})]
        events += [RungsReached(rung + 1, batches, loss)] if spec.rungs else []
        events += [
            CheckpointSaved(str(uuid.uuid4()), batches, 1, "end"),
            Ended("paused" if batches < 16 else "completed"),
        ]
        writer = EventWriter(folder.events)
        for event in events:
            writer.emit(event)
        writer.close()
        self.seconds_reporting += time.perf_counter() - began

    def is_alive(self, folder: AttemptFolder) -> bool:
        return False

    def clean_up(self, folder: AttemptFolder, attempt: AttemptRecord) -> Exit:
        return Exit(Ended("failed"))

    def wait(self, seconds: float) -> None:
        """They have all ended."""


@contextlib.contextmanager
def _created(**searcher: Any) -> Iterator[Store]:
    with tempfile.TemporaryDirectory() as home, contextlib.closing(Store(Home.open(Path(home)))) as store:
        settings = config_from(config("tiny:Tiny", 16, searcher=searcher))
        submission.create(store, submission.submission_of(settings, HERE / "growth.yaml", HERE, InitialCheckpoint()))
        yield store


class _Search:
    def __init__(self, store: Store, trials: int) -> None:
        self._store, self._workers = store, InstantWorkers()
        self._scheduler = Scheduler(store, self._workers)
        self.seconds_for(trials)

    def _count(self) -> int:
        return int(self._store.execute("SELECT max(id) FROM trials").fetchone()[0])

    def seconds_for(self, trials: int) -> float:
        """That many more, each."""
        first, began = self._count(), time.perf_counter() - self._workers.seconds_reporting
        while self._count() < first + trials:
            self._scheduler.tick()
        return (time.perf_counter() - self._workers.seconds_reporting - began) / (self._count() - first)

    def seconds_describing(self) -> float:
        return timed(experiments.describe, self._store, 1)


def _search(name: str, **searcher: Any) -> Iterator[Row]:
    searcher |= {"name": name, "max_trials": 20_000}
    with _created(**searcher) as small_store, _created(**searcher) as large_store:
        small, large = _Search(small_store, 1_000), _Search(large_store, 10_000)
        if name == "random":
            few, many = zip(*((small.seconds_describing(), large.seconds_describing()) for _ in range(3)), strict=True)
            yield Row("Describing 10,000 trials", f"1,000, {statistics.median(few):.2f} s", ratio(many, few), 12)
        few, many = zip(*((small.seconds_for(30), large.seconds_for(30)) for _ in range(9)), strict=True)
    floor = f"after 1,000, {statistics.median(few) * 1e3:.0f} ms"
    yield Row(f"Scheduling one more `{name}` trial after 10,000", floor, ratio(many, few), 1.25)


def _metrics(reports: int) -> float:
    with _created() as store:
        seconds = timed(Scheduler(store, workers := InstantWorkers(reports)).run_until_idle) - workers.seconds_reporting
        return seconds + timed(metrics.reports, store, [1])


def _tensors(count: int) -> float:
    state: dict[str, Any] = {"tensors": count, "elements": 256}
    return float(
        statistics.median(saving.saves(3, **state)["durable"])
        + statistics.median(restoring.resumes(3, **state)["restore"])
    )


def _tenfold(seconds_for: Callable[[int], float], count: int) -> tuple[float, float]:
    """The time for `count`, from before and after the run with ten times that, and the ratio."""
    before, many, after = seconds_for(count), seconds_for(10 * count), seconds_for(count)
    return (before + after) / 2, 2 * many / (before + after)


def rows() -> Iterator[Row]:
    few, growth = _tenfold(_tensors, 1500)
    yield Row("Saving and restoring 15,000 tensors", f"1,500, {few:.2f} s", growth, 12)
    few, growth = _tenfold(_metrics, 100_000)
    yield Row("Storing and reading a million reports", f"100,000, {few:.1f} s", growth, 12)
    yield from _search("random")
    yield from _search("async_halving", num_rungs=3)
