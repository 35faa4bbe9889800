"""`harness queue`: who has the slots."""

import click

from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.output import echo, print_json, print_table
from harness.protocol.log_lines import format_value
from harness.service.queries.queue import describe_queue
from harness.service.queries.views import WaitingExperiment


def _cause_of(waiting: WaitingExperiment) -> str:
    return waiting["waiting_for"] or ("its own limits" if waiting["is_at_its_limit"] else "slots")


@click.command()
@options.as_json
def queue(as_json: bool) -> None:
    """Show who holds each slot, and who waits, in the order in which they will be served."""
    view = connect().query(describe_queue)
    if as_json:
        print_json(view)
        return
    if not (view["running"] or view["waiting"]):
        echo("Nothing is running or waiting.")
        return
    rows: list[tuple[object, ...]] = [("Slot", "Experiment", "Name", "Priority", "Trial", "Batches")]
    for each in view["running"]:
        batches = (
            f"{each['batches']} of {format_value(each['total_batches'])}{', stopping' if each['is_stopping'] else ''}"
        )
        holder = each["experiment_id"], each["name"], each["priority"], each["trial_id"], batches
        job = f"job {each['slurm_job']}" if each["slurm_job"] else None
        rows += [(slot, *holder) for slot in each["slots"]] or [(job, *holder)]
    print_table([*rows, *((slot, "free", "", "", "", "") for slot in view["free_slots"])])
    for each in view["running"]:
        if each["waiting_for"]:
            echo(f"Trial {each['trial_id']} is waiting. {each['waiting_for']}")
        if view["waiting"] and each["slots"] and not each["is_preemptible"]:
            echo(f"Trial {each['trial_id']} is not paused for others. Its resources.preemptible can allow that.")
    if view["waiting"]:
        keys = "experiment_id", "name", "priority", "trials", "slots_per_trial"
        waiting = [(*map(each.get, keys), _cause_of(each)) for each in view["waiting"]]
        echo()
        print_table([("Waiting", "Name", "Priority", "Trials", "Slots each", "For"), *waiting])
