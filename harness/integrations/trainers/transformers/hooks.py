"""Wraps `Trainer.train` and `Trainer.log` as transformers is imported. The rest is loaded once training begins."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from harness.integrations.attachment.reporting.history import History
from harness.integrations.attachment.reporting.report import report_outside_training
from harness.integrations.trainers.patching import check_support, folder_to_attach_to, wrap_for_good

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


def det_callback_of(trainer: Any) -> Any:
    return next((each for each in trainer.callback_handler.callbacks if hasattr(each, "asks_to_attach")), None)


def _train(train: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(train).bind(trainer, *arguments, **options)
    folder = folder_to_attach_to(is_asked_for=det_callback_of(trainer) is not None)
    if folder is None or call.arguments.get("trial") is not None:  # A trial is one of the library's own search.
        return train(trainer, *arguments, **options)
    version = sys.modules["transformers"].__version__
    check_support(folder, "transformers", version, _FIRST_RELEASE, _BEYOND_THE_LAST, trainer, _RELIED_ON)
    from harness.integrations.trainers.transformers.training import AttachedTraining

    with AttachedTraining(trainer, folder) as training:
        call.arguments["resume_from_checkpoint"] = training.resume_path(call.arguments.get("resume_from_checkpoint"))
        return train(*call.args, **call.kwargs)


def _log(log: Callable[..., None], trainer: Any, logs: dict[str, Any], *arguments: Any, **options: Any) -> None:
    sums_up_the_training = "total_flos" in logs  # A callback may take that key out.
    log(trainer, logs, *arguments, **options)
    if sums_up_the_training:
        return
    prefixes = {name.removesuffix("_runtime") for name in logs if name.endswith("_runtime")}
    is_an_evaluation = "loss" not in logs and (prefixes or any(name.startswith("eval_") for name in logs))
    det_callback = det_callback_of(trainer)
    metrics = without_times(det_callback.filtered(logs) if det_callback else logs)
    if trainer.is_in_train and History.current is not None and History.current.owner is trainer:
        History.current.add("validation" if is_an_evaluation else "training", metrics)
    elif is_an_evaluation and trainer.is_world_process_zero() and folder_to_attach_to(det_callback is not None):
        report_outside_training(metrics, is_a_test=not any(name.startswith("eval_") for name in logs))


def without_times(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not _TIMES.fullmatch(name)}
