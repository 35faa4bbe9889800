"""Groups of commands that take Determined's abbreviations, and import a command only when it is called."""

import importlib
from collections.abc import Mapping
from typing import Any

import click

_ALIASES = {
    "e": "experiment",
    "t": "trial",
    "c": "checkpoint",
    "ls": "list",
    "lt": "list-trials",
    "lc": "list-checkpoints",
    "unpause": "activate",
}
_NO_MASTER = "There is no master. See `harness queue`."
_NO_CONTAINERS = "Trials run in this Python environment. Start it here, with `harness python`."
_GONE = {
    ("agent", "slot", "master", "job", "task", "resource-pool", "rp", "deploy"): _NO_MASTER,
    ("model", "m"): "There is no model registry. Keep a checkpoint's uuid, or `harness checkpoint download` it.",
    ("user", "u", "workspace", "project", "auth"): "There is one user and one home, and nothing to log in to.",
    ("notebook", "shell", "command", "cmd"): _NO_CONTAINERS,
    ("template", "tpl"): "There are no templates. Use YAML's anchors, or --config.",
    ("version",): "Use --version.",
    ("weight",): "Slots are shared by priority and max-slots. Set one of those.",
    ("rm",): "A checkpoint is kept whole. Use `delete`, or `export` the part that you need.",
}


class Group(click.Group):
    def __init__(
        self,
        *args: Any,
        later: Mapping[str, str] | None = None,
        summaries: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        """`later` maps lazily imported commands to their `module.name`. `summaries` lets help avoid importing them."""
        super().__init__(*args, **kwargs)
        self._later = later or {}
        self._summaries = summaries

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *self._later])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name if cmd_name in self.list_commands(ctx) else _ALIASES.get(cmd_name, "")
        if name in self._later:
            module, _, attribute = self._later[name].rpartition(".")
            found: click.Command = getattr(importlib.import_module(f"harness.cli.{module}"), attribute)
            return found
        why = next((why for names, why in _GONE.items() if cmd_name in names), None)
        if why and name not in self.commands:
            ctx.fail(f"No such command {cmd_name!r}. {why}")
        return self.commands.get(name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self._summaries is None:
            return super().format_commands(ctx, formatter)
        with formatter.section("Commands"):
            return formatter.write_dl(list(self._summaries.items()))
