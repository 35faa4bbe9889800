"""Lets a setting that a resumed script builds differently, such as a new learning rate, replace the saved one."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part

_log = logging.getLogger("harness")
_RATES = ("lr", "initial_lr")


class OptimizerSettings(Part):
    """Holds the settings of each parameter group as they were built. Make it before any state is loaded."""

    is_bookkeeping = applies_last = True

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._built = [list(map(_settings_of, optimizer.param_groups)) for optimizer in optimizers]

    def capture(self) -> list[list[dict[str, Any]]]:
        return self._built

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        def apply() -> None:
            for optimizer, before, now in zip(self._optimizers, saved, self._built, strict=False):
                for index, (old, new) in enumerate(zip(before, now, strict=False)):
                    for key in (key for key in new if key in old and old[key] != new[key]):
                        _log.warning("The optimizer's %s was built as %s and is now %s.", key, old[key], new[key])
                        self._change(optimizer, index, key, old[key], new[key])

        return apply

    def _change(self, optimizer: torch.optim.Optimizer, index: int, key: str, old: Any, new: Any) -> None:
        group = optimizer.param_groups[index]
        if key != "lr":
            group[key] = new
            return
        # A schedule goes on where it is, scaled to the new rate.
        for name in filter(group.__contains__, _RATES):
            group[name] = group[name] * new / old if old else new
        pending = [each for each in self._schedulers if _inner(getattr(each, "optimizer", None)) is _inner(optimizer)]
        while pending:
            attributes = vars(pending.pop())
            pending += attributes.get("_schedulers", ())
            for rates in filter(None, map(attributes.get, ("base_lrs", "_last_lr"))):
                rates[index] = rates[index] * new / old if old else new


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's plain settings. Its rate is the one before any schedule, whose start may be 0."""
    settings = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
    return settings | {"lr": settings.pop("initial_lr")} if "initial_lr" in settings else settings


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)
