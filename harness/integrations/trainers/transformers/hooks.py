"""Wraps `Trainer.train` and `Trainer.log` as transformers is imported. The rest is loaded once training begins."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from harness.integrations.attachment.reporting.report import report_outside_training
from harness.integrations.attachment.reporting.report_log import ReportLog
from harness.integrations.trainers.patching import check_support, folder_to_attach_to, release_of, wrap_for_good

_FIRST_RELEASE, _BEYOND_THE_LAST = (5, 3), (6,)
_RELIED_ON = (
    *("_init_training_state", "_prepare_for_training", "get_batch_samples", "_maybe_log_save_evaluate", "_evaluate"),
    *("_finalize_training", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state", "_load_rng_state"),
)
_TIMES = re.compile(r".*(_runtime|_per_second|_preparation_time|_compilation_time)")  # These would never repeat.


def install(module: ModuleType) -> None:
    if not hasattr(module, "_is_attached"):
        vars(module)["_is_attached"] = True
        wrap_for_good(module.Trainer, "train", _train)
        wrap_for_good(module.Trainer, "log", _log)
        # On several CPU ranks, older releases load the optimizer onto "cpu:0", a place that torch does not know.
        torch.serialization.register_package(11, lambda _: None, lambda saved, to: saved if to == "cpu:0" else None)


def det_callback_of(trainer: Any) -> Any:
    return next((each for each in trainer.callback_handler.callbacks if hasattr(each, "asks_to_attach")), None)


def _train(train: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(train).bind(trainer, *arguments, **options)
    det_callback, scripts_own = det_callback_of(trainer), call.arguments.get("resume_from_checkpoint")
    folder = folder_to_attach_to(is_asked_for=det_callback is not None)
    if folder is None or call.arguments.get("trial") is not None:  # A trial is one of the library's own search.
        return train(trainer, *arguments, **options)

    def train_from(checkpoint: object) -> Any:
        call.arguments["resume_from_checkpoint"] = checkpoint
        return train(*call.args, **call.kwargs)

    if det_callback is not None and _is_too_old():
        from harness.integrations.trainers.transformers.through_core import train_through_core

        return train_through_core(trainer, train_from, scripts_own, det_callback, folder)
    version = sys.modules["transformers"].__version__
    check_support(folder, "transformers", version, _FIRST_RELEASE, _BEYOND_THE_LAST, trainer, _RELIED_ON)
    from harness.integrations.trainers.transformers.training import AttachedTraining

    with AttachedTraining(trainer, folder) as training:
        return train_from(training.resume_path(scripts_own))


def _log(log: Callable[..., None], trainer: Any, logs: dict[str, Any], *arguments: Any, **options: Any) -> None:
    sums_up_the_training = "total_flos" in logs  # A callback may take that key out.
    log(trainer, logs, *arguments, **options)
    if sums_up_the_training:
        return
    det_callback = det_callback_of(trainer)
    metrics = without_times(det_callback.filtered(logs) if det_callback else logs)
    if trainer.is_in_train:
        if ReportLog.current is not None and ReportLog.current.owner is trainer:
            ReportLog.current.add("validation" if is_an_evaluation(logs) else "training", metrics)
    elif is_an_evaluation(logs) and trainer.is_world_process_zero() and folder_to_attach_to(det_callback is not None):
        if det_callback is not None and _is_too_old():
            from harness.integrations.trainers.transformers.through_core import report_beside_training

            report_beside_training(det_callback, trainer.state.global_step, metrics)
        else:
            report_outside_training(metrics, is_a_test=not any(name.startswith("eval_") for name in logs))


def _is_too_old() -> bool:
    return release_of(sys.modules["transformers"].__version__) < _FIRST_RELEASE


def is_an_evaluation(logs: Mapping[str, Any]) -> bool:
    return "loss" not in logs and any(name.startswith("eval_") or name.endswith("_runtime") for name in logs)


def without_times(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not _TIMES.fullmatch(name)}
