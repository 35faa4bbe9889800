"""Trials and their logs as text, for the `experiment`, `trial` and `run` commands."""

import dataclasses
from collections.abc import Iterator

import click

from harness.attempt.log_lines import metrics_text, shown
from harness.cli.connection import Connection
from harness.cli.output import print_json, print_table
from harness.errors import InputError
from harness.scheduler.logs import LogLine, LogReader
from harness.scheduler.store.records import TrialRecord
from harness.scheduler.views import View


def best_text(trial: View) -> str | None:
    best = trial["best_validation"]
    return f"{best['metric']}={shown(best['value'])} at batch {best['batches']}" if best else None


def result_lines(trial: View) -> list[str]:
    lines = [f"Best validation: {best_text(trial)}"] if trial["best_validation"] else []
    if checkpoint := trial["best_checkpoint"] or trial["latest_checkpoint"]:
        lines.append(f"Checkpoint at batch {checkpoint['batches']}: {checkpoint['path']}")
    return lines


def print_trial(trial: View) -> None:
    def path_of(checkpoint: View | None) -> str | None:
        return f"{checkpoint['path']} (batch {checkpoint['batches']})" if checkpoint else None

    print_table(
        [
            ("Trial", f"{trial['id']} of experiment {trial['experiment_id']}"),
            ("State", trial["state"]),
            ("Batches", f"{trial['batches']} of {shown(trial['total_batches'])}"),
            ("Restarts", trial["restarts"]),
            ("Seed", trial["seed"]),
            ("Hyperparameters", trial["hyperparameters"]),
            ("Best validation", best_text(trial)),
            ("Best checkpoint", path_of(trial["best_checkpoint"])),
            ("Latest checkpoint", path_of(trial["latest_checkpoint"])),
            ("TensorBoard", trial["tensorboard"]),
        ]
    )
    if trial["message"]:
        click.echo(f"\n{trial['message']}")
    if "metrics" in trial:
        reports = [
            (row["batches"], kind, metrics_text(row["metrics"]))
            for kind, rows in trial["metrics"].items()
            for row in rows
        ]
        click.echo()
        print_table([("Batches", "Group", "Metrics"), *sorted(reports)])


def print_logs(
    connection: Connection, experiment_id: int, trials: list[TrialRecord], follow: bool, rank: int | None, as_json: bool
) -> None:
    reader = LogReader(connection.store, trials)

    def new_lines() -> Iterator[LogLine]:
        return (line for line in reader.new_lines() if rank in (None, line.rank or 0))

    if as_json and follow:
        raise InputError("--json prints one whole document, so it cannot follow. Drop --follow or --json.")
    if as_json:
        print_json([dataclasses.asdict(line) for line in new_lines()])
        return
    for _ in connection.while_busy(experiment_id) if follow else [None]:
        for line in new_lines():
            click.echo(line.text)
