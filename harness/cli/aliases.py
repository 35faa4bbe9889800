"""Determined's abbreviations, for every group of commands."""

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
_GONE = {
    (
        "agent",
        "slot",
        "master",
        "job",
        "task",
        "resource-pool",
        "rp",
        "deploy",
    ): "There is no master. See `harness queue`.",
    ("model", "m"): "There is no model registry. Keep a checkpoint's uuid, or `harness checkpoint download` it.",
    ("user", "u", "workspace", "project", "auth"): "There is one user and one home, and nothing to log in to.",
    (
        "notebook",
        "shell",
        "command",
        "cmd",
    ): "Trials run in this Python environment. Start it here, with `harness python`.",
    ("template", "tpl"): "There are no templates. Use YAML's anchors, or --config.",
    ("version",): "Use --version.",
    ("weight",): "Slots are shared by priority and max-slots. Set one of those.",
    ("rm",): "A checkpoint is kept whole. Use `delete`, or `export` the part that you need.",
}


class Group(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        found = super().get_command(ctx, cmd_name) or super().get_command(ctx, _ALIASES.get(cmd_name, ""))
        for why in (why for names, why in _GONE.items() if found is None and cmd_name in names):
            ctx.fail(f"No such command {cmd_name!r}. {why}")
        return found
