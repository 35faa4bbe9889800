"""Carries a copy of a model's weights, such as an average, from the form that one tool keeps it in to another's.

A copy may be a state dict under any prefix or a list in the parameters' order, with counters and settings beside it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.checkpoint.foreign.kinds import Kind, kind_named
from harness.checkpoint.format.lazy_tensor import AnyTensor, loaded
from harness.checkpoint.restore.renaming import Renaming, renamings, without_module, without_wrapper_prefixes
from harness.checkpoint.state.models import shape_of
from harness.checkpoint.state.names import by_bare_name
from harness.text import abbreviate

_COUNTER = re.compile(r"((n|num|optimization|global|cur|ema)_?)?(updates?|steps?|averaged|count|counter|iters?|n|t)")


class NoFit(Exception):
    """Saved state cannot be given to a live part. The message is a clause that says why."""


@dataclass(frozen=True)
class ModelLayout:
    """What a model tells about the copies of its weights."""

    orders: list[dict[str, Any]]  # each set of its tensors that a list may stand for
    untrained: dict[str, Any]  # the saved values of its buffers and frozen parameters, which a copy may leave out
    dotless: dict[str, str]  # a buffer's name cannot have dots, so some copies drop them

    @staticmethod
    def of(model: torch.nn.Module, saved: Mapping[str, Any]) -> "ModelLayout":
        state = by_bare_name(model, model.state_dict().items())
        parameters = by_bare_name(model, model.named_parameters())
        trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        untrained = {name: saved[name] for name in state if name in saved and name not in trained}
        return ModelLayout([trained, parameters, state], untrained, {name.replace(".", ""): name for name in state})


def weights_in(tree: Any) -> dict[str, Any]:
    """Return the tensors in the tree that are no scalars, by their dotted paths."""
    return _weights_among(_flattened(tree, ()))


def converted(saved: Any, live: Any, models: Sequence[ModelLayout]) -> Any:
    """Return the saved copy in the form of the live state, or raise NoFit."""
    if _has_same_form(saved, live):
        return saved
    theirs, ours = _flattened(saved, models), _flattened(live, models)
    their_weights, our_weights = _weights_among(theirs), _weights_among(ours)
    renaming = max(renamings(their_weights, our_weights), key=lambda each: (each.score, _is_average(each.saved_prefix)))
    values = {new: theirs[old] for old, new in renaming.names.items() if shape_of(theirs[old]) == shape_of(ours[new])}
    if not values:
        raise NoFit("its tensors have other names or shapes")
    untrained = {without_module(name): value for model in models for name, value in model.untrained.items()}
    spare = {_inner(name, renaming.saved_prefix): value for name, value in theirs.items() if name not in their_weights}
    for name in ours.keys() - values.keys():
        inner = _inner(name, renaming.live_prefix)
        source = spare if inner in spare else untrained
        if inner in source and (shape_of(source[inner]) or []) == (shape_of(ours[name]) or []):
            values[name] = source[inner]
            spare.pop(inner, None)
    if lacking := [name for name in our_weights if name not in values]:
        raise NoFit(f"it lacks {abbreviate(lacking)}, or has another shape there")
    if surplus := [name for name in their_weights if not _is_accounted_for(name, renaming, untrained)]:
        raise NoFit(f"the trial has no place for its {abbreviate(surplus)}")
    values |= _counters({name: value for name, value in ours.items() if name not in values}, spare)
    return _mapped(live, models, lambda name, own: _like(own, values[name]) if name in values else own)


def _has_same_form(saved: Any, live: Any) -> bool:
    if not (isinstance(saved, Mapping) and isinstance(live, Mapping) and saved.keys() == live.keys()):
        return False
    theirs = weights_in(saved)
    return all(shape_of(theirs.get(name)) == shape_of(tensor) for name, tensor in weights_in(live).items())


def _is_accounted_for(name: str, renaming: Renaming, untrained: Mapping[str, Any]) -> bool:
    """Return whether a saved tensor is used, or may be dropped: as a buffer, or as a weight that is not averaged."""
    if name in renaming.names:
        return True
    if renaming.covers(name):
        return _inner(name, renaming.saved_prefix) in untrained
    return _is_average(renaming.saved_prefix) and not _is_average(name)


def _counters(unpaired: Mapping[str, Any], spare: Mapping[str, Any]) -> dict[str, Any]:
    """Pair a count of updates that goes by another name. Left at 0, it would make the copy start over."""
    zeros = [name for name, value in unpaired.items() if _is_a_zero_count(value)]
    counts = [value for name, value in spare.items() if _is_a_counter(name) and value is not None]
    if len(zeros) == len(counts) == 1 and _is_a_counter(zeros[0]):
        return {zeros[0]: counts[0]}
    if zeros:
        raise NoFit(f"it has no value for {abbreviate(zeros)}")
    return {}


def _is_a_counter(name: str) -> bool:
    return _COUNTER.fullmatch(name.rpartition(".")[2].strip("_")) is not None


def _is_a_zero_count(value: Any) -> bool:
    return isinstance(value, int | torch.Tensor) and not value


def _is_average(name: str) -> bool:
    return kind_named(name) is Kind.AVERAGE


def _inner(name: str, prefix: str) -> str:
    return without_module(without_wrapper_prefixes(name).removeprefix(prefix))


def _like(live: Any, saved: Any) -> Any:
    if not isinstance(live, torch.Tensor):
        return loaded(saved).item() if isinstance(saved, AnyTensor) else saved
    if isinstance(saved, AnyTensor):
        return saved if saved.dtype == live.dtype else loaded(saved).to(live.device, live.dtype)
    return live if saved is None else torch.tensor(saved, dtype=live.dtype, device=live.device)


def _weights_among(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {name: leaf for name, leaf in leaves.items() if shape_of(leaf)}


def _flattened(tree: Any, models: Sequence[ModelLayout]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    _mapped(tree, models, leaves.setdefault)
    return leaves


def _mapped(tree: Any, models: Sequence[ModelLayout], convert: Callable[[str, Any], Any], path: str = "") -> Any:
    """Return the tree with each leaf converted. A leaf's path is in the model's own names wherever it tells them."""

    def child(name: object, value: Any) -> Any:
        name = next((model.dotless[name] for model in models if name in model.dotless), name)
        return _mapped(value, models, convert, f"{path}.{name}" if path else str(name))

    if isinstance(tree, Mapping):
        return {key: child(str(key), value) for key, value in tree.items()}
    if type(tree) in (list, tuple) and any(isinstance(item, AnyTensor | Mapping | list) for item in tree):
        shapes = list(map(shape_of, tree))
        orders = (order for model in models for order in model.orders if list(map(shape_of, order.values())) == shapes)
        return type(tree)(map(child, next(orders, map(str, range(len(tree)))), tree))
    return convert(path, tree)
