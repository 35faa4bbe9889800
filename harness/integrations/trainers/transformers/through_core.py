"""`DetCallback` on a release of transformers that cannot be attached to, as those that Determined's examples pin.

Only the library's public callbacks are used. The checkpoints and the resume are its own, so that is not exact.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from harness.integrations.attachment.limits import Limits
from harness.integrations.attachment.pause_exit import exit_for_a_pause
from harness.integrations.trainers.transformers.det_callback import DetCallback
from harness.integrations.trainers.transformers.hooks import is_an_evaluation, without_times
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.events import EventWriter, ResumeChecked
from harness.protocol.side_files.resumes import Resume
from harness.protocol.spec import AttemptSpec
from harness.training.distributed.network import own_node

_log = logging.getLogger("harness")
# These releases are older than torch's refusal to unpickle an array unless it is allowed to.
_IN_NUMPYS_RANDOM_STATE: list[Any] = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype(np.uint32))]


def train_through_core(
    trainer: Any, train: Callable[[Any], Any], scripts_own: object, det_callback: DetCallback, attempt: AttemptFolder
) -> Any:
    """Call `train` with what it is to resume from. The trial's own checkpoint comes before the script's choice."""
    core = det_callback.core_context
    reporter = _Reporter(det_callback, attempt, can_evaluate=trainer.eval_dataset is not None)
    with contextlib.ExitStack() as stack:
        trainer.add_callback(reporter)
        stack.callback(trainer.remove_callback, reporter)
        if core.info is None or (latest := core.info.latest_checkpoint) is None:
            return train(scripts_own)
        folder = stack.enter_context(core.checkpoint.restore_path(latest))
        stack.enter_context(torch.serialization.safe_globals(_IN_NUMPYS_RANDOM_STATE))
        try:
            return train(get_last_checkpoint(folder) or str(folder))  # Determined kept it in a subfolder.
        except _NothingLeft:
            trainer.is_in_train = False
            return TrainOutput(trainer.state.global_step, math.nan, {})  # The checkpoint has no mean loss.


def report_beside_training(det_callback: DetCallback, steps: int, metrics: Mapping[str, Any]) -> None:
    """Record an evaluation from before the training, once. One from after it may be of other data, so is a test."""
    core = det_callback.core_context
    if steps or core.info is None or core.info.latest_checkpoint is None:
        core.train.report_metrics("test" if steps else "validation", steps, metrics)


class _NothingLeft(Exception):
    """The checkpoint is of the last step, after which the library would take one more."""


class _Reporter(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, det_callback: DetCallback, attempt: AttemptFolder, can_evaluate: bool) -> None:
        self._det_callback, self._core = det_callback, det_callback.core_context
        self._attempt, self._spec = attempt, AttemptSpec.read(attempt.spec)
        self._limits = Limits.of(self._spec)
        self._can_evaluate = can_evaluate
        self._evaluated_at = self._saved_at = 0
        self._pauses = False

    def _is_over(self, state: Any) -> bool:
        return state.global_step >= state.max_steps or self._limits.are_reached(state.global_step, state.epoch or 0)

    def _look_for_a_pause(self, control: Any) -> None:
        may_pause = not control.should_training_stop and self._spec.dry_run is None  # The limits end a dry run.
        self._pauses = may_pause and self._core.preempt.should_preempt()
        control.should_save |= self._pauses

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step and self._is_over(state):
            raise _NothingLeft
        if state.global_step and state.is_world_process_zero:
            cause = f"transformers {transformers.__version__} resumes by itself, and the harness only from 5.3 on"
            _log.warning("This resume is not exact: %s.", cause)
            EventWriter(self._attempt.events).emit(ResumeChecked(Resume(state.global_step, cause=cause)))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_over(state):
            control.should_training_stop = True
            control.should_evaluate |= self._can_evaluate and control.should_save  # The last save comes after that.
        self._look_for_a_pause(control)
        if state.is_world_process_zero:
            self._core.train.report_progress(min(state.global_step / state.max_steps, 1))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero and "total_flos" not in logs:  # That one sums up the whole training.
            metrics = without_times(self._det_callback.filtered(logs))
            position = {"batches": state.global_step, "epochs": state.epoch}
            group = "validation" if is_an_evaluation(logs) else "training"
            self._core.train.report_metrics(group, state.global_step, position | metrics)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluated_at = state.global_step
        self._look_for_a_pause(control)  # The searcher may have stopped the trial for these metrics.

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            control.should_evaluate = self._can_evaluate and self._evaluated_at < state.global_step
            control.should_save = self._saved_at < state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = state.global_step
        folder, ranks = Path(args.output_dir, f"checkpoint-{state.global_step}"), self._core.distributed
        if state.is_world_process_zero:
            self._det_callback.write_user_data(folder)
        ranks.allgather(None)  # Each rank has now written its generators' state.
        own = folder if ranks.local_rank == 0 else None
        self._core.checkpoint.upload(own, {"steps_completed": state.global_step}, shard=True)
        if self._pauses:
            exit_for_a_pause(self._attempt, own_node(self._spec))
