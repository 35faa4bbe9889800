"""Which saved model, optimizer or scheduler belongs to which live one."""

import functools
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.foreign.kinds import Kind, kind_named, words_of
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.huggingface.reading import fit_to_live_models
from harness.checkpoint.restore.normalize import SINGULAR_KEYS
from harness.checkpoint.restore.renaming import (
    Renaming,
    averages_among,
    is_a_copy,
    renamings,
    without_module,
    without_wrapper_prefixes,
)
from harness.checkpoint.restore.unused_state import kind_of
from harness.checkpoint.state.hook_view import EXTRAS, LIST_KEYS
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.names import by_bare_name
from harness.checkpoint.state.objects import ObjectState
from harness.checkpoint.state.optimizers import OptimizerState, has_torchs_shape, parameter_keys, rekeyed
from harness.checkpoint.state.part import Part
from harness.checkpoint.state.state_map import StateMap

_OF_SHARDS = {"shard", "shards", "sharded", "rank", "ranks", "partition", "partitions"}
_PERFECT_FIT = 2  # a renaming's score for each live tensor


def under_live_names(saved: SavedState, state: StateMap, attributes: Mapping[str, str]) -> dict[str, Any]:
    """Return `saved.parts` as the live trial would have saved them. `attributes` has its name for each part."""
    for kind in saved.single_kinds:
        if (count := len(state.of_kind(kind))) > 1:
            raise CheckpointError(
                f"{saved.path} has one {SINGULAR_KEYS[kind]}, and the trial wraps {count} {kind.replace('_', ' ')}. "
                f"Wrap one, or save them as a list under {LIST_KEYS[kind]}."
            )
    fit_to_live_models(saved, [each.model for each in state.parts.values() if isinstance(each, ModelWeights)])
    return _Pairing(saved, state, attributes).result()


def _distinct_part(label: str, among: Iterable[str]) -> str:
    """Return what tells a label from the others, as `g` tells `netG` from `netD`."""
    labels = [each.lower() for each in among]
    start, end = (os.path.commonprefix([each[::way] for each in labels])[::way] for way in (1, -1))  # noqa: RUF071
    return label.lower().removeprefix(start).removesuffix(end).strip("._")


