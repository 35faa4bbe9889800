"""Takes one rank to the controller: `open` gives a context, the caller builds its trial on it, and `train` runs it."""

import contextlib
import importlib.util
import logging
from pathlib import Path

import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.stores.local import Storage
from harness.config.experiment import ExperimentConfig
from harness.training.backends import open_backend, start_library
from harness.training.controller import PyTorchTrialController
from harness.training.data.system_seeds import note_system_seeds
from harness.training.device.choice import describe
from harness.training.device.determinism import Determinism
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.live_trial import checked_trial, new_run
from harness.training.reporting.attempt import Attempt
from harness.training.reporting.reporter import supersede_tensorboard
from harness.training.schedule import Schedule
from harness.training.state.restoring.resume_point import find_resume_point
from harness.training.state.restoring.trial_restorer import starting_position
from harness.training.state.rng import GlobalRng
from trial_api import PyTorchTrial, PyTorchTrialContext

_log = logging.getLogger("harness")


class Session:
    def __init__(self, attempt: Attempt, process_groups: ProcessGroups, device: torch.device) -> None:
        """Start the backend's library on every rank. Do this before importing the trial's module, which may use it."""
        note_system_seeds()
        self.attempt = attempt
        self.process_groups = process_groups
        self._config = _with_the_launchers_backend(attempt.spec.config, process_groups.runtime.size)
        self._device = start_library(self._config, process_groups, device)
        if attempt.spec.config.entry.trial_class or not attempt.spec.trial_id:  # A command's worker has named it.
            _log.info("%s", describe(self._device, process_groups.runtime.size))

    def open(self, seeds: bool = True) -> PyTorchTrialContext:
        """Return the context, on every rank. The checkpoint is chosen first: the trial may ask where it starts."""
        attempt, spec, process_groups = self.attempt, self.attempt.spec, self.process_groups
        # This imports torch's compiler, so it waits until the trial's module has set the variables for that.
        self._determinism = Determinism(attempt, process_groups.runtime, self._device)
        if process_groups.files.is_direct:
            Storage(spec.storage).check_writable()
        self.choose_resume_point(verifies=not self._may_verify_while_restoring())
        point = self._point
        self._first_batch = point.likely_batch(spec.config.optimizations.aggregation_frequency) if point else 0
        manifest = point.saved.manifest if point else None
        self._backend = open_backend(self._config, process_groups, self._device, manifest)
        run = new_run(
            spec.config,
            spec.hparams,
            self._backend,
            seed=spec.seed,
            trial_id=spec.trial_id,
            experiment_id=spec.experiment_id,
            tensorboard=spec.tensorboard / f"rank-{attempt.rank}" if attempt.rank else spec.tensorboard,
            initial_batch=self._first_batch,
        )
        has_curves = point is not None and point.saved.manifest and (point.start is None or spec.branch)
        supersede_tensorboard(run, self._first_batch + 1 if has_curves else 0)
        if seeds:
            GlobalRng(self._device).seed(run.seed)
        run.confirm_initial_batch = self._verify_point
        self.context = PyTorchTrialContext(run)
        return self.context

    def choose_resume_point(self, verifies: bool = True) -> None:
        with self.process_groups.files.reading():
            self._point = find_resume_point(
                self.attempt.spec, self.process_groups, self.attempt.heartbeat.beat, verifies
            )

    def _may_verify_while_restoring(self) -> bool:
        """Return whether a checkpoint that turns out damaged would cost no more than another attempt."""
        spec = self.attempt.spec
        is_restarted_cheaply = spec.trial_id and spec.config.entry.trial_class and spec.replay is None
        is_direct = spec.config.checkpoint_storage.save_on_rank is None or self.process_groups.runtime.size == 1
        return bool(is_restarted_cheaply and is_direct and not spec.restart_state.has_met_damage)

    def _verify_point(self) -> None:
        """Verify this rank's share of the checkpoint now, since the trial is about to be told of it."""
        if self._point is not None:
            self._point.verify(self._point.saved, self.attempt.heartbeat.beat)

    @property
    def resume_path(self) -> Path | None:
        return self._point.path if self._point else None

    def train(self, trial: PyTorchTrial, schedule: Schedule) -> bool:
        """Run the trial on every rank. Return whether it came to its end, and not to a pause."""
        attempt, run = self.attempt, self.context._run
        live = checked_trial(trial, self.context, self._backend)
        if live.callbacks.any_overrides("on_trial_startup", "on_checkpoint_load_start"):
            self._verify_point()
        point = self._point
        attempt.heartbeat.beat()
        run.initial_batch = starting_position(point, run).count if point else 0
        if run.initial_batch_was_read and run.initial_batch != self._first_batch:
            fix = f"Give it: --at-batch {run.initial_batch}" if attempt.spec.trial_id else "Ask for it in its loader"
            raise CheckpointError(f"The trial needs its first batch in __init__. {fix}.")
        with contextlib.ExitStack() as stack:
            stack.callback(live.callbacks.shut_down)
            stack.push(attempt.announce_failure)
            live.callbacks.call("on_trial_startup", run.initial_batch, point.name if point else None)
            controller = PyTorchTrialController(live, attempt, schedule, self._determinism)
            stack.enter_context(self._determinism.training())
            is_finished = controller.run(point)
        # A rank that left now would break the connections of those that are still in their hooks.
        self.process_groups.runtime.allgather(None)
        return is_finished

    def close(self) -> None:
        self._determinism.close()
        self.context._run.close_tensorboard()


def _with_the_launchers_backend(config: ExperimentConfig, ranks: int) -> ExperimentConfig:
    entry = config.entry
    if config.runtime.backend or entry.launcher is None or (entry.only_on_several_slots and ranks == 1):
        return config
    backend = "horovod" if entry.launcher == "horovod" and importlib.util.find_spec("horovod") else "ddp"
    if entry.launcher == "horovod" and backend == "ddp":
        _log.warning("Horovod is not installed, so DDP averages the gradients. To have it: harness install horovod")
    return config.model_copy(update={"runtime": config.runtime.model_copy(update={"backend": backend})})
