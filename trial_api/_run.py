"""What a context and the runtime behind it share: the trial's settings, what it wrapped, and where it is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trial_api._backend import Backend
from trial_api._epochs import Epochs
from trial_api._errors import TrialError
from trial_api._lr_scheduler import LRScheduler
from trial_api._precision import Precision
from trial_api._reducers import WrappedReducer

if TYPE_CHECKING:
    from torch.utils.tensorboard.writer import SummaryWriter


@dataclass
class Run:
    backend: Backend
    precision: Precision
    config: dict[str, Any]
    hparams: dict[str, Any]
    seed: int
    trial_id: int
    experiment_id: int
    tensorboard_path: Path
    aggregation_frequency: int
    average_aggregated_gradients: bool
    average_training_metrics: bool
    initial_batch: int

    models: list[torch.nn.Module] = field(default_factory=list)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    lr_schedulers: list[LRScheduler] = field(default_factory=list)
    reducers: list[WrappedReducer] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)
    averaging_by_optimizer: dict[int, bool] = field(default_factory=dict)
    wrapping_is_over: bool = False
    built_settings: Any = None  # the runtime's record of how the trial built its optimizers and schedulers

    batch_idx: int | None = None
    epochs: Epochs = field(default_factory=Epochs)  # They have no length until the loader is built.
    stop_requested: bool = False

    moves_batches: bool = True
    shards_loaders: bool = True
    logs_to_tensorboard: bool = True
    reproducibility_checks: bool = True
    initial_batch_was_read: bool = False
    confirm_initial_batch: Callable[[], object] = lambda: None  # raises if the checkpoint is damaged
    profiler: torch.profiler.profile | None = None
    tensorboard_writer: "SummaryWriter | None" = None

    def saved_objects(self) -> list[Any]:
        """Return everything that the trial has wrapped, and the scaler."""
        schedulers = [wrapper._scheduler for wrapper in self.lr_schedulers]
        reducers = [wrapped.reducer for wrapped in self.reducers]
        return [*self.models, *self.optimizers, *schedulers, *reducers, *self.objects.values(), self.precision.scaler]

    def ends_accumulation(self, batch_idx: int) -> bool:
        return (batch_idx + 1) % self.aggregation_frequency == 0

    def current_batch(self, caller: str) -> int:
        if self.batch_idx is None:
            raise TrialError(f"{caller}() was called before the first batch. Call it from train_batch or later.")
        return self.batch_idx

    def check_can_wrap(self, caller: str) -> None:
        if self.wrapping_is_over:
            raise TrialError(
                f"{caller}() was called after training began, so a resume would have nothing to restore into. "
                "Call it in the trial's __init__."
            )

    def open_tensorboard(self) -> "SummaryWriter":
        from torch.utils.tensorboard.writer import SummaryWriter  # slow to import

        if self.tensorboard_writer is None:
            self.tensorboard_writer = SummaryWriter(str(self.tensorboard_path))
        return self.tensorboard_writer

    def close_tensorboard(self) -> None:
        if self.tensorboard_writer is not None:
            self.tensorboard_writer.close()
