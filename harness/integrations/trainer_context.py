"""`harness.init`: the context for a trial that a script builds itself."""

import atexit
import contextlib
import dataclasses
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from harness.config.experiment import ExperimentConfig
from harness.errors import HarnessError
from harness.executors.devices.visible import visible_gpus
from harness.integrations import standalone
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.log_lines import log_to_stderr
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.rank_folder import RankEnding
from harness.ranks import RankInfo
from harness.training.data.loader_workers import end_leftover_workers
from harness.training.device.choice import device_for
from harness.training.distributed.process_groups import ProcessGroups, join
from harness.training.distributed.rendezvous import file_store, launchers_store
from harness.training.reporting.attempt import Attempt
from harness.training.session import Session
from harness.worker.hangs import answer_with_stacks
from trial_api import InvalidHP, PyTorchTrialContext, TrialError

_log = logging.getLogger("harness")
SESSIONS: "weakref.WeakKeyDictionary[PyTorchTrialContext, Session]" = weakref.WeakKeyDictionary()


class _ScriptsAttempt(Attempt):
    def ending_for(self, error: BaseException) -> RankEnding:
        return dataclasses.replace(super().ending_for(error), traceback="")  # Python prints it


@contextlib.contextmanager
def init(
    *,
    hparams: Mapping[str, Any] | None = None,
    exp_conf: Mapping[str, Any] | None = None,
    distributed: Any = None,
    aggregation_frequency: int = 1,
    enable_tensorboard_logging: bool = True,
) -> Iterator[PyTorchTrialContext]:
    """Yield the context on which to build a trial for `Trainer`.

    In an experiment the config is the experiment's, and so are the hyperparameters unless they are given here.
    `distributed` is anything with a `rank`, a `size` and their `local_` and `cross_` forms. Left out, the variables
    that torchrun sets are read.
    """
    if type(aggregation_frequency) is not int or aggregation_frequency < 1:
        raise TrialError(f"aggregation_frequency is {aggregation_frequency!r}. Give a whole number of at least 1.")
    place = RankInfo.from_environment() if distributed is None else RankInfo.of(distributed)
    log_to_stderr(place.rank)
    atexit.register(end_leftover_workers)
    folder = AttemptFolder.of_this_process()
    spec = folder and AttemptSpec.read(folder.spec)
    if folder and spec and spec.config.entry.is_a_command:
        opening = _in_an_experiment(folder, spec, place, hparams, aggregation_frequency)
    else:
        opening = _standalone(place, hparams or {}, exp_conf or {}, aggregation_frequency)
    with opening as session, contextlib.closing(session):
        context = session.context
        if hparams is not None:
            context._run.hparams = dict(hparams)
        context.set_enable_tensorboard_logging(enable_tensorboard_logging)
        SESSIONS[context] = session
        try:
            yield context
        finally:
            del SESSIONS[context]


@contextlib.contextmanager
def _in_an_experiment(
    folder: AttemptFolder, spec: AttemptSpec, place: RankInfo, hparams: Mapping[str, Any] | None, frequency: int
) -> Iterator[Session]:
    if (in_the_file := spec.config.optimizations.aggregation_frequency) not in (1, frequency):
        _log.warning("optimizations.aggregation_frequency is %d, but a script gives its own to init().", in_the_file)
    changes = {"config": _aggregating(spec.config, frequency)}
    spec = spec.model_copy(update=changes | ({} if hparams is None else {"hparams": standalone.plain(dict(hparams))}))
    attempt = _ScriptsAttempt(folder, spec, place.rank, is_watched=True)
    answer_with_stacks(own := folder.rank(place.rank))
    torch.set_num_threads(spec.threads)
    with attempt.pausing_on_signals():
        folder.mark(Mark.STOPS_ITSELF)
        if hparams is None:
            folder.mark(Mark.READS_HYPERPARAMETERS)
        try:
            if place.size == 1 < spec.config.resources.ranks:
                raise TrialError(
                    f"resources.slots_per_trial is {spec.config.resources.ranks}, and the script runs only once. "
                    "Begin the entrypoint with: python3 -m determined.launch.torch_distributed"
                )
            device = device_for(spec.on_gpu, place.local_rank)
            session = Session(attempt, _process_groups(place, device, spec.config, folder), device)
            session.open()
            attempt.heartbeat.stop()
            yield session
        except Exception as error:
            own.write_ending(attempt.ending_for(error))
            if isinstance(error, InvalidHP | HarnessError):  # the trial's record has the whole story
                raise SystemExit(0 if isinstance(error, InvalidHP) else 1) from None
            raise


@contextlib.contextmanager
def _standalone(
    place: RankInfo, hparams: Mapping[str, Any], exp_conf: Mapping[str, Any], frequency: int
) -> Iterator[Session]:
    config = _aggregating(standalone.standalone_config(exp_conf), frequency)
    seed, seeds = standalone.seed_for(config)
    device = device_for(torch.cuda.is_available() or bool(visible_gpus()), place.local_rank)
    process_groups = _process_groups(place, device, config, None)
    session = Session(
        standalone.standalone_attempt(config, hparams, seed, process_groups.runtime), process_groups, device
    )
    session.open(seeds)._run.config = dict(exp_conf)
    yield session


def _aggregating(config: ExperimentConfig, frequency: int) -> ExperimentConfig:
    optimizations = config.optimizations.model_copy(update={"aggregation_frequency": frequency})
    return config.model_copy(update={"optimizations": optimizations})


def _process_groups(
    place: RankInfo, device: torch.device, config: ExperimentConfig, folder: AttemptFolder | None
) -> ProcessGroups:
    if place.size == 1:
        return ProcessGroups()
    has_a_launcher = torch.distributed.is_initialized() or "MASTER_PORT" in os.environ
    if not (has_a_launcher or folder):
        raise TrialError(f"The {place.size} ranks cannot find each other. Start them with torchrun.")
    os.environ.update(place.as_environment())
    store = file_store(folder.rendezvous) if folder and not has_a_launcher else launchers_store()
    return join(store, place, device, config.checkpoint_storage.save_on_rank)
