"""The commands under `harness experiment` that only read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.cli.connecting import connect
from harness.cli.render.leaderboard import leaderboard
from harness.cli.render.output import byte_size, echo, local_time, print_csv, print_json, print_listing, print_table
from harness.cli.render.trials import LogFilter, outcome_lines, print_logs, print_trial
from harness.records import ExperimentRecord
from harness.service.queries import experiments
from harness.service.queries.health import CheckpointHealth
from harness.store.store import Store

_Rows = list[Sequence[Any]]


def _experiment_rows(summaries: list[experiments.View]) -> _Rows:
    rows = [(s["id"], s["name"], s["state"], f"{s['progress']:.0%}", local_time(s["created_at"])) for s in summaries]
    return [("ID", "Name", "State", "Progress", "Created"), *rows]


def _trial_rows(trials: list[experiments.View]) -> _Rows:
    rows = [
        (t["id"], t["state"], t["batches"], (t["best_validation"] or {}).get("value"), t["hyperparameters"])
        for t in trials
    ]
    return [("Trial ID", "State", "# of Batches", "Best Validation", "H-Params"), *rows]


def _metric_rows(reports: list[experiments.View]) -> _Rows:
    place = "trial_id", "group", "batches"
    names = dict.fromkeys(n for r in reports for n, v in r["metrics"].items() if (n, v) != ("batches", r["batches"]))
    header = [*place, *(f"metrics.{name}" if name in place else name for name in names)]
    return [header, *([*(r[key] for key in place), *map(r["metrics"].get, names)] for r in reports)]


@click.command("list")
@click.option("-a", "--all", "with_archived", is_flag=True, help="Include those that are archived.")
@options.as_csv
@options.as_json
def list_(with_archived: bool, as_csv: bool, as_json: bool) -> None:
    """List the experiments. Short: ls."""
    store = connect().store
    summaries = [experiments.experiment_summary(store, record) for record in store.experiments()]
    summaries = [summary for summary in summaries if with_archived or not summary["archived"]]
    print_listing(_experiment_rows(summaries), summaries, as_csv, as_json)


@click.command("list-trials")
@options.experiment_id
@options.as_csv
@options.as_json
def list_trials(experiment_id: int, as_csv: bool, as_json: bool) -> None:
    """List an experiment's trials. Short: lt."""
    store = connect().store
    trials = experiments.experiment_details(store, store.experiment(experiment_id), with_metrics=False)["trials"]
    print_listing(_trial_rows(trials), trials, as_csv, as_json)


@click.command("list-checkpoints")
@options.experiment_id
@click.option("--best", type=click.IntRange(0), metavar="N", help="Only the N with the best validations.")
@options.as_csv
@options.as_json
def list_checkpoints(experiment_id: int, best: int | None, as_csv: bool, as_json: bool) -> None:
    """List an experiment's checkpoints, best first. Short: lc."""
    store = connect().store
    searcher, kept = store.experiment(experiment_id).config.searcher, store.experiments_checkpoints(experiment_id)
    health = CheckpointHealth(store)
    ranked = list(health.intact(experiments.ranked_checkpoints(store, kept, searcher)))
    records = list({each.id: each for each in (*ranked, *kept)}.values()) if best is None else ranked[:best]
    found = [experiments.checkpoint_view(store, each, searcher, health) for each in records]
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
    store = connect().store
    trials = store.trials(store.experiment(experiment_id).id)
    experiments.check_group(store, trials, group)
    reports = list(experiments.metric_rows(store, trials, group))
    print_listing(_metric_rows(reports), reports, as_csv, as_json)


@click.command()
@options.experiment_id
@options.as_json
def config(experiment_id: int, as_json: bool) -> None:
    """Print an experiment's config, with every default."""
    values = connect().store.experiment(experiment_id).config.as_shown()
    if as_json:
        print_json(values)
    else:
        from harness.config.yaml.writer import write_yaml  # which `list` should not wait for

        echo(write_yaml(values), nl=False)


@click.command()
@click.argument("experiment_ids", metavar="ID[,ID...]")
@options.with_metrics
@options.as_csv
@click.option("--outdir", type=options.PATH, metavar="DIR", help="Write the CSV there, a file for each table.")
@options.as_json
def describe(experiment_ids: str, with_metrics: bool, as_csv: bool, outdir: Path | None, as_json: bool) -> None:
    """Show an experiment and its trials, best first. JSON also has the config."""
    store = connect().store
    records = [store.experiment(options.ID(number)) for number in experiment_ids.split(",")]
    details = [experiments.experiment_details(store, record, with_metrics or not as_json) for record in records]
    if as_json:
        print_listing([], details if len(details) > 1 else details[0], as_csv, as_json)
    elif as_csv or outdir:
        tables = {"experiments": _experiment_rows(details)}
        tables["trials"] = _trial_rows([trial for each in details for trial in each["trials"]])
        if with_metrics:
            trials = [trial for record in records for trial in store.trials(record.id)]
            tables["workloads"] = _metric_rows(list(experiments.metric_rows(store, trials)))
        _write_tables(tables, outdir)
    else:
        for record, each in zip(records, details, strict=True):
            _print_experiment(store, record, each, with_metrics)


def _write_tables(tables: dict[str, _Rows], folder: Path | None) -> None:
    for index, (name, rows) in enumerate(tables.items()):
        if folder is None:
            print_csv([[], *rows] if index else rows)
            continue
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}.csv").open("w") as file:
            print_csv(rows, file)


def _print_experiment(store: Store, record: ExperimentRecord, details: experiments.View, with_metrics: bool) -> None:
    print_table(
        [
            ("Experiment", details["id"]),
            ("Name", details["name"]),
            ("State", details["state"]),
            ("Created", local_time(details["created_at"])),
            ("Ended", local_time(details["ended_at"])),
        ]
    )
    searcher = record.config.searcher
    if searcher.is_a_search:
        echo()
        print_table(leaderboard(details, record.config))
        echo("\n".join(["", *outcome_lines(store, record)]))
    for trial in details["trials"] if with_metrics or not searcher.is_a_search else ():
        echo()
        print_trial(trial, searcher.metric, with_metrics)


@click.command()
@options.experiment_id
@options.follow
@options.rank
@options.head
@options.tail
@options.as_json
def logs(experiment_id: int, follow: bool, rank: int | None, head: int | None, tail: int | None, as_json: bool) -> None:
    """Print what an experiment's trials wrote."""
    connection = connect()
    record = connection.store.experiment(experiment_id)
    print_logs(connection, record.id, None, LogFilter(rank, head, tail), follow, as_json)
