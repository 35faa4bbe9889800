"""The entry point, which turns errors into messages and exit codes."""

import signal
import sys

import click

import harness
from harness.cli.common.groups import Group
from harness.errors import HarnessError
from harness.service.failures import EXPECTED, message_of
from harness.system.garbage import collect_rarely
from harness.text import printable

_SUMMARIES = {
    "run": "Train in the foreground. Ctrl-C pauses, and the same command continues.",
    "experiment": "Run experiments in the background, and look after them.",
    "trial": "Look at one trial, replay it, fork it, or end it.",
    "checkpoint": "Find, examine and convert checkpoints.",
    "evaluate": "Score a checkpoint, and train nothing.",
    "queue": "Show who holds each slot, and who waits.",
    "ui": "Serve the dashboard, to see and steer experiments in a browser.",
    "tensorboard": "Serve TensorBoard for some experiments.",
    "validate": "Check experiment files.",
    "preview-search": "Show what a search will cost.",
    "check": "Prove that a trial resumes exactly.",
    "autostart": "Have background experiments go on after a reboot.",
    "python": "Run this Python with the `determined` names.",
    "install": "Build Horovod for this Python environment.",
}
_IN_OTHER_FILES = {
    "validate": "config.validate",
    "preview-search": "config.preview_search",
    "python": "python.python",
    "install": "install.install",
}


@click.group(
    cls=Group,
    later={name: f"{name}.{name}" for name in _SUMMARIES} | _IN_OTHER_FILES,
    summaries=_SUMMARIES,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("-m", "--master", expose_value=False, hidden=True)  # Scripts for Determined pass this option.
@click.option("-u", "--user", expose_value=False, hidden=True)
@click.version_option(harness.__version__, prog_name="harness")
def cli() -> None:
    """Run PyTorch trials that resume by themselves, bit for bit.

    State lives in $HARNESS_HOME, by default your data folder. $HARNESS_SLOTS sets how many slots there are.
    `e`, `t` and `c` are short for experiment, trial and checkpoint.
    """


def main() -> None:
    collect_rarely()
    try:
        sys.exit(cli.main(prog_name="harness", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except EXPECTED as error:
        click.echo(printable(message_of(error)), err=True)
        sys.exit(error.exit_code if isinstance(error, HarnessError) else 1)
