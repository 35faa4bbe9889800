"""Lets a setting that a resumed script builds differently, such as a rate or a schedule's length, replace the saved."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part
from harness.integrations.attachment.attachment import Attachment
from harness.training.settings.schedules import with_their_schedulers
from trial_api._runtime import has_state_dict


def unwrap_accelerates(thing: Any) -> Any:
    """Return the optimizer or the scheduler inside Accelerate's wrapper, and anything else as it is."""
    is_wrapped = type(thing).__module__ in ("accelerate.optimizer", "accelerate.scheduler")
    return (getattr(thing, "scheduler", None) or thing.optimizer) if is_wrapped else thing


def _outermost(schedulers: Sequence[Any]) -> list[Any]:
    """Return each scheduler once, without those that another one holds and steps, as a SequentialLR does."""
    attributes = [value for each in schedulers for value in vars(each).values()]
    held = {id(item) for value in attributes for item in (value if isinstance(value, list | tuple) else [value])}
    return list({id(each): each for each in schedulers if id(each) not in held}.values())


class OptimizerSettings(Part):
    """Holds how the script has built its optimizers and schedulers. Make it before any state is loaded."""

    is_bookkeeping = applies_last = True

    def __init__(
        self, attachment: Attachment, optimizers: Sequence[Any], schedulers: Sequence[Any], shared: Sequence[object]
    ) -> None:
        """`shared` has the live objects that a scheduler's state may point to, and that must not be copied."""
        self._attachment = attachment
        stateful = _outermost(list(filter(has_state_dict, map(unwrap_accelerates, schedulers))))
        self._optimizers = with_their_schedulers(
            {f"optimizers/{index}": unwrap_accelerates(each) for index, each in enumerate(optimizers)},
            {f"lr_schedulers/{index}": each for index, each in enumerate(stateful)},
            shared,
        )

    def capture(self) -> dict[str, Any]:
        return {each.name: each.state_dict() for each in self._optimizers}

    def match(self, name: str, saved: Mapping[str, Any], report: RestoreReport) -> Apply:
        resumption = self._attachment.resumption
        may_differ = resumption is not None and not resumption.ran_as(self._attachment.spec)

        def apply() -> None:
            for optimizer in (each for each in self._optimizers if each.name in saved):
                built_before = optimizer.load_record(saved[optimizer.name])
                report.adapted += optimizer.reconcile(built_before, lambda name: None, may_differ)

        return apply
