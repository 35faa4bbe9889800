"""One rank's way to the controller, in two steps, between which the worker or a script builds the trial."""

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
from harness.training.distributed.process_groups import ProcessGroups
from harness.training.live_trial import checked_trial, new_run
from harness.training.reporting.attempt import Attempt
from harness.training.reporting.reporter import supersede_tensorboard
from harness.training.schedule import Schedule
from harness.training.state.resume_point import ResumePoint, choose_origin
from harness.training.state.rng import GlobalRng
from trial_api import PyTorchTrial, PyTorchTrialContext

_log = logging.getLogger("harness")


def device_for(on_gpu: bool, local_rank: int) -> torch.device:
    if on_gpu and torch.cuda.is_available():
        index = local_rank % torch.cuda.device_count()  # the trial's GPUs are the only ones visible
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if on_gpu:
        _log.warning("This trial has a GPU slot, but torch %s cannot use it. Training on the CPU.", torch.__version__)
    return torch.device("cpu")


class Session:
    def __init__(self, attempt: Attempt, process_groups: ProcessGroups, device: torch.device) -> None:
        """A collective, before the trial's module is imported, since that may use the backend's library."""
        self.attempt = attempt
        self.process_groups = process_groups
        self._config = _with_the_launchers_backend(attempt.spec.config, process_groups.runtime.size)
        self._device = start_library(self._config, process_groups, device)

    def open(self, seeds: bool = True) -> PyTorchTrialContext:
        """A collective. The checkpoint is chosen before the trial is built, since the trial may ask where it starts."""
        attempt, spec, process_groups = self.attempt, self.attempt.spec, self.process_groups
        if process_groups.files.is_direct:
            Storage(spec.storage).check_writable()
        self.choose_origin(verifies=process_groups.runtime.size > 1 or self._config.runtime.backend is not None)
        origin = self._origin
        self._first_batch = origin.likely_batch(spec.config.optimizations.aggregation_frequency) if origin else 0
        self._backend = open_backend(
            self._config, process_groups, self._device, origin.saved.manifest if origin else None
        )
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
        supersede_tensorboard(run, self._first_batch + 1 if origin and origin.start is None else 0)
        if seeds:
            GlobalRng(self._device).seed(run.seed)
        run.confirm_initial_batch = self._verified_origin
        self.context = PyTorchTrialContext(run)
        return self.context

    def choose_origin(self, verifies: bool = True) -> None:
        with self.process_groups.files.reading():
            self._origin = choose_origin(self.attempt.spec, self.process_groups, self.attempt.heartbeat.beat, verifies)

    def _verified_origin(self) -> ResumePoint | None:
        """Before the trial is told anything of a checkpoint that may yet turn out damaged, and once one has."""
        if (hoped_for := self._origin) is not None and hoped_for.room is not None:
            hoped_for.room.release()
            self.choose_origin()
            assert self._origin is not None
            run = self.context._run
            run.initial_batch = self._first_batch = self._origin.position(run).count
            if self._origin.name != hoped_for.name:
                supersede_tensorboard(run, run.initial_batch + 1)
        return self._origin

    @property
    def origin_path(self) -> Path | None:
        return self._origin.path if self._origin else None

    def train(self, trial: PyTorchTrial, schedule: Schedule) -> bool:
        """A collective. Returns whether the trial came to its end, and not to a pause."""
        attempt, run = self.attempt, self.context._run
        live = checked_trial(trial, self.context, self._backend)
        is_told = live.callbacks.any_overrides("on_trial_startup", "on_checkpoint_load_start")
        origin = self._verified_origin() if is_told else self._origin
        attempt.heartbeat.beat()
        run.initial_batch = origin.position(run).count if origin else 0
        if run.initial_batch_was_read and run.initial_batch != self._first_batch:
            fix = f"Give it: --at-batch {run.initial_batch}" if attempt.spec.trial_id else "Ask for it in its loader"
            raise CheckpointError(f"The trial needs its first batch in __init__. {fix}.")
        with contextlib.ExitStack() as stack:
            stack.callback(live.callbacks.shut_down)
            stack.push(attempt.announce_failure)
            live.callbacks.call("on_trial_startup", run.initial_batch, origin.name if origin else None)
            controller = PyTorchTrialController(live, attempt, schedule)
            is_finished = controller.run(self._origin, self._verified_origin)
        self.process_groups.runtime.allgather(
            None
        )  # a rank that left would break the connections of those still in their hooks
        return is_finished

    def close(self) -> None:
        self.context._run.close_tensorboard()


def _with_the_launchers_backend(config: ExperimentConfig, ranks: int) -> ExperimentConfig:
    entry = config.entry
    if config.runtime.backend or entry.launcher is None or (entry.only_on_several_slots and ranks == 1):
        return config
    backend = "horovod" if entry.launcher == "horovod" and importlib.util.find_spec("horovod") else "ddp"
    if entry.launcher == "horovod" and backend == "ddp":
        _log.warning("Horovod is not installed, so DDP averages the gradients. To have it: harness install horovod")
    return config.model_copy(update={"runtime": config.runtime.model_copy(update={"backend": backend})})
