"""The commands under `harness experiment` that show one experiment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.experiment.listing import experiment_rows
from harness.cli.render.leaderboard import best_value, leaderboard
from harness.cli.render.logs import LogFilter, print_logs
from harness.cli.render.origins import provenance_rows
from harness.cli.render.output import (
    echo,
    local_time,
    print_csv,
    print_json,
    print_listing,
    print_table,
)
from harness.cli.render.trials import outcome_lines, print_trial
from harness.cli.render.usage import duration
from harness.config.experiment import ExperimentConfig
from harness.config.sections.hyperparameters import ranges
from harness.formats import exact_time
from harness.service.connection import Reader
from harness.service.queries import checkpoints, experiments, trials
from harness.service.queries.metrics import reports
from harness.service.queries.views import ExperimentReport, Report, TrialView
from harness.text import byte_size, one_line

_Rows = list[Sequence[Any]]


def _trial_rows(views: list[TrialView]) -> _Rows:
    rows = [(t["id"], t["state"], t["batches"], best_value(t), t["hyperparameters"]) for t in views]
    return [("Trial ID", "State", "# of Batches", "Best Validation", "H-Params"), *rows]


def _metric_rows(found: list[Report]) -> _Rows:
    place = "trial_id", "group", "batches"
    names = dict.fromkeys(n for r in found for n, v in r["metrics"].items() if (n, v) != ("batches", r["batches"]))
    header = [
        *place,
        *(f"metrics.{name}" if name in (*place, "reported_at") else name for name in names),
        "reported_at",
    ]
    return [header, *([*map(r.get, place), *map(r["metrics"].get, names), exact_time(r["time"])] for r in found)]


@click.command("list-trials")
@options.experiment_id
@options.as_csv
@options.as_json
def list_trials(experiment_id: int, as_csv: bool, as_json: bool) -> None:
    """List an experiment's trials. Short: lt."""
    found = connect().query(trials.of_experiment, experiment_id)
    print_listing(_trial_rows(found), found, as_csv, as_json)


@click.command("list-checkpoints")
@options.experiment_id
@click.option("--best", type=click.IntRange(0), metavar="N", help="Only the N with the best validations.")
@options.as_csv
@options.as_json
def list_checkpoints(experiment_id: int, best: int | None, as_csv: bool, as_json: bool) -> None:
    """List an experiment's checkpoints, best first. Short: lc."""
    connection = connect()
    found = connection.query(checkpoints.best, experiment_id, best, one_per_trial=False)
    if best is None:
        ranked = {view["uuid"] for view in found}
        found += [view for view in connection.query(checkpoints.kept, experiment_id) if view["uuid"] not in ranked]
    keys = "trial_id", "batches", "state", "searcher_metric", "uuid"
    rows = [(*map(view.get, keys), byte_size(view["size"])) for view in found]
    header = "Trial ID", "# of Batches", "State", "Validation Metric", "UUID", "Size"
    print_listing([header, *rows], found, as_csv, as_json)


@click.command()
@options.experiment_id
@click.option("--group", metavar="NAME", help="Only these reports: training, validation, or a script's own.")
@options.as_csv
@options.as_json
def metrics(experiment_id: int, group: str | None, as_csv: bool, as_json: bool) -> None:
    """Print every report of metrics of an experiment's trials."""
    connection = connect()
    found = connection.query(reports, connection.query(trials.ids, experiment_id), group)
    print_listing(_metric_rows(found), found, as_csv, as_json)


@click.command()
@options.experiment_id
@options.as_json
def config(experiment_id: int, as_json: bool) -> None:
    """Print an experiment's config, with every default."""
    values = connect().query(experiments.config, experiment_id).as_shown()
    if as_json:
        print_json(values)
    else:
        from harness.config.yaml.writer import write_yaml  # A late import keeps the other commands quick.

        echo(write_yaml(values), nl=False)


@click.command()
@click.argument("experiment_ids", metavar="ID[,ID...]")
@options.with_metrics
@options.as_csv
@click.option("--outdir", type=options.PATH, metavar="DIR", help="Write the CSV there, a file for each table.")
@options.as_json
def describe(experiment_ids: str, with_metrics: bool, as_csv: bool, outdir: Path | None, as_json: bool) -> None:
    """Show an experiment and its trials, best first. JSON also has the config."""
    connection, ids = connect(), map(options.ID, experiment_ids.split(","))
    details = [connection.query(experiments.report, number, with_metrics or not as_json) for number in ids]
    if as_json:
        print_listing([], details if len(details) > 1 else details[0], as_csv, as_json)
    elif as_csv or outdir:
        tables = {"experiments": experiment_rows(details)}
        all_trials = [trial for each in details for trial in each["trials"]]
        tables["trials"] = _trial_rows(all_trials)
        if with_metrics:
            tables["workloads"] = _metric_rows(connection.query(reports, [trial["id"] for trial in all_trials]))
        _write_tables(tables, outdir)
    else:
        for each in details:
            _print_experiment(connection, each, with_metrics)


def _write_tables(tables: dict[str, _Rows], folder: Path | None) -> None:
    for index, (name, rows) in enumerate(tables.items()):
        if folder is None:
            print_csv([[], *rows] if index else rows)
            continue
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}.csv").open("w") as file:
            print_csv(rows, file)


def _importance_lines(details: ExperimentReport, config: ExperimentConfig) -> list[str]:
    found = details["importance"]
    if found["shares"]:
        shares = ", ".join(f"{one_line(name)} {share:.0%}" for name, share in found["shares"].items())
        return [f"Importance, over {found['samples']} samples: {shares}"]
    is_of_interest = config.searcher.compares_samples and len(ranges(config.hyperparameters)) > 1
    return [f"Importance: not known. {found['unknown_because']}"] if is_of_interest else []


def _print_experiment(reader: Reader, details: ExperimentReport, with_metrics: bool) -> None:
    print_table(
        [
            ("Experiment", details["id"]),
            ("Name", details["name"]),
            ("State", details["state"]),
            *([("Waiting", details["waiting_for"])] if details["waiting_for"] else []),
            *([("Time left", duration(details["seconds_left"]))] if details["seconds_left"] is not None else []),
            ("Created", local_time(details["created_at"])),
            ("Ended", local_time(details["ended_at"])),
            *provenance_rows(details["provenance"]),
        ]
    )
    config = reader.query(experiments.config, details["id"])
    if config.searcher.is_a_search:
        echo()
        print_table(leaderboard(details, config))
        echo("\n".join(["", *outcome_lines(reader, details["id"]), *_importance_lines(details, config)]))
    if with_metrics or not config.searcher.is_a_search:
        for trial in details["trials"]:
            echo()
            print_trial(trial, config.searcher.metric, with_metrics)


@click.command()
@options.experiment_id
@options.follow
@options.rank
@options.head
@options.tail
@options.as_json
def logs(experiment_id: int, follow: bool, rank: int | None, head: int | None, tail: int | None, as_json: bool) -> None:
    """Print what an experiment's trials wrote."""
    print_logs(connect(), experiment_id, None, LogFilter(rank, head, tail), follow, as_json)
