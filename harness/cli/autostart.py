"""`harness autostart`."""

from pathlib import Path

import click

from harness.cli.common import options
from harness.cli.render.output import echo, print_json
from harness.service import autostart as system


@click.group()
def autostart() -> None:
    """Have this home's background experiments go on after a reboot, with no command typed."""


@autostart.command()
def on() -> None:
    """Set it up, as a systemd user unit or else with cron."""
    echo(f"Background experiments now go on after a reboot, through {system.turn_on()}.")


@autostart.command()
def off() -> None:
    """Remove it. Running experiments go on."""
    system.turn_off()
    echo("After a reboot, background experiments now wait for your next command.")


@autostart.command()
@options.as_json
def status(as_json: bool) -> None:
    """Show whether it is set up."""
    means = system.status()
    if as_json:
        print_json({"on": means is not None, "means": means})
    else:
        echo(f"On, through {means}." if means else "Off. To set it up: harness autostart on")


@autostart.command(hidden=True)
@click.argument("home", type=options.PATH)
def resume(home: Path) -> None:
    """The system runs this at boot."""
    system.resume(home)
