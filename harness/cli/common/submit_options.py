"""What an experiment starts from: its files, and the options that name a checkpoint."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from harness.checkpoint.stores.remote import is_url
from harness.cli.common import options
from harness.cli.render.output import notice
from harness.config.loading import config_for, load_config
from harness.config.sections.base import LARGEST_COUNT
from harness.errors import InputError
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.service.submit.submission import Submission, submission_of

_OPTIONS = (
    click.option("--resume-from", metavar="PATH", help="Continue a checkpoint of any layout at its saved position."),
    click.option("--warm-start", metavar="PATH", help="Restore a checkpoint, and count from batch 0."),
    click.option("--weights-only", is_flag=True, help="Restore only that checkpoint's models."),
    click.option(
        "--at-batch", type=click.IntRange(0, LARGEST_COUNT), metavar="N", help="The position for --resume-from."
    ),
    options.trust_pickle,
)


class TakesACommand(click.Command):
    """Passes the words after `--` on as `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        command = args[cut + 1 :]
        if command and command[0].endswith((".yaml", ".yml", ".json")):  # Here `--` only ends the options.
            cut, command = len(args), []
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def start_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and pass them on as `start`."""

    @functools.wraps(command)
    def with_start(
        resume_from: str | None,
        warm_start: str | None,
        weights_only: bool,
        at_batch: int | None,
        trust_pickle: bool,
        **others: Any,
    ) -> Any:
        if resume_from and warm_start:
            raise InputError("--resume-from and --warm-start cannot be combined. Keep one.")
        if at_batch is not None and not resume_from:
            raise InputError("--at-batch gives the position for --resume-from. Add that, or drop it.")
        path = resume_from or warm_start
        if "" in (resume_from, warm_start):
            raise InputError("The checkpoint's path is empty. Give a file, a folder or a URL.")
        start = InitialCheckpoint(
            given=path and (path.rstrip("/") if is_url(path) else str(Path(path).expanduser().absolute())),
            keeps_position=resume_from is not None,
            weights_only=weights_only,
            at_batch=at_batch,
            trust_pickle=trust_pickle,
        )
        return command(start=start, **others)

    return functools.reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), with_start)


def read_submission(
    config: Path | None,
    command: Sequence[str],
    code: Path | None,
    overrides: Sequence[str],
    start: InitialCheckpoint,
    includes: Sequence[Path] = (),
    in_foreground: bool = False,
) -> Submission:
    if config is None and not command:
        raise InputError("There is nothing to run. Give a config file, or a command, as in `-- python train.py`.")
    if config is not None and not config.exists() and re.fullmatch(r"python[\d.]*|torchrun|accelerate", str(config)):
        raise InputError(f"{config} is no config file. Put `--` before a command, as in `-- {config} train.py`.")
    if config is not None and config.suffix == ".py":
        raise InputError(f"{config} is no config file. To run a script, write `-- python {config}`.")
    loaded = load_config(config, overrides, notice, command) if config else config_for(command, overrides, notice)
    submitted = submission_of(loaded, config or Path.cwd() / "<command>", code, start, includes, in_foreground)
    if "startup-hook.sh" in submitted.code.files and "startup-hook.sh" not in str(submitted.config.entrypoint):
        notice(
            "startup-hook.sh is not run, since it would change this Python environment. Run what you need of it once."
        )
    return submitted
