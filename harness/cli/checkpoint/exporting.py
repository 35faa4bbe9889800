"""The commands under `harness checkpoint` that write one for other tools."""

import click

from harness.cli.checkpoint.names import path_or_uuid
from harness.cli.common import options
from harness.cli.render.output import echo, print_json
from harness.service.shipping import exporting

_destination = click.argument("destination", metavar="OUT", type=options.PATH_OR_URL)
_format = click.option(
    "--format", "format_name", type=click.Choice(exporting.FORMATS), help="Left out, OUT's ending decides."
)
_model = click.option("--model", metavar="NAME", help="For huggingface: which of several, such as models/1.")


@click.command()
@click.argument("path", type=path_or_uuid)
@_destination
@_format
@_model
@options.trust_pickle
@options.as_json
def export(
    path: str, destination: str, format_name: str | None, model: str | None, trust_pickle: bool, as_json: bool
) -> None:
    """Merge a checkpoint's shards, and write it as OUT in another format."""
    _print_export(exporting.export(path, destination, format_name, model, trust_pickle), destination, as_json)


@click.command()
@click.argument("paths", metavar="PATH PATH...", type=path_or_uuid, nargs=-1)
@_destination
@_format
@_model
@options.trust_pickle
@options.as_json
def average(
    paths: tuple[str, ...],
    destination: str,
    format_name: str | None,
    model: str | None,
    trust_pickle: bool,
    as_json: bool,
) -> None:
    """Write the mean of several checkpoints' weights as OUT."""
    _print_export(exporting.average(paths, destination, format_name, model, trust_pickle), destination, as_json)


def _print_export(written: exporting.Export, destination: str, as_json: bool) -> None:
    if as_json:
        print_json(written)
        return
    echo("\n".join([*written["notes"], f"Wrote {destination}"]))
    if written["left_out"] and written["format"] != "huggingface":  # Nobody expects an optimizer in a model's folder.
        echo(f"That format has no place for: {', '.join(written['left_out'])}.")
