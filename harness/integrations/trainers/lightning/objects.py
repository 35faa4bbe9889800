"""What a Lightning script's objects need for a resume, beyond the library's own checkpoint."""

import contextlib
from types import ModuleType
from typing import Any

from harness.integrations.attachment.attachment import Attachment
from harness.integrations.attachment.script_objects import ScriptObjects
from harness.integrations.trainers.patching import replaced
from harness.training.attributes.inventory import VALIDATION
from harness.training.attributes.kinds import EXCLUSIONS

# Lightning keeps these for one process: references, ids of objects, and readings of its clock.
_OF_THE_PROCESS = (
    *("_trainer", "trainer", "_fabric", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state"),
    *("_compiler_ctx", "_device", "_device_mesh", "_fs", "_last_time_checked", "file_exists", "log", "log_dict"),
)


def track_objects(
    trainer: Any, attachment: Attachment, package: ModuleType, undo: contextlib.ExitStack
) -> ScriptObjects:
    kinds, module = package.callbacks, trainer.lightning_module
    # The library's other callbacks only show things, or have all their state in its checkpoint.
    callbacks = [
        each
        for each in trainer.callbacks
        if isinstance(each, kinds.ModelCheckpoint)
        or not (isinstance(each, kinds.ProgressBar | kinds.Timer) or type(each).__module__.startswith(package.__name__))
    ]
    for thing in (each for each in (module, trainer.datamodule, *callbacks) if each is not None):
        undo.enter_context(_also_unsaved(thing))
    machinery = [trainer, trainer.strategy, *trainer.loggers, *trainer.optimizers]
    machinery += [*trainer.strategy._lightning_optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs)]
    roots = {
        "models/0": module,
        **{f"callbacks/{index}": each for index, each in enumerate(callbacks)},
        "datamodule": trainer.datamodule,
        VALIDATION: [trainer.fit_loop.epoch_loop.val_loop._data_source.instance],
        **{f"lightning/{index}": each for index, each in enumerate(machinery)},
    }
    return ScriptObjects(attachment, roots, [module], machinery)


def set_up_callbacks_for_the_epoch(trainer: Any, package: ModuleType) -> None:
    """Start the epoch for the library's callbacks that build something then. A resume in mid-epoch does not."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [dict(group) for group in groups]
    for callback in trainer.callbacks:
        if isinstance(callback, package.callbacks.ProgressBar | package.callbacks.StochasticWeightAveraging):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
    for group, restored in zip(groups, settings, strict=True):  # Making a scheduler takes its first step.
        group.update(restored)


def _also_unsaved(thing: object) -> contextlib.AbstractContextManager[None]:
    own = vars(thing).get(EXCLUSIONS, ())
    return replaced(thing, EXCLUSIONS, (*([own] if isinstance(own, str) else own), *_OF_THE_PROCESS))
