"""The options that start an experiment from a checkpoint."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from harness.attempt.start import Start
from harness.checkpoint.errors import CheckpointError, UntrustedPickle
from harness.cli import options
from harness.config.section import LARGEST_COUNT
from harness.errors import InputError
from harness.scheduler.sources import source_path
from harness.scheduler.store.store import Store
from harness.scheduler.submission import Submission

_OPTIONS = (
    click.option("--resume-from", type=options.PATH, help="Continue a checkpoint of any layout at its saved position."),
    click.option("--warm-start", type=options.PATH, help="Restore a checkpoint, and count from batch 0."),
    click.option("--weights-only", is_flag=True, help="Restore only that checkpoint's models."),
    click.option(
        "--at-batch", type=click.IntRange(0, LARGEST_COUNT), metavar="N", help="The position for --resume-from."
    ),
    options.trust_pickle,
)


def start_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options, and passes them on as `start`."""

    @functools.wraps(command)
    def with_start(
        resume_from: Path | None,
        warm_start: Path | None,
        weights_only: bool,
        at_batch: int | None,
        trust_pickle: bool,
        **others: Any,
    ) -> Any:
        if resume_from and warm_start:
            raise InputError("--resume-from and --warm-start cannot be combined. Keep one.")
        if at_batch is not None and not resume_from:
            raise InputError("--at-batch gives the position for --resume-from. Add that, or drop it.")
        path = resume_from or warm_start
        start = Start(
            given=str(path.expanduser().absolute()) if path else None,
            keeps_position=resume_from is not None,
            weights_only=weights_only,
            at_batch=at_batch,
            trust_pickle=trust_pickle,
        )
        return command(start=start, **others)

    return functools.reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), with_start)


def settled_start(store: Store, submission: Submission) -> Start | None:
    """The start, pinned to one checkpoint that is known to open."""
    start = submission.start
    if start is None:
        return None
    from harness.checkpoint.opening import open_checkpoint  # imports torch
    from harness.checkpoint.steps import locate

    given = Path(start.given) if start.given else source_path(store, submission.config, submission.config_path)
    try:
        path, notes = locate(given.resolve())
        recorded = store.checkpoint(path.name)
        trusted = start.trust_pickle or (recorded is not None and store.path_of(recorded) == path)
        settled: dict[str, Any] = {"path": str(path), "trust_pickle": trusted}
        try:
            manifest = open_checkpoint(path).manifest  # a trusted pickle is run in the worker, beside its classes
        except UntrustedPickle:
            if not trusted:
                raise
            manifest = None
    except CheckpointError as error:
        raise InputError(f"Cannot start from that checkpoint. {str(error).rstrip('.')}.") from None
    for note in notes:
        click.echo(note, err=True)
    if manifest is not None and start.keeps_position:
        settled |= {"seed": manifest.trial.seed, "threads": manifest.runtime.threads}
    return start.model_copy(update=settled)
