"""`core.init`, and the context that holds the services."""

import contextlib
import enum
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from harness.checkpoint.stores.remote import is_url
from harness.config.sections.checkpoint_storage import CheckpointStorage
from harness.errors import InputError
from harness.integrations.cluster_info import get_cluster_info
from harness.integrations.core.attempt_client import AttemptClient
from harness.integrations.core.checkpoint import CheckpointContext
from harness.integrations.core.distributed import DistributedContext, DummyDistributedContext
from harness.integrations.core.preempt import PreemptContext, PreemptMode
from harness.integrations.core.searcher import SearcherContext
from harness.integrations.core.train import TrainContext
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.log_lines import log_to_stderr
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.supervision.signals import pausing_on_signals
from harness.ranks import RankInfo
from harness.store.home import Home

_log = logging.getLogger("harness")
OPEN_CONTEXTS: "list[Context]" = []
_Storage = str | os.PathLike[str] | Mapping[str, Any] | None


class TensorboardMode(enum.Enum):
    AUTO = "AUTO"
    MANUAL = "MANUAL"


class ProfilerContext:
    def on(self, sampling_interval: int = 1, samples_per_report: int = 10) -> None:
        _log.warning("The profiler records no metrics of the system. For a profile, use torch.profiler.")

    def off(self) -> None:
        """Do nothing, since `on` starts no profiler."""


class Context:
    def __init__(
        self, distributed: DistributedContext, storage: _Storage, preempt_mode: PreemptMode, plots_metrics: bool
    ) -> None:
        log_to_stderr(distributed.rank)
        folder = AttemptFolder.of_this_process()
        self._client = client = AttemptClient(folder, distributed.rank) if folder else None
        if client and storage:
            _log.warning("In an experiment, checkpoints go to its checkpoint_storage, and not to the one for init().")
        checkpoints = client.spec.storage if client else _standalone_storage(storage)
        tensorboard = client.spec.tensorboard if client else Home.open().standalone / "tensorboard"
        self.info = get_cluster_info()
        self.distributed = distributed
        self.train = TrainContext(client, tensorboard, plots_metrics)
        self.checkpoint = CheckpointContext(client, distributed, checkpoints)
        self.preempt = PreemptContext(client, distributed, preempt_mode)
        self.searcher = SearcherContext(client, distributed, self.train)
        self.profiler = ProfilerContext()
        self._stack = contextlib.ExitStack()

    def start(self) -> None:
        OPEN_CONTEXTS.append(self)
        self._stack.callback(OPEN_CONTEXTS.remove, self)
        self._stack.callback(self.train.close)
        if (client := self._client) is not None and client.spec.config.entry.is_a_command:
            self._stack.enter_context(pausing_on_signals(lambda _: setattr(client, "was_signalled", True)))
            client.folder.mark(Mark.STOPS_ITSELF)

    def close(self) -> None:
        self._stack.close()

    def alert(self, title: str | None = None, description: str | None = None, level: str = "info") -> None:
        _log.warning("Alert (%s): %s", level, ": ".join(filter(None, (title, description))))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
        is_invalid = kind is not None and any(base.__name__ == "InvalidHP" for base in kind.__mro__)  # without torch
        if is_invalid and self._client is not None:
            self._client.own.write_ending(RankEnding("invalid", str(error)))
            raise SystemExit(0)


def init(
    *,
    distributed: DistributedContext | None = None,
    checkpoint_storage: _Storage = None,
    preempt_mode: PreemptMode = PreemptMode.WorkersAskChief,
    tensorboard_mode: TensorboardMode = TensorboardMode.AUTO,
) -> Context:
    """Return a context for a `with` block. `distributed` defaults to torchrun's ranks in an experiment, else to one."""
    if distributed is None:
        is_launched = AttemptFolder.of_this_process() is not None and RankInfo.from_environment().size > 1
        distributed = DistributedContext.from_torch_distributed() if is_launched else DummyDistributedContext()
    plots_metrics = TensorboardMode(tensorboard_mode) is TensorboardMode.AUTO
    return Context(distributed, checkpoint_storage, preempt_mode, plots_metrics)


def _standalone_storage(given: _Storage) -> Path:
    if given is None:
        return Home.open().standalone / "checkpoints"
    folder = CheckpointStorage.model_validate(dict(given)).folder(Path.cwd()) if isinstance(given, Mapping) else given
    if folder is None or is_url(str(folder)):
        raise InputError(
            "Outside an experiment, checkpoint_storage is a folder. For an object store, use `harness run`."
        )
    return Path(folder).expanduser().absolute()
