"""Trials and their logs as text, for the `experiment`, `trial` and `run` commands."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import click

from harness.cli.render.leaderboard import curve
from harness.cli.render.output import echo, print_json, print_table
from harness.errors import InputError
from harness.protocol.log_lines import format_value, metrics_text
from harness.records import ExperimentRecord, State, TrialRecord
from harness.service.connection import Connection
from harness.service.queries import experiments
from harness.service.queries.experiments import View
from harness.service.queries.logs import LogLine, LogReader
from harness.snapshots.working_folder import holds_output
from harness.store.store import Store


def best_text(trial: View) -> str | None:
    best = trial["best_validation"]
    return f"{format_value(best['metric'])}={format_value(best['value'])} at batch {best['batches']}" if best else None


def _output_lines(trial: View) -> list[str]:
    has_output = trial["state"] == State.COMPLETED and holds_output(Path(trial["working_folder"]))
    return [f"Files that it wrote: {trial['working_folder']}"] if has_output else []


def result_lines(trial: View) -> list[str]:
    lines = _output_lines(trial)
    if trial["best_validation"]:
        lines.append(f"Best validation: {best_text(trial)}")
    if checkpoint := trial["best_checkpoint"] or trial["latest_checkpoint"]:
        lines.append(f"Checkpoint at batch {checkpoint['batches']}: {checkpoint['path']}")
    return lines


def search_result_lines(details: View, top: list[View]) -> list[str]:
    failed = [trial for trial in details["trials"] if trial["state"] == State.ERROR]
    lines = []
    if failed:
        first = failed[0]
        count = f"{len(failed)} of {len(details['trials'])}"
        lines.append(f"{count} trials failed. Trial {first['id']}: {first['message']}")
    best = next(trial for trial in details["trials"] if trial["id"] == details["ranking"][0])
    if best["best_validation"] and not math.isnan(best["best_validation"]["value"]):
        lines.append(f"Best trial: {best['id']}, with {best_text(best)}")
        lines.append(f"Hyperparameters: {format_value(best['hyperparameters'])}")
        lines += _output_lines(best)
    return lines + [f"Checkpoint of trial {c['trial_id']} at batch {c['batches']}: {c['path']}" for c in top]


def outcome_lines(store: Store, experiment: ExperimentRecord) -> list[str]:
    details = experiments.experiment_details(store, experiment, with_metrics=False)
    if experiment.config.searcher.is_a_search:
        return search_result_lines(details, experiments.top_checkpoints(store, experiment, 1))
    (trial,) = details["trials"]
    return [trial["message"]] if trial["message"] else result_lines(trial)


def print_trial(trial: View, metric: str, with_metrics: bool) -> None:
    """`trial` has its metrics, for the curve."""

    def path_of(checkpoint: View | None) -> str | None:
        return f"{checkpoint['path']} (batch {checkpoint['batches']})" if checkpoint else None

    print_table(
        [
            ("Trial", f"{trial['id']} of experiment {trial['experiment_id']}"),
            ("State", trial["state"]),
            ("Batches", f"{trial['batches']} of {format_value(trial['total_batches'])}"),
            ("Restarts", trial["restarts"]),
            *([("Slurm job", trial["slurm_job"])] if trial["slurm_job"] else []),
            ("Seed", trial["seed"]),
            ("Hyperparameters", trial["hyperparameters"]),
            ("Best validation", best_text(trial)),
            ("Curve", curve(trial, metric)),
            ("Best checkpoint", path_of(trial["best_checkpoint"])),
            ("Latest checkpoint", path_of(trial["latest_checkpoint"])),
            ("Working folder", trial["working_folder"]),
            ("TensorBoard", trial["tensorboard"]),
        ]
    )
    if trial["message"]:
        echo(f"\n{trial['message']}")
    if with_metrics:
        reports = [
            (row["batches"], kind, metrics_text(row["metrics"]))
            for kind, rows in trial["metrics"].items()
            for row in rows
        ]
        echo()
        print_table([("Batches", "Group", "Metrics"), *sorted(reports)])


@dataclasses.dataclass(frozen=True)
class LogFilter:
    rank: int | None = None
    head: int | None = None
    tail: int | None = None


def print_logs(
    connection: Connection,
    experiment_id: int,
    trial: TrialRecord | None,
    wanted: LogFilter,
    follow: bool,
    as_json: bool,
) -> None:
    """Of one trial, or of all that the experiment has."""
    store = connection.store
    reader = LogReader(store, [])
    names_trials = trial is None and store.experiment(experiment_id).config.searcher.is_a_search

    left, tail = wanted.head, wanted.tail

    def new_lines() -> Iterator[LogLine]:
        nonlocal left, tail
        reader.trials = [trial] if trial else store.trials(experiment_id)
        lines = (line for line in reader.new_lines() if wanted.rank in (None, line.rank or 0))
        for line in itertools.islice(lines if tail is None else collections.deque(lines, tail), left):
            left = left and left - 1
            yield line
        tail = None

    if as_json and follow:
        raise InputError("--json prints one whole document, so it cannot follow. Drop --follow or --json.")
    if as_json:
        print_json([dataclasses.asdict(line) for line in new_lines()])
        return
    for _ in connection.while_busy(experiment_id) if follow else [None]:
        has_ended = trial is not None and store.trial(trial.id).state is not State.ACTIVE
        for line in new_lines():
            click.echo(f"[trial {line.trial_id}] {line.text}" if names_trials else line.text)
        if left == 0 or (has_ended and store.experiment(experiment_id).config.searcher.is_a_search):
            return
