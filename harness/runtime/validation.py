"""One validation. It leaves the training generators and the models' modes as it found them."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from harness.errors import nearest
from harness.runtime.callbacks import overrides
from harness.runtime.live_trial import LiveTrial
from harness.runtime.metrics import kept, on_host, reduce_validation, reportable
from harness.seeds import derive_seed
from trial_api import PyTorchTrial, TrialError
from trial_api._reducers import merge_metrics


def validate(live: LiveTrial, loader: Iterable[Any], batches_trained: int) -> dict[str, Any]:
    seed = derive_seed(live.run.seed, "validation", batches_trained)
    with live.rng.preserved(seed), torch.no_grad():
        live.context.reset_reducers()
        with _eval_mode(live.run.models, live.run.objects.values()):
            live.callbacks.call("on_validation_start")
            if overrides(live.trial, PyTorchTrial, "evaluate_batch"):
                metrics = _evaluate_batches(live, loader)
            else:
                with live.run.precision.autocast():
                    result = live.trial.evaluate_full_dataset(data_loader=loader)
                metrics = on_host(kept(result, "evaluate_full_dataset"))
            metrics = merge_metrics([metrics, on_host(live.context.reduce_metrics(for_training=False))])
            live.callbacks.call("on_validation_end", metrics)
        live.context.reset_reducers()
    return metrics


def searcher_metric(metrics: dict[str, Any], name: str, experiment_id: int) -> float:
    if name not in metrics:
        meant = nearest(name, map(str, metrics), cutoff=0) or "NAME"
        raise TrialError(
            f"searcher.metric is {name!r}, but validation gives only {list(metrics)}. To go on with one of those: "
            f"harness experiment continue {experiment_id} --config searcher.metric={meant}"
        )
    value = reportable(metrics[name])
    if not isinstance(value, int | float):
        raise TrialError(f"searcher.metric {name!r} must be one number, but validation gives {metrics[name]!r}.")
    return value


def _evaluate_batches(live: LiveTrial, loader: Iterable[Any]) -> dict[str, Any]:
    parameters = inspect.signature(live.trial.evaluate_batch).parameters
    takes_index = "batch_idx" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    live.callbacks.call("on_validation_epoch_start")
    outputs = []
    for batch_idx, batch in enumerate(loader):
        arguments = {"batch": live.context.to_device(batch) if live.run.moves_batches else batch}
        if takes_index:
            arguments["batch_idx"] = batch_idx
        with live.run.precision.autocast():
            outputs.append(kept(live.trial.evaluate_batch(**arguments), "evaluate_batch"))
    if not outputs:
        raise TrialError("The validation loader yields no batch. Check its dataset, batch size and drop_last.")
    outputs = [on_host(metrics) for metrics in outputs]
    live.callbacks.call("on_validation_epoch_end", outputs)
    return reduce_validation(outputs, live.trial.evaluation_reducer())


@contextlib.contextmanager
def _eval_mode(models: Sequence[torch.nn.Module], objects: Iterable[Any]) -> Iterator[None]:
    modules = [thing for thing in (*models, *objects) if isinstance(thing, torch.nn.Module)]
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    training = [model for model in models if model.training]
    for model in models:
        model.eval()
    yield
    for model in training:
        model.train()  # a model's own `train` may do more than set flags
    for layer, mode in modes:
        layer.training = mode
