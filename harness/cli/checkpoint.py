"""`harness checkpoint`. The commands that open a checkpoint import torch, and only when they run."""

import click

from harness.checkpoint.errors import DamagedCheckpoint
from harness.cli import download
from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.common.groups import Group
from harness.cli.exporting import average, export, path_or_uuid
from harness.cli.render.origins import git_text
from harness.cli.render.output import (
    confirmed,
    echo,
    notice,
    print_json,
    print_listing,
    print_table,
)
from harness.protocol.log_lines import format_value
from harness.service import deleting
from harness.service.queries import checkpoints, experiments, trials
from harness.service.shipping.opening import given, open_copy
from harness.text import byte_size


@click.group(cls=Group, commands=[download.of_checkpoint, export, average])
def checkpoint() -> None:
    """Find, examine and convert checkpoints. PATH is a checkpoint of any layout, a folder of them, a URL or a uuid."""


@checkpoint.command("list")
@click.argument("experiment_id", type=options.ID, required=False)
@click.option("-a", "--all", "with_deleted", is_flag=True, help="Include those that retention has deleted.")
@options.as_csv
@options.as_json
def list_(experiment_id: int | None, with_deleted: bool, as_csv: bool, as_json: bool) -> None:
    """List the checkpoints of one experiment, or of all, oldest first."""
    connection = connect()
    experiment_ids = [experiment_id] if experiment_id else connection.query(experiments.ids)
    trial_ids = [trial_id for each in experiment_ids for trial_id in connection.query(trials.ids, each)]
    found = connection.query(checkpoints.of_trials, trial_ids, with_deleted)
    keys = ("experiment_id", "trial_id", "batches", "searcher_metric", "state", "reason")
    rows = [(*map(view.get, keys), byte_size(view["size"]), view["path"]) for view in found]
    header = "Experiment", "Trial", "Batches", "Metric", "State", "Reason", "Size", "Path"
    print_listing([header, *rows], found, as_csv, as_json)


@checkpoint.command()
@click.argument("uuid")
@options.as_json
def describe(uuid: str, as_json: bool) -> None:
    """Show what the home has recorded of the checkpoint with this uuid."""
    view = connect().query(checkpoints.report, uuid)
    print_listing({**view, "git": git_text(view["git"])}.items(), view, False, as_json)


@checkpoint.command()
@click.argument("uuids", metavar="UUID[,UUID...]")
@options.yes
def delete(uuids: str, yes: bool) -> int:
    """Delete checkpoints. Their records stay."""
    listed = list(dict.fromkeys(map(str.strip, uuids.split(","))))
    if not confirmed(f"Delete {', '.join(listed)}", yes):
        return 1
    notes = connect().command(deleting.delete_checkpoints, listed)
    echo(f"Deleted {', '.join(listed)}")
    for note in notes:
        notice(note)
    return 0


@checkpoint.command()
@click.argument("path", type=path_or_uuid)
@options.trust_pickle
@options.as_json
def inspect(path: str, trust_pickle: bool, as_json: bool) -> None:
    """Show a checkpoint's layout, position and parts."""
    from harness.checkpoint.tools import inspection

    with given(path) as copy:
        found = inspection.inspect(open_copy(copy, trust_pickle))
    found |= {"path": copy.with_url(found["path"]), "notes": list(map(copy.with_url, found["notes"]))}
    if as_json:
        print_json(found)
        return
    position = "unknown" if found["batches"] is None else f"batch {found['batches']} ({found['batches_source']})"
    facts = {"Path": found["path"], "Layout": found["layout"], "Position": position, "Size": byte_size(found["size"])}
    print_table([*facts.items(), *([("Commit", git_text(found["git"]))] if found["git"] else [])])
    echo()
    rows = [(p["name"], p["label"], p["tensors"], byte_size(p["size"]), p["checksum"]) for p in found["parts"]]
    print_table([("Part", "Saved as", "Tensors", "Size", "Checksum"), *rows])
    for note in found["notes"]:
        echo(note)


@checkpoint.command()
@click.argument("path", type=path_or_uuid)
@options.trust_pickle
@options.as_json
def verify(path: str, trust_pickle: bool, as_json: bool) -> int:
    """Read all of a checkpoint, and check it against any checksums that it has. Exits 1 if it is damaged."""
    with given(path) as copy:
        try:
            saved = open_copy(copy, trust_pickle)
            saved.verify()
            found, notes = copy.with_url(str(saved.path)), list(map(copy.with_url, saved.notes))
            result = {"path": found, "intact": True, "error": None, "notes": notes}
            lines = [*notes, f"{found} ({saved.layout}) is intact: {len(saved.stored_tensors())} tensors read."]
        except DamagedCheckpoint as error:
            fault = copy.with_url(str(error))
            result = {"path": copy.url or str(copy.path.resolve()), "intact": False, "error": fault, "notes": []}
            lines = [f"Damaged: {fault}."]
    if as_json:
        print_json(result)
    else:
        echo("\n".join(lines))
    return 0 if result["intact"] else 1


@checkpoint.command()
@click.argument("a", type=path_or_uuid)
@click.argument("b", type=path_or_uuid)
@click.option("--part", "parts", multiple=True, metavar="NAME", help="Compare only this, such as `models`.")
@options.trust_pickle
@options.as_json
def diff(a: str, b: str, parts: tuple[str, ...], trust_pickle: bool, as_json: bool) -> int:
    """Show which tensors and settings differ, and by how much. Exits 1 if any do."""
    from harness.checkpoint.tools.difference import differences

    with given(a) as copy_of_a, given(b) as copy_of_b:
        found = list(differences(open_copy(copy_of_a, trust_pickle), open_copy(copy_of_b, trust_pickle), parts))
    if as_json:
        print_json({"identical": not found, "differences": found})
    elif found:
        rows = [
            (
                d["name"],
                d["kind"],
                format_value(d["a"])[:40],
                format_value(d["b"])[:40],
                d["max_difference"],
                d["elements"],
            )
            for d in found
        ]
        print_table([("Entry", "Difference", "A", "B", "Largest", "Elements"), *rows])
    else:
        echo("No differences.")
    return 1 if found else 0
