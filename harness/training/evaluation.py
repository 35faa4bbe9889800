"""Runs one validation, and leaves the training generators and the models' modes as it found them."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from harness.config.sections.searcher import Searcher
from harness.errors import HarnessError, nearest
from harness.protocol.events import SCORES, ScriptReported
from harness.protocol.supervision.exits import ANOTHER_RANK_FAILED
from harness.ranks import Ranks
from harness.seeds import derive_seed
from harness.text import one_line
from harness.training.backends.single import NULL_CONTEXT
from harness.training.callbacks import overrides
from harness.training.data.loaders import CountedBatch, Loaders
from harness.training.live_trial import LiveTrial
from harness.training.metrics import BatchSize, all_on_host, detach_metrics, on_host, reduce_validation, reportable
from harness.training.reporting.attempt import Attempt
from trial_api import PyTorchTrial, TrialError
from trial_api._runtime import merge_metrics

_Value = TypeVar("_Value")


def validate(
    live: LiveTrial, loaders: Loaders, batches_trained: int, on_batch: Callable[[], None], most_batches: int | None
) -> dict[str, Any]:
    """Return the metrics, which are the same on every rank. This is a collective."""
    seed = derive_seed(live.run.seed, "validation", batches_trained)
    own_seed = derive_seed(seed, "rank", live.ranks.rank) if live.ranks.rank else seed
    with live.rng.preserved(own_seed), torch.no_grad(), live.backend.validating(), loaders.validation() as loader:
        live.context.reset_reducers()
        with live.optimizer_modes.validating(), _eval_mode(live.run.models, live.run.objects.values()):
            live.callbacks.call("on_validation_start")
            if overrides(live.trial, PyTorchTrial, "evaluate_batch"):
                share = functools.partial(loaders.validation_share, loader, seed)
                metrics = _evaluate_batches(live, lambda: itertools.islice(share(), most_batches), on_batch)
            else:
                metrics = _evaluate_full_dataset(live, loader)
            metrics = merge_metrics([metrics, on_host(live.context.reduce_metrics(for_training=False))])
            with live.backend.evaluating_unevenly():
                live.callbacks.call("on_validation_end", metrics)
        live.context.reset_reducers()
    return metrics


def score(live: LiveTrial, loaders: Loaders, attempt: Attempt, batches_trained: int, split: str) -> None:
    """Validate on that split of the data, and report the result to `harness evaluate`. This is a collective."""
    if split != "validation":
        with live.rng.preserved(derive_seed(live.run.seed, "split", split)):
            loaders.validate_on(live.trial, live.run, split)
    metrics = validate(live, loaders, batches_trained, attempt.heartbeat.beat, most_batches=None)
    attempt.emit(ScriptReported(SCORES, batches_trained, reportable(metrics), is_first=True))


def searcher_metric(metrics: dict[str, Any], searcher: Searcher, experiment_id: int) -> float:
    if (name := searcher.metric) not in metrics:
        meant = nearest(name, map(str, metrics), cutoff=0) or "NAME"
        raise TrialError(
            f"{searcher.missing_metric_prefix} validation gives only {list(metrics)}. To go on with one of those: "
            f"harness experiment continue {experiment_id} --config searcher.metric={one_line(meant)}"
        )
    value = reportable(metrics[name])
    if not isinstance(value, int | float):
        raise TrialError(f"{searcher.missing_metric_prefix} validation gives {metrics[name]!r}. It must be one number.")
    return value


def _evaluate_batches(
    live: LiveTrial, share: Callable[[], Iterable[Any]], on_batch: Callable[[], None]
) -> dict[str, Any]:
    parameters = inspect.signature(live.trial.evaluate_batch).parameters
    takes_index = "batch_idx" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    live.callbacks.call("on_validation_epoch_start")
    outputs, sizes, batches = [], [], share()
    with live.backend.evaluating_unevenly():
        for batch_idx, counted in enumerate(batches):
            batch, fetched = counted if isinstance(counted, CountedBatch) else (counted, None)
            sizes.append(_size_of(batch, fetched, live.trial))
            arguments = {"batch": live.place_batch(batch)}
            if takes_index:
                arguments["batch_idx"] = batch_idx
            with live.run.precision.autocast():
                outputs.append(detach_metrics(live.trial.evaluate_batch(**arguments), "evaluate_batch"))
            live.backend.mark_step()
            on_batch()
    outputs = all_on_host(outputs)
    if outputs or live.ranks.size > 1:
        live.callbacks.call("on_validation_epoch_end", outputs)
    return reduce_validation(outputs, sizes, live.trial.evaluation_reducer(), live.ranks)


def _size_of(batch: Any, fetched: int | None, trial: PyTorchTrial) -> BatchSize:
    if overrides(trial, PyTorchTrial, "get_batch_length"):
        return BatchSize(None, int(trial.get_batch_length(batch)))
    try:
        return BatchSize(fetched, trial.get_batch_length(batch))
    except TypeError:
        return BatchSize(fetched, None)


def _evaluate_full_dataset(live: LiveTrial, loader: Iterable[Any]) -> dict[str, Any]:
    def evaluate() -> dict[str, Any]:
        with live.run.precision.autocast():
            result = live.trial.evaluate_full_dataset(data_loader=loader)
        return detach_metrics(result, "evaluate_full_dataset")

    return from_rank_0(live.ranks, lambda: on_host(evaluate()), all_within=live.backend.evaluating_unevenly())


def from_rank_0(
    ranks: Ranks, compute: Callable[[], _Value], all_within: contextlib.AbstractContextManager[Any] = NULL_CONTEXT
) -> _Value:
    """Compute a value on rank 0 for all. If that raises, the others raise too, so that all can take part in a save."""
    results, failure = [], None
    with all_within:  # Leaving it may be a collective, so the exception must not cut that short.
        try:
            results = [compute()] if ranks.rank == 0 else []
        except Exception as error:
            failure = error
    if not (results := ranks.broadcast(results)):
        raise failure or HarnessError(ANOTHER_RANK_FAILED)
    return results[0]


@contextlib.contextmanager
def _eval_mode(models: Sequence[torch.nn.Module], objects: Iterable[Any]) -> Iterator[None]:
    modules = [thing for thing in (*models, *objects) if isinstance(thing, torch.nn.Module)]
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    training = [model for model in models if model.training]
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for model in training:
            model.train()  # a model's own `train` may do more than set flags
        for layer, mode in modes:
            layer.training = mode
