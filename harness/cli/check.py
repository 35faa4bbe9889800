"""`harness check`."""

import dataclasses
import signal
from pathlib import Path

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.common.submit_options import TakesACommand, read_submission
from harness.cli.render.output import echo, notice, print_json
from harness.errors import InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.protocol.log_lines import LOG_PREFIX, untagged
from harness.protocol.spec import DryRun
from harness.service.check.dry_run import can_be_checked, dry_runs
from harness.service.submit.submission import with_resolved_start

_STEPS = 14  # so that the pause comes after an odd number
_NOTHING_TO_CHECK = (
    "The script trains through neither transformers, Lightning, harness.Loop nor harness.Trainer, so the harness "
    "cannot pause it at a chosen step. For a loop of your own, use harness.Loop."
)

# Every resume logs these, about its device, its checkpoint, its data and its own check.
_ROUTINE_NOTICES = ("Running ", "Resuming at", "Replaying", "Drawing", "Checked")


@click.command(cls=TakesACommand)
@options.optional_config_file
@options.code_folder
@options.overrides
@click.option(
    "--batches",
    type=click.IntRange(2, 2**53),
    metavar="N",
    help=f"How long to train. Default: {_STEPS} optimizer steps.",
)
@options.as_json
def check(
    config: Path | None,
    command: list[str],
    code: Path | None,
    overrides: tuple[str, ...],
    batches: int | None,
    as_json: bool,
) -> int:
    """Prove that a trial resumes exactly: train briefly with no save, then with a pause. Exits 1 if they differ."""
    submitted = read_submission(config, command, code, overrides, InitialCheckpoint())
    if not can_be_checked(submitted):
        raise InputError(_NOTHING_TO_CHECK)
    if submitted.start is not None:
        submitted = connect().command(with_resolved_start, submitted, notice)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers and their files are cleared away
    batches = batches or _STEPS * submitted.config.optimizations.aggregation_frequency
    with dry_runs(submitted) as run:
        straight = run(DryRun(batches=batches, saves=False, pauses=False))
        if not straight.traces[0].exists():
            raise InputError(_NOTHING_TO_CHECK)
        paused = run(DryRun(batches=batches, pauses=True))
        from harness.service.check.divergence import first_divergence  # imports torch

        total = max(straight.checkpoints)
        if paused.paused_at is None:
            raise InputError(f"The trial ended after {total} batches, too soon for a pause. Let it train for longer.")
        divergence = first_divergence(
            straight, paused, lambda saves: run(DryRun(batches=total, saves=saves, pauses=False))
        )
    lines = (untagged(line)[1] for line in paused.log)
    notices = (line.removeprefix(LOG_PREFIX) for line in lines if line.startswith(LOG_PREFIX))
    warnings = list(dict.fromkeys(line for line in notices if not line.startswith(_ROUTINE_NOTICES)))
    if as_json:
        found = dataclasses.asdict(divergence) if divergence else None
        summary = {"exact": divergence is None, "batches": total, "paused_at": paused.paused_at}
        print_json(summary | {"divergence": found, "warnings": warnings})
        return 1 if divergence else 0
    for warning in warnings:
        echo(f"Warning: {warning}")
    if divergence is None:
        echo(f"exact: {total} batches end on the same bits with and without a pause at batch {paused.paused_at}.")
        return 0
    echo(f"diverged: {divergence.state} differs at batch {divergence.batches} (the pause was at {paused.paused_at}).")
    echo(f"Likely cause: {divergence.cause}")
    return 1
