"""`harness evaluate`."""

import signal
from pathlib import Path

import click

from harness.cli.checkpoint.names import path_or_uuid
from harness.cli.common import options
from harness.cli.common.connecting import connect
from harness.cli.render.output import echo, notice, print_json, print_table
from harness.errors import InputError
from harness.service.shipping import evaluation


@click.command()
@click.argument("checkpoint", type=path_or_uuid)
@options.optional_config_file
@options.code_folder
@options.overrides
@click.option("--split", default="validation", metavar="NAME", help="The data to score on. Default: validation.")
@click.option("--weights-only", is_flag=True, help="Restore only the checkpoint's models.")
@options.trust_pickle
@options.as_json
def evaluate(
    checkpoint: str,
    config: Path | None,
    code: Path | None,
    overrides: tuple[str, ...],
    split: str,
    weights_only: bool,
    trust_pickle: bool,
    as_json: bool,
) -> None:
    """Score a checkpoint, and train nothing.

    One of this home's is scored with its own trial's config and code. Any other needs CONFIG, whose code is in DIR.
    """
    files = [Path(each) for each in overrides if "=" not in each and Path(each).is_file()]  # as in --config const.yaml
    if len(configs := [*filter(None, [config]), *files]) > 1:
        raise InputError(f"{configs[0]} and {configs[1]} are both given as the config. Keep one.")
    settings = [each for each in overrides if Path(each) not in files]
    request = evaluation.Request(
        checkpoint, next(iter(configs), None), code, settings, split, weights_only, trust_pickle
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker and its files are cleared away
    result = connect().query(evaluation.evaluate, request, (lambda _: None) if as_json else notice)
    if as_json:
        print_json(result)
        return
    for note in result["notes"]:
        notice(note)
    position = "" if result["batches"] is None else f", at batch {result['batches']}"
    echo(f"{result['checkpoint']}{position}, on the {split} data:")
    print_table(result["metrics"].items())
