"""Wraps `Trainer.fit` as Lightning is imported. The rest is loaded once training begins."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from harness.integrations.attachment.reporting.report import report_outside_training
from harness.integrations.attachment.reporting.report_log import ReportLog
from harness.integrations.trainers.patching import check_support, folder_to_attach_to, wrap_for_good

_FIRST_RELEASE, _BEYOND_THE_LAST = (2, 5), (3,)
_OF_THE_EPOCH_LOOP = ("advance", "_should_accumulate", "_results", "_batches_that_stepped", "val_loop.setup_data")
_RELIED_ON = (
    *("_validate_impl", "_test_impl"),
    *("_run_stage", "_checkpoint_connector._restore_modules_and_callbacks", "_logger_connector._first_loop_iter"),
    *(
        "_checkpoint_connector.restore_training_state",
        "_logger_connector.on_batch_end",
        "fit_loop._restarting",
        "fit_loop._skip_backward",
    ),
    *("fit_loop._load_combined_loader_states", "fit_loop._data_fetcher", "fit_loop._last_train_dl_reload_epoch"),
    *(f"fit_loop.epoch_loop.{name}" for name in _OF_THE_EPOCH_LOOP),
)


def install(package: ModuleType) -> None:
    connector = importlib.import_module(f"{package.__name__}.trainer.connectors.logger_connector")._LoggerConnector
    wrap_for_good(package.Trainer, "_fit_impl", _fit)  # Unlike `fit`, it runs in each rank that Lightning launches.
    wrap_for_good(connector, "log_eval_end_metrics", _log_evaluation)
    # Our job has one task on each node, and requeues itself. Lightning would count on a task for each rank.
    slurm = importlib.import_module(f"{package.__name__}.plugins.environments").SLURMEnvironment
    slurm.detect = staticmethod(lambda: False)


def _fit(fit: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
    if is_tuning or (folder := folder_to_attach_to()) is None:
        return fit(trainer, *arguments, **options)
    package = importlib.import_module(fit.__module__.partition(".trainer.")[0])
    library = package.__name__.partition(".")[0].replace("_", "-")
    check_support(folder, library, package.__version__, _FIRST_RELEASE, _BEYOND_THE_LAST, trainer, _RELIED_ON)
    from harness.integrations.trainers.lightning.fitting import AttachedFit

    with AttachedFit(trainer, folder, package) as attached:
        result = fit(trainer, *arguments, **options)
        given = inspect.signature(fit).bind(trainer, *arguments, **options).arguments
        attached.score_if_asked(given["model"], given.get("val_dataloaders"), given.get("datamodule"))
    return result


def _log_evaluation(log: Callable[..., None], connector: Any, metrics: Mapping[str, Any]) -> None:
    trainer = connector.trainer
    if ReportLog.current is not None and ReportLog.current.owner is trainer:
        if not trainer.sanity_checking:
            ReportLog.current.add("validation", metrics)
    elif trainer.state.fn != "fit" and metrics and trainer.is_global_zero and folder_to_attach_to():
        report_outside_training(metrics, is_a_test=trainer.testing)
    log(connector, metrics)
