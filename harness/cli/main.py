import signal
import sqlite3
import sys

import click

import harness
from harness.cli.aliases import Group
from harness.cli.check import check
from harness.cli.checkpoint import checkpoint
from harness.cli.experiment import experiment
from harness.cli.install import install
from harness.cli.preview_search import preview_search
from harness.cli.python import python
from harness.cli.queue import queue
from harness.cli.run import run
from harness.cli.tensorboard import tensorboard
from harness.cli.trial import trial
from harness.cli.validate import validate
from harness.errors import HarnessError, cause_of


@click.group(
    cls=Group,
    commands=[run, check, validate, experiment, trial, checkpoint, install, preview_search, python, queue, tensorboard],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("-m", "--master", expose_value=False, hidden=True)  # Determined's, which scripts pass
@click.option("-u", "--user", expose_value=False, hidden=True)
@click.version_option(harness.__version__, prog_name="harness")
def cli() -> None:
    """Run PyTorch trials that resume by themselves, bit for bit.

    State lives in $HARNESS_HOME, by default your data folder. $HARNESS_SLOTS sets how many slots there are.
    `e`, `t` and `c` are short for experiment, trial and checkpoint.
    """


def main() -> None:
    try:
        sys.exit(cli.main(prog_name="harness", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except HarnessError as error:
        _fail(str(error), error.exit_code)
    except sqlite3.Error as error:
        _fail(f"The home's harness.db cannot be used: {error}. Check its disk, or set HARNESS_HOME elsewhere.", 1)
    except OSError as error:
        _fail(f"{error.filename}: {cause_of(error)}." if error.filename else f"{cause_of(error)}.", 1)


def _fail(message: str, exit_code: int) -> None:
    click.echo(message, err=True)
    sys.exit(exit_code)
