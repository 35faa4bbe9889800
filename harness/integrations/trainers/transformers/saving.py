"""Writes a Trainer's own checkpoint folder, and saves what that leaves out."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.utils import logging

from harness.checkpoint.format import shards
from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part
from harness.integrations.trainers.patching import replaced, wrapped
from harness.integrations.trainers.transformers.hooks import det_callback_of
from trial_api._runtime import parameters_of

# The Trainer starts these afresh when it resumes, and its next logged loss would then cover fewer steps.
_RUNNING_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_STARTS = ("_initial_global_step", "_initial_num_input_tokens_seen")  # Not every release has these.


def write_checkpoint(trainer: Any, folder: Path) -> None:
    """Write what the Trainer's own save does. That would also rotate and upload the script's checkpoints."""
    # The arguments are pickled into the folder, so they must not hold the token.
    with (
        replaced(trainer.args, "hub_token", None),
        wrapped(safetensors.torch, "save_file", _save_untied),
        _without_progress_bars(),
    ):
        trainer.save_model(str(folder), _internal_call=True)
    for write in (trainer._save_optimizer_and_scheduler, trainer._save_scaler, trainer._save_rng_state):
        write(str(folder))
    if not trainer.is_world_process_zero():
        return
    state = copy.copy(trainer.state)
    exportable = [
        each for each in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(each, ExportableState)
    ]
    state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
    state.save_to_json(str(folder / "trainer_state.json"))
    if (det_callback := det_callback_of(trainer)) is not None:
        det_callback.write_user_data(folder)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Keep a save that the script has not asked for out of its output."""
    with contextlib.ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


def _save_untied(save: Callable[..., None], state: dict[str, Any], *arguments: Any, **options: Any) -> None:
    """Save a plain module's tensors although they share memory. A script that never saves has not had to mind that."""
    seen, untied = set(), {}
    for name, tensor in ((name, each) for name, each in state.items() if isinstance(each, torch.Tensor)):
        address = tensor.untyped_storage().data_ptr()
        untied[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    save(untied, *arguments, **options)


def is_sharded(trainer: Any) -> bool:
    has_shards = any(map(shards.is_sharded, trainer.model.parameters()))
    return bool(has_shards or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


class LoopCounters(Part):
    per_rank = is_bookkeeping = True

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def capture(self) -> dict[str, Any]:
        names = [*_RUNNING_SUMS, *filter(vars(self._trainer).__contains__, _STARTS)]
        counters = {name: getattr(self._trainer, name) for name in names}
        return counters | {"logs": len(self._trainer.state.log_history)}

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        def apply() -> None:
            trainer = self._trainer
            del trainer.state.log_history[saved.pop("logs") :]  # A callback may have logged as training began again.
            trainer._tr_loss.copy_(saved.pop("_tr_loss"))
            vars(trainer).update(saved)

        return apply


class WeightsLeftOut(Part):
    """The trained weights and the buffers that the Trainer would not load from its own files.

    It saves only the adapter of a PEFT model, and some architectures under names that it does not convert back.
    """

    is_bookkeeping = True

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._in_files: set[str] = set()

    def note_files(self, folder: Path) -> None:
        self._in_files = set()
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                self._in_files.update(file.keys())

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        model = self._trainer.model
        return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]

    def capture(self) -> dict[str, torch.Tensor]:
        tensors, persistent = self._tensors(), self._trainer.model.state_dict().keys()
        loaded = {id(tensor) for name, tensor in tensors if name in self._in_files}
        trained = set(map(id, parameters_of(self._trainer.optimizer)))
        return {
            name: tensor.detach()
            for name, tensor in tensors
            if name in persistent
            and id(tensor) not in loaded
            and (id(tensor) in trained or not isinstance(tensor, torch.nn.Parameter))
        }

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        live = dict(self._tensors())
        report.unused += [f"{name}/{key}" for key in saved if key not in live]
        return lambda: [live[key].detach().copy_(value) for key, value in saved.items() if key in live]
