"""Imports a trial class and builds it on a context."""

import copy
import importlib
import inspect
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.errors import nearest
from harness.ranks import Ranks
from harness.training.backends.single import SingleProcess
from harness.training.callbacks import Callbacks, overrides
from harness.training.data.gpu_feed import GpuFeed
from harness.training.state.optimizer_modes import OptimizerModes
from harness.training.state.rng import GlobalRng
from trial_api import PyTorchTrial, PyTorchTrialContext, TrialError
from trial_api._runtime import Precision, Run, allow_uneven_shares, has_step_hooks

_log = logging.getLogger("harness")


@dataclass(frozen=True)
class LiveTrial:
    trial: PyTorchTrial
    context: PyTorchTrialContext
    run: Run
    callbacks: Callbacks
    rng: GlobalRng
    backend: SingleProcess
    gpu_feed: GpuFeed | None
    optimizer_modes: OptimizerModes

    @property
    def ranks(self) -> Ranks:
        """Return the group for the runtime's own collectives."""
        return self.backend.process_groups.runtime

    def place_batch(self, batch: Any) -> Any:
        """Return a loader's batch as the trial gets it, on the device unless the trial has opted out."""
        if self.run.moves_batches:
            batch = self.context.to_device(self.gpu_feed.moved(batch) if self.gpu_feed else batch)
            self.backend.spread(batch)
        return batch


def import_trial_class(entrypoint: str) -> type[PyTorchTrial]:
    """Import `module:Class` from whichever folder the caller has put on `sys.path`."""
    module_name, _, class_name = entrypoint.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        meant = nearest(module_name, [path.stem for path in Path().glob("*.py")])
        fix = f"Did you mean {meant}?" if meant else "Fix the entrypoint, or give the code's folder after the config."
        raise TrialError(f"entrypoint {entrypoint}: there is no {module_name.replace('.', '/')}.py. {fix}") from None
    found = getattr(module, class_name, None)
    if not _is_trial(found):
        trials = [name for name, value in vars(module).items() if _is_trial(value) and value is not PyTorchTrial]
        fault = f"{module_name} has no {class_name}" if found is None else f"{class_name} is no trial_api.PyTorchTrial"
        fix = f"Its trials are: {', '.join(trials)}." if trials else "Define a subclass of PyTorchTrial there."
        raise TrialError(f"entrypoint {entrypoint}: {fault}. {fix}")
    trial_class: type[PyTorchTrial] = getattr(module, class_name)
    if hasattr(trial_class, "build_model") and callable(getattr(trial_class, "optimizer", None)):
        raise TrialError(
            f"{class_name} has the build_model() and optimizer() of Determined 0.12. Build both in __init__, "
            "pass them to context.wrap_model and wrap_optimizer, and step in train_batch."
        )
    if inspect.isabstract(trial_class):
        raise TrialError(f"{class_name} lacks {', '.join(sorted(trial_class.__abstractmethods__))}. Define that.")
    return trial_class


def _is_trial(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, PyTorchTrial)


def new_run(
    config: ExperimentConfig,
    hparams: dict[str, Any],
    backend: SingleProcess,
    *,
    seed: int,
    trial_id: int,
    experiment_id: int,
    tensorboard: Path,
    initial_batch: int,
) -> Run:
    return Run(
        backend=backend,
        precision=Precision(config.runtime.precision, backend.device),
        config=config.as_trials_see_it(),
        hparams=copy.deepcopy(hparams),
        seed=seed,
        trial_id=trial_id,
        experiment_id=experiment_id,
        tensorboard_path=tensorboard,
        aggregation_frequency=config.optimizations.aggregation_frequency,
        average_aggregated_gradients=config.optimizations.average_aggregated_gradients,
        average_training_metrics=config.optimizations.average_training_metrics,
        initial_batch=initial_batch,
    )


def name_of_class(trial_class: type, code: Path) -> str:
    """Return `module:Class`, after the folder within `code` that the module is imported from: `src/train:Net`."""
    module = sys.modules.get(trial_class.__module__)
    name, file = trial_class.__module__, Path(getattr(module, "__file__", None) or "").resolve()
    if name == "__main__":
        if not file.is_file():  # It was typed into a notebook or a prompt, so it has no module.
            return f":{trial_class.__qualname__}"
        name = getattr(getattr(module, "__spec__", None), "name", file.stem)
    depth = name.count(".") + (file.stem == "__init__")
    root = file.parents[min(depth, len(file.parents) - 1)] if file.parents else file
    folder = root.relative_to(code.resolve()) if root.is_relative_to(code.resolve()) else Path()
    return f"{folder / name}:{trial_class.__qualname__}"


def _warn_of_an_early_step(run: Run) -> None:
    """Warn, in a process's first batch, if the trial steps an optimizer in the middle of an accumulation."""
    if run.batch_idx == run.initial_batch and not run.ends_accumulation(run.initial_batch):
        _log.warning(
            "The trial calls optimizer.step() itself, so aggregation_frequency %d accumulates nothing. "
            "Call context.step_optimizer(optimizer) instead.",
            run.aggregation_frequency,
        )


def checked_trial(trial: PyTorchTrial, context: PyTorchTrialContext, backend: SingleProcess) -> LiveTrial:
    name, run = type(trial).__name__, context._run
    if not run.models or not run.optimizers:
        kind = "optimizer" if run.models else "model"
        raise TrialError(f"{name} wraps no {kind}. Call context.wrap_{kind}(...) in its __init__.")
    if overrides(trial, PyTorchTrial, "evaluate_batch") == overrides(trial, PyTorchTrial, "evaluate_full_dataset"):
        raise TrialError(f"{name} must define exactly one of evaluate_batch and evaluate_full_dataset.")
    for optimizer in filter(has_step_hooks, run.optimizers):
        if run.precision.scales_automatically:
            optimizer.register_step_pre_hook(run.precision.refuse_direct_step)
        if run.aggregation_frequency > 1:
            optimizer.register_step_pre_hook(lambda *_: _warn_of_an_early_step(run))
    gpu_feed = GpuFeed(backend.device) if backend.device.type == "cuda" else None
    callbacks = Callbacks(trial.build_callbacks())
    if backend.distributed.size > 1:
        owners = [trial, *callbacks.by_name.values(), *(wrapped.reducer for wrapped in run.reducers)]
        held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
        held += [item for value in held if isinstance(value, dict) for item in value.values()]
        allow_uneven_shares([*run.saved_objects(), *held])
    modes = OptimizerModes(run, backend.process_groups.runtime)
    return LiveTrial(trial, context, run, callbacks, GlobalRng(backend.device), backend, gpu_feed, modes)
