"""`harness experiment`. Each command is imported when it is called."""

import click

from harness.cli.common.groups import Group

_COMMANDS = {
    "experiment.create": ("create", "continue_"),
    "experiment.listing": ("list_",),
    "experiment.show": ("list_trials", "list_checkpoints", "metrics", "config", "describe", "logs"),
    "experiment.diff": ("diff",),
    "experiment.control": ("pause", "activate", "cancel", "kill", "wait", "delete"),
    "experiment.edit": ("set_", "label", "archive", "unarchive"),
    "checkpoint.download": ("download", "download_model_def"),
}
_PLACES = {n.rstrip("_").replace("_", "-"): f"{module}.{n}" for module, names in _COMMANDS.items() for n in names}


@click.group(cls=Group, later=_PLACES)
def experiment() -> None:
    """Run experiments in the background, and look after them."""
