"""The commands that open a checkpoint of any layout. They import torch, and only when they run."""

import click

from harness.checkpoint.errors import DamagedCheckpoint
from harness.cli.checkpoint.names import path_or_uuid
from harness.cli.common import options
from harness.cli.render.origins import git_text
from harness.cli.render.output import (
    echo,
    print_json,
    print_table,
)
from harness.protocol.log_lines import format_value
from harness.service.shipping.opening import checkpoint_files, open_copy
from harness.text import byte_size


@click.command()
@click.argument("path", type=path_or_uuid)
@options.trust_pickle
@options.as_json
def inspect(path: str, trust_pickle: bool, as_json: bool) -> None:
    """Show a checkpoint's layout, position and parts."""
    from harness.checkpoint.tools import inspection

    with checkpoint_files(path) as copy:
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


@click.command()
@click.argument("path", type=path_or_uuid)
@options.trust_pickle
@options.as_json
def verify(path: str, trust_pickle: bool, as_json: bool) -> int:
    """Read all of a checkpoint, and check it against any checksums that it has. Exits 1 if it is damaged."""
    with checkpoint_files(path) as copy:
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


@click.command()
@click.argument("a", type=path_or_uuid)
@click.argument("b", type=path_or_uuid)
@click.option("--part", "parts", multiple=True, metavar="NAME", help="Compare only this, such as `models`.")
@options.trust_pickle
@options.as_json
def diff(a: str, b: str, parts: tuple[str, ...], trust_pickle: bool, as_json: bool) -> int:
    """Show which tensors and settings differ, and by how much. Exits 1 if any do."""
    from harness.checkpoint.tools.difference import differences

    with checkpoint_files(a) as copy_of_a, checkpoint_files(b) as copy_of_b:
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
