"""Trials and their results as text, for the `experiment`, `trial` and `run` commands."""

import math
from pathlib import Path

from harness.cli.render.leaderboard import curve, mean_text, shown_state
from harness.cli.render.origins import origin_rows
from harness.cli.render.output import echo, print_table
from harness.cli.render.usage import usage_rows
from harness.protocol.log_lines import format_value, metrics_text
from harness.records import State
from harness.service.connection import Reader
from harness.service.queries import checkpoints, experiments
from harness.service.queries.outcome import notes_on_the_metric
from harness.service.queries.views import CheckpointView, ExperimentView, TrialView
from harness.snapshots.working_folder import holds_output
from harness.text import abbreviate

_RESUMES_SHOWN = 3


def best_text(trial: TrialView) -> str | None:
    best = trial["best_validation"]
    return f"{format_value(best['metric'])}={format_value(best['value'])} at batch {best['batches']}" if best else None


def exactness_text(trial: TrialView) -> str:
    """Tell why the trial is not exact, or else of its last few resumes."""
    if trial["nondeterminism"]:
        return f"no: {trial['nondeterminism']}"
    resumes = trial["resumes"]
    if departure := next((each for each in resumes if not each["exact"]), None):
        return f"no: {departure['summary']}"
    earlier = f"{len(resumes) - _RESUMES_SHOWN} earlier resumes; " if len(resumes) > _RESUMES_SHOWN + 1 else ""
    return f"yes: {earlier}{'; '.join(each['summary'] for each in (resumes[-_RESUMES_SHOWN:] if earlier else resumes))}"


def _output_lines(trial: TrialView) -> list[str]:
    has_output = trial["state"] == State.COMPLETED and holds_output(Path(trial["working_folder"]))
    return [f"Files that it wrote: {trial['working_folder']}"] if has_output else []


def result_lines(reader: Reader, trial: TrialView) -> list[str]:
    lines = _output_lines(trial)
    if skipped := trial["skipped_batches"]:
        lines.append(
            f"Skipped batches, whose steps made the weights diverge: {abbreviate(list(map(str, skipped)), 10)}"
        )
    if trial["plateaued"]:
        lines.append(f"It stopped early on a plateau, at batch {trial['batches']}.")
    if not trial["exact"]:
        lines.append(f"Exact: {exactness_text(trial)}.")
    if trial["best_validation"]:
        lines.append(f"Best validation: {best_text(trial)}")
    else:
        lines += reader.query(notes_on_the_metric, trial["id"])
    if checkpoint := trial["best_checkpoint"] or trial["latest_checkpoint"]:
        lines.append(f"Checkpoint at batch {checkpoint['batches']}: {checkpoint['path']}")
    return lines


def search_result_lines(details: ExperimentView, top: list[CheckpointView]) -> list[str]:
    lines = []
    for verb, have_diverged in (("failed", False), ("diverged", True)):
        if alike := [t for t in details["trials"] if t["state"] == State.ERROR and t["diverged"] is have_diverged]:
            count = f"{len(alike)} of {len(details['trials'])}"
            lines.append(f"{count} trials {verb}. Trial {alike[0]['id']}: {alike[0]['message']}")
    best = next(trial for trial in details["trials"] if trial["id"] == details["ranking"][0])
    if best["diverged"]:
        return lines
    if best["best_validation"] and not math.isnan(best["best_validation"]["value"]):
        searcher, sample = details["config"]["searcher"], details["samples"][0]
        if (repeats := searcher["repeats"]) > 1:
            whose = "Best mean" if len(details["samples"]) > 1 else "Mean"
            lines.append(
                f"{whose} over {repeats} seeds: {format_value(searcher['metric'])}={mean_text(sample, repeats)}"
            )
        lines.append(f"{'Its best' if repeats > 1 else 'Best'} trial: {best['id']}, with {best_text(best)}")
        lines.append(f"Hyperparameters: {format_value(best['hyperparameters'])}")
        lines += _output_lines(best)
    return lines + [f"Checkpoint of trial {c['trial_id']} at batch {c['batches']}: {c['path']}" for c in top]


def outcome_lines(reader: Reader, experiment_id: int) -> list[str]:
    details = reader.query(experiments.describe, experiment_id)
    if reader.query(experiments.config, experiment_id).searcher.is_a_search:
        return search_result_lines(details, reader.query(checkpoints.best, experiment_id, 1))
    (trial,) = details["trials"]
    return [trial["message"]] if trial["message"] else result_lines(reader, trial)


def print_trial(trial: TrialView, metric: str, with_metrics: bool) -> None:
    """Print a trial that was queried with its metrics, which the curve needs."""

    def path_of(checkpoint: CheckpointView | None) -> str | None:
        return f"{checkpoint['path']} (batch {checkpoint['batches']})" if checkpoint else None

    plateau = ", where it stopped on a plateau" if trial["plateaued"] else ""
    print_table(
        [
            ("Trial", f"{trial['id']} of experiment {trial['experiment_id']}"),
            ("State", shown_state(trial)),
            *([("Waiting", trial["waiting_for"])] if trial["waiting_for"] else []),
            ("Batches", f"{trial['batches']} of {format_value(trial['total_batches'])}{plateau}"),
            ("Restarts", trial["restarts"]),
            *([("Exact", exactness_text(trial))] if trial["resumes"] or not trial["exact"] else []),
            *([("Skipped batches", trial["skipped_batches"])] if trial["skipped_batches"] else []),
            *([("Code version", trial["code_version"])] if (trial["code_version"] or 1) > 1 else []),
            *([("Slurm job", trial["slurm_job"])] if trial["slurm_job"] else []),
            *origin_rows(trial),
            *usage_rows(trial),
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