class _Pairing:
    def __init__(self, saved: SavedState, state: StateMap, attributes: Mapping[str, str]) -> None:
        self._saved = saved
        self._state = state
        self._attributes = attributes
        self._left = dict(saved.parts)
        self._paired: dict[str, Any] = {}
        self._source_of: dict[str, str] = {}
        self._model_of: dict[str, str] = {}  # for each live optimizer and scheduler
        self._reordered: set[str] = set()
        self._parameter_names: dict[str, dict[str, str]] = {}  # for each live model, from saved to full live name

    def result(self) -> dict[str, Any]:
        self._pair_objects()
        self._rename_wrapped_modules()
        self._pair_models()
        self._pair_leftover_weights()
        live = self._state.of_kind("optimizers")
        optimizers = {name: part for name, part in live.items() if isinstance(part, OptimizerState)}
        for name, part in optimizers.items():
            self._pair_optimizer(name, part)
        for name, scheduler in self._state.of_kind("lr_schedulers").items():
            self._pair_scheduler(name, scheduler, optimizers)
        extras = self._left.pop(EXTRAS, {})
        # Under the saver's names, so that none is taken for a live part that found no partner.
        left = {self._savers_name(name): value for name, value in self._left.items()}
        return left | {f'"{key}"': value for key, value in extras.items()} | self._paired

    def _savers_name(self, name: str) -> str:
        labels = self._saved.labels
        if name not in labels:
            return name
        in_one_list = [other for other, label in labels.items() if label == labels[name]]
        return f'"{labels[name]}.{in_one_list.index(name)}"' if len(in_one_list) > 1 else f'"{labels[name]}"'

    @functools.cached_property
    def _trained(self) -> set[str]:
        """Return the live models that an optimizer steps."""
        optimizers = [part for part in self._state.of_kind("optimizers").values() if isinstance(part, OptimizerState)]
        return {"/".join(key.split("/")[:2]) for part in optimizers for keys in part.names_by_group() for key in keys}

    def _candidates(self, live_name: str) -> list[str]:
        kind = live_name.partition("/")[0]
        names = [name for name in self._left if name.startswith(f"{kind}/")]
        return [name for name in names if name in self._saved.labels or name == live_name]

    def _is_namesake(self, live_name: str, *labels: str) -> bool:
        attribute = self._attributes.get(live_name)
        return any(attribute in (label, label.removesuffix("_state_dict"), *label.split(".")) for label in labels)

    def _affinity(self, live_name: str, source: str, owner: str | None) -> tuple[bool, bool, bool]:
        """Return whether `source` has the part's own name, is named after its model, and has its owner's index.

        An optimizer's owner is its model, and a scheduler's is its optimizer.
        """
        label = self._saved.labels.get(source, "")
        model = self._source_of.get(self._model_of.get(live_name, ""), "")
        owner_kind = (owner or "").partition("/")[0]
        owners = [name for name in self._saved.of_kind(owner_kind) if name in self._source_of.values()]
        saved_owner = self._source_of.get(owner or "")
        is_in_place = saved_owner in owners and source.endswith(f"/{owners.index(saved_owner)}")
        return self._is_namesake(live_name, label), self._is_named_after(source, model), is_in_place

    def _is_named_after(self, source: str, model: str) -> bool:
        labels, kind = self._saved.labels, source.partition("/")[0]
        if source not in labels or model not in labels:
            return False
        models = [labels[name] for name in self._source_of.values() if name.startswith("models/") and name in labels]
        its_own = _distinct_part(
            labels[source], (label for name, label in labels.items() if name.startswith(f"{kind}/"))
        )
        shorter, longer = sorted((its_own, _distinct_part(labels[model], models)), key=len)
        return labels[model] in labels[source] or (bool(shorter) and longer.startswith(shorter))

    def _choose(self, live_name: str, sources: Iterable[str], merit: Callable[[str], tuple[bool, ...]]) -> str:
        """Return the best source. Its last merit is its order, which is only a guess where the saver gave names."""
        best, *others = sorted(sources, key=merit, reverse=True)
        labels = self._saved.labels
        if any(merit(each)[:-1] == merit(best)[:-1] and labels.get(each) != labels.get(best) for each in others):
            self._saved.notes.append(
                f"Several saved entries fit {live_name}, so the order decides. "
                "To choose, give the trial's attribute the name that the entry has."
            )
        return best

    def _take(self, live_name: str, source: str) -> Any:
        self._source_of[live_name] = source
        if len(self._saved.of_kind(source.partition("/")[0])) > 1 and source in self._saved.labels:
            self._saved.notes.append(f'{live_name} is restored from "{self._saved.labels[source]}" ({source}).')
        return self._left.pop(source)

    def _pair_objects(self) -> None:
        """Pair by name what the trial gave to `wrap_state`."""
        labels, extras = self._saved.labels, dict(self._left.get(EXTRAS, {}))
        for name in self._state.of_kind("objects").keys() - self._left.keys():
            wanted = name.partition("/")[2]
            for key in (wanted, f"{wanted}_state_dict"):
                pieces = [part for part in self._left if f"{labels.get(part)}.".startswith(f"{key}.")]
                if key in self._saved.wholes or pieces or key in extras:
                    values = [self._left.pop(part) for part in pieces]
                    self._paired[name] = self._saved.wholes.get(key, values[0] if values else extras.get(key))
                    extras = {other: v for other, v in extras.items() if not f"{other}.".startswith(f"{key}.")}
                    break
        self._left[EXTRAS] = extras

    def _rename_wrapped_modules(self) -> None:
        for name, part in self._state.of_kind("objects").items():
            module = part.thing if isinstance(part, ObjectState) else None
            weights = self._paired.get(name, self._left.get(name))
            if isinstance(module, torch.nn.Module) and isinstance(weights, Mapping):
                live = by_bare_name(module, module.state_dict().items())
                renaming = max(renamings(weights, live), key=lambda each: each.score)
                self._paired[name] = {renaming.names.get(key, key): value for key, value in weights.items()}

    def _pair_models(self) -> None:
        """Pair the models, best fit first, so that none takes what suits another better."""
        unpaired = {name: part.capture() for name, part in self._state.of_kind("models").items()}

        def merit(option: tuple[str, str, Renaming]) -> tuple[float, bool, bool, bool]:
            name, source, renaming = option
            labels = self._saved.labels.get(source, ""), renaming.saved_prefix
            are_alike = any(map(is_a_copy, labels)) == is_a_copy(self._attributes.get(name, ""))
            fit = renaming.score / (len(unpaired[name]) or 1)
            return fit, are_alike, self._is_namesake(name, *labels), name in self._trained

        def is_plausible(option: tuple[str, str, Renaming]) -> bool:
            """Accept a poor fit so that its mismatches get listed, unless the entry is only a spare copy."""
            fit, are_alike, *_ = merit(option)
            is_forced = not self._source_of or option[1] not in self._saved.labels
            return is_forced or fit == _PERFECT_FIT or (fit > 0 and are_alike)

        while options := [
            (name, source, renaming)
            for name, live in unpaired.items()
            for source in self._candidates(name)
            for renaming in renamings(self._left[source], live)
            if is_plausible((name, source, renaming))
            and (name in self._trained or not self._is_a_leftover(name, source, renaming))
        ]:
            name, source, renaming = max(options, key=merit)
            self._pair_model(name, source, renaming, list(unpaired.pop(name)))

    def _is_a_leftover(self, name: str, source: str, renaming: Renaming) -> bool:
        """Return whether an untrained model should wait for the rules for leftovers, which know an average's forms."""
        labels, models = self._saved.labels, self._saved.of_kind("models")
        if source not in labels or len(self._state.of_kind("models")) == 1:
            return False
        live = kind_named(self._attributes.get(name, ""))
        saved = kind_of(f"{labels[source]}.{renaming.saved_prefix}", models[source])
        averages = [other for other in models if kind_of(labels.get(other, ""), models[other]) is Kind.AVERAGE]
        if saved is Kind.SNAPSHOT and live is None:
            return bool(averages)
        count = len(self._state.parts[name].capture())
        is_a_plain_copy = renaming.score == _PERFECT_FIT * count and len(models[source]) == count
        if averages == [source] and is_a_plain_copy and live is not Kind.SNAPSHOT:
            return False
        return live is Kind.AVERAGE or (saved is Kind.AVERAGE and bool(self._source_of or self._trained))

    def _pair_model(self, name: str, source: str, renaming: Renaming, live_order: list[str]) -> None:
        weights = self._take(name, source)
        # What lies under the prefix and has no partner is kept, to be listed as a mismatch.
        self._paired[name] = {
            renaming.names.get(key, key): value for key, value in weights.items() if renaming.covers(key)
        }
        if rest := {key: value for key, value in weights.items() if not renaming.covers(key)}:
            self._left[source] = rest
        if example := next(((old, new) for old, new in renaming.names.items() if old != new), None):
            self._saved.notes.append(f"The names of {name} are adapted, as from {example[0]} to {example[1]}.")
        saved_order = [renaming.names[key] for key in weights if key in renaming.names]
        # Only a module's own state dict keeps the order of its layers.
        if isinstance(weights, OrderedDict) and len(saved_order) == len(live_order) and saved_order != live_order:
            self._reordered.add(name)
        self._parameter_names[name] = {
            spelling: f"{name}/{new}"
            for old, new in renaming.names.items()
            for spelling in (
                without_module(without_wrapper_prefixes(old).removeprefix(renaming.saved_prefix)),
                f"{source}/{old}",
                old,
            )
        }

    def _pair_leftover_weights(self) -> None:
        for name, source in self._source_of.items():
            rest = self._left.pop(source, {})
            if not self._saved.model_holds_others:
                self._paired[name], rest = rest | self._paired[name], {}
            averages = averages_among(self._paired[name], self._state.parts[name].capture())
            rest |= {new: self._paired[name].pop(old) for old, new in averages.items()}
            for key, value in rest.items():
                child, _, inner = key.partition(".")
                target = f"objects/{child}" if f"objects/{child}" in self._state.parts else f'"{child}"'
                self._paired.setdefault(target, {})[inner] = value

    def _pair_optimizer(self, name: str, part: OptimizerState) -> None:
        owners = Counter("/".join(key.split("/")[:2]) for group in part.names_by_group() for key in group)
        model = self._model_of[name] = max(owners, key=owners.__getitem__, default="")
        candidates = self._candidates(name)
        shards = [each for each in candidates if words_of(self._saved.labels.get(each, "")) & _OF_SHARDS]
        whole = [each for each in candidates if each not in shards or len(shards) == 1]
        named = {source: self._with_live_names(self._left[source], model) for source in whole}

        def merit(source: str) -> tuple[bool, ...]:
            return part.fits(named[source]), *self._affinity(name, source, model)

        if named:
            source = self._choose(name, named, merit)
            self._take(name, source)
            self._paired[name] = paired = named[source]
            if model in self._reordered and has_torchs_shape(paired) and 0 in parameter_keys(paired):
                self._saved.notes.append(
                    f"The layers of {model} were saved in another order, and {name} is paired with them by position. "
                    "Declare them in the saved order, or some may get each other's optimizer state."
                )

    def _with_live_names(self, optimizer: Any, likeliest_model: str) -> Any:
        if not has_torchs_shape(optimizer):
            return optimizer
        known = {old: new for names in self._parameter_names.values() for old, new in names.items()}
        known |= self._parameter_names.get(likeliest_model, {})

        def live_name(key: Any) -> Any:
            return (
                known.get(key) or known.get(without_module(without_wrapper_prefixes(key)), key)
                if isinstance(key, str)
                else key
            )

        groups, keys = optimizer["param_groups"], parameter_keys(optimizer)
        # Since torch 2.6 a group may list its parameters' names, which is safer than their order.
        listed = [live_name(key) for group in groups for key in group.get("param_names", ())]
        use_listed = len(listed) == len(keys) and set(listed) <= set(known.values())
        return rekeyed(optimizer, listed if use_listed else [live_name(key) for key in keys])

    def _pair_scheduler(self, name: str, part: Part, optimizers: Mapping[str, OptimizerState]) -> None:
        assert isinstance(part, ObjectState)
        stepped = getattr(getattr(part.thing, "_scheduler", part.thing), "optimizer", None)
        owner = next((other for other, each in optimizers.items() if each.optimizer is stepped), None)
        self._model_of[name] = self._model_of.get(owner or "", "")

        def merit(source: str) -> tuple[bool, ...]:
            return part.fits(self._left[source]), *self._affinity(name, source, owner)

        if candidates := self._candidates(name):
            self._paired[name] = self._take(name, self._choose(name, candidates, merit))
