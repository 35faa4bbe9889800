"""For `harness check` and `--test`: runs a trial briefly, in a home that is thrown away."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.config.sections.checkpoint_storage import CheckpointStorage
from harness.config.sections.length import Length
from harness.config.sections.notify import Notify
from harness.config.sections.searcher import Searcher
from harness.errors import HarnessError
from harness.executors.local.executor import LocalExecutor
from harness.protocol.spec import DryRun
from harness.records import State
from harness.scheduler.loop import Scheduler
from harness.service.queries.logs.reader import LogReader
from harness.service.submit import submission
from harness.snapshots.mentions import text_of
from harness.snapshots.trainers import may_attach
from harness.store.home import Home
from harness.store.store import Store


@dataclass(frozen=True)
class DryRunResult:
    checkpoints: dict[int, Path]  # by batch
    paused_at: int | None
    traces: list[Path]
    metrics: list[tuple[str, int, dict[str, object]]]
    log: list[str]


def can_be_checked(submitted: submission.Submission) -> bool:
    """Return False for a script that plainly has no loop of ours. It would be run to its very end in vain."""
    config, code = submitted.config, submitted.code
    sources = [code.original(name) for name in code.files if name.endswith(".py")]
    names_no_source = not re.search(r"\.py\b", str(config.entrypoint))
    if config.entry.trial_class or config.entry.launcher or names_no_source or may_attach(sources, config.entrypoint):
        return True
    return any(re.search(r"\bTrainer\b", text_of(source)) for source in sources)


@contextlib.contextmanager
def dry_runs(submitted: submission.Submission) -> Iterator[Callable[[DryRun], DryRunResult]]:
    """Yield a function that runs the trial once. The runs' files last as long as the block."""
    with _throwaway_store() as store, contextlib.closing(LocalExecutor()) as executor:
        yield functools.partial(_run, store, executor, _for_one_trial(submitted))


def try_one_batch(submitted: submission.Submission) -> list[str]:
    """Train a batch, validate and save, and return the log. A script with a loop of its own is told to stop at once."""
    submitted = _for_one_trial(submitted)
    searcher = submitted.config.searcher
    searcher = searcher.model_copy(
        update={"max_length": 1 if isinstance(searcher.max_length, int) else Length(batches=1)}
    )
    submitted = dataclasses.replace(submitted, config=submitted.config.model_copy(update={"searcher": searcher}))
    with _throwaway_store() as store, contextlib.closing(LocalExecutor()) as executor:
        return _run(store, executor, submitted, DryRun(batches=1, pauses=False)).log


def _for_one_trial(submitted: submission.Submission) -> submission.Submission:
    config, searcher = submitted.config, submitted.config.searcher
    seed = config.reproducibility.experiment_seed
    changes = {
        "reproducibility": config.reproducibility.with_seed(seed or 0),
        "checkpoint_storage": CheckpointStorage(save_trial_latest=10),
        "checkpoint_policy": "none",
        "min_checkpoint_period": Length(batches=0),
        "max_restarts": 0,
        "notify": Notify(),
        "searcher": Searcher(  # One sample stands for a whole search.
            name="single",
            metric=searcher.metric,
            smaller_is_better=searcher.smaller_is_better,
            max_length=searcher.max_length or searcher.length,
        ),
    }
    return dataclasses.replace(submitted, config=config.model_copy(update=changes), storage_root=None)


@contextlib.contextmanager
def _throwaway_store() -> Iterator[Store]:
    with Home.open().throwaway("check") as home, contextlib.closing(Store(home)) as store:
        yield store


def _run(store: Store, executor: LocalExecutor, submitted: submission.Submission, dry_run: DryRun) -> DryRunResult:
    experiment_id = submission.create_resolved(store, submitted)
    Scheduler(store, executor, dry_run).run_until_idle()
    (trial,) = store.trials(experiment_id)
    log = [line.text for line in LogReader(store, experiment_id).new_lines()]
    if trial.state is not State.COMPLETED or trial.message:
        when = "in the run that pauses and resumes" if dry_run.pauses else "when run straight through"
        raise HarnessError("\n".join([*log, f"The trial failed {when}. {trial.message}"]))
    checkpoints = store.checkpoints(trial.id)
    return DryRunResult(
        checkpoints={checkpoint.batches: store.path_of(checkpoint) for checkpoint in checkpoints},
        paused_at=next((checkpoint.batches for checkpoint in checkpoints if checkpoint.reason == "pause"), None),
        traces=[store.folder_of(attempt).trace for attempt in store.attempts(trial.id)],
        metrics=[
            (m.kind, m.batches, m.metrics) for kind in ("training", "validation") for m in store.metrics(trial.id, kind)
        ],
        log=log,
    )
