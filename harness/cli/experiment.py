"""`harness experiment`. Each command is imported when it is called."""

import click

from harness.cli.groups import Group

_COMMANDS = {
    "creating": ("create", "continue_"),
    "inspecting": ("list_", "list_trials", "list_checkpoints", "metrics", "config", "describe", "logs"),
    "controlling": ("pause", "activate", "cancel", "kill", "wait", "delete"),
    "editing": ("set_", "label", "archive", "unarchive"),
    "downloading": ("download", "download_model_def"),
}
_PLACES = {n.rstrip("_").replace("_", "-"): f"{module}.{n}" for module, names in _COMMANDS.items() for n in names}


@click.group(cls=Group, later=_PLACES)
def experiment() -> None:
    """Run experiments in the background, and look after them."""
