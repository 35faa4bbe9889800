"""Which saved model, optimizer or scheduler belongs to which live one."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.hook_view import EXTRAS, LIST_KEYS
from harness.checkpoint.matching.renaming import Renaming, renamings, unwrapped, without_module
from harness.checkpoint.parts.optimizers import OptimizerState, has_torchs_shape, parameter_keys, rekeyed
from harness.checkpoint.saved import SavedState
from harness.checkpoint.state_map import StateMap
from harness.checkpoint.upgrades import SINGULAR_KEYS

_AVERAGED = re.compile(r"(^|[._])(ema|swa|avg|averaged?|teacher|target)($|[._])", re.IGNORECASE)


def under_live_names(saved: SavedState, state: StateMap, attributes: Mapping[str, str]) -> dict[str, Any]:
    """`saved.parts` as the live trial would have saved them. `attributes` says what the trial calls each part."""
    for kind in saved.single_kinds:
        if (count := len(state.of_kind(kind))) > 1:
            raise CheckpointError(
                f"{saved.path} has one {SINGULAR_KEYS[kind]}, and the trial wraps {count} {kind.replace('_', ' ')}. "
                f"Wrap one, or save them as a list under {LIST_KEYS[kind]}."
            )
    return _Pairing(saved, state, attributes).result()


class _Pairing:
    def __init__(self, saved: SavedState, state: StateMap, attributes: Mapping[str, str]) -> None:
        self._saved = saved
        self._state = state
        self._attributes = attributes
        self._left = dict(saved.parts)
        self._paired: dict[str, Any] = {}
        self._source_of: dict[str, str] = {}
        self._parameter_names: dict[str, dict[str, str]] = {}  # for each live model, from saved to full live name

    def result(self) -> dict[str, Any]:
        self._pair_objects()
        for name, part in self._state.of_kind("models").items():
            self._pair_model(name, part.capture())
        self._pair_leftover_weights()
        for name, part in self._state.of_kind("optimizers").items():
            assert isinstance(part, OptimizerState)
            self._pair_optimizer(name, part)
        for name in self._state.of_kind("lr_schedulers"):
            self._pair_scheduler(name)
        extras = self._left.pop(EXTRAS, {})
        # Under the saver's names, so that none is taken for a live part that found no partner.
        left = {f'"{self._saved.labels[n]}"' if n in self._saved.labels else n: v for n, v in self._left.items()}
        return left | {f'"{key}"': value for key, value in extras.items()} | self._paired

    def _candidates(self, live_name: str) -> list[str]:
        kind = live_name.partition("/")[0]
        names = [name for name in self._left if name.startswith(f"{kind}/")]
        return [name for name in names if name in self._saved.labels or name == live_name]

    def _is_namesake(self, live_name: str, *labels: str) -> bool:
        attribute = self._attributes.get(live_name)
        return any(attribute in (label, label.removesuffix("_state_dict"), *label.split(".")) for label in labels)

    def _affinity(self, live_name: str, source: str) -> tuple[bool, bool, bool]:
        """Whether it has the trial's own name for it, is named after its model, and is saved in its model's place."""
        labels = self._saved.labels
        model = self._source_of.get(f"models/{live_name.partition('/')[2]}")
        in_use = [name for name in self._saved.of_kind("models") if name in self._source_of.values()]
        label = labels.get(source, "")
        is_named_after = model in labels and labels[model] in label
        is_in_place = model in in_use and source.endswith(f"/{in_use.index(model)}")
        return self._is_namesake(live_name, label), is_named_after, is_in_place

    def _take(self, live_name: str, source: str) -> Any:
        self._source_of[live_name] = source
        if len(self._saved.of_kind(source.partition("/")[0])) > 1 and source in self._saved.labels:
            self._saved.notes.append(f'{live_name} is restored from "{self._saved.labels[source]}" ({source}).')
        return self._left.pop(source)

    def _pair_objects(self) -> None:
        """What `wrap_state` took is found by its name."""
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

    def _pair_model(self, name: str, live: Mapping[str, Any]) -> None:
        options = [(source, way) for source in self._candidates(name) for way in renamings(self._left[source], live)]

        def merit(option: tuple[str, Renaming]) -> tuple[int, bool, bool]:
            labels = self._saved.labels.get(option[0], ""), option[1].saved_prefix
            return option[1].score, self._is_namesake(name, *labels), not any(map(_AVERAGED.search, labels))

        if not options:
            return
        source, way = max(options, key=merit)
        if not way.score and source in self._source_of.values():
            return  # what another model left over is nothing to this one
        weights = self._take(name, source)
        # What lies under the prefix and has no partner is kept, to be listed as a mismatch.
        self._paired[name] = {way.names.get(key, key): value for key, value in weights.items() if way.covers(key)}
        if rest := {key: value for key, value in weights.items() if not way.covers(key)}:
            self._left[source] = rest
        if example := next(((old, new) for old, new in way.names.items() if old != new), None):
            self._saved.notes.append(f"The names of {name} are adapted, as from {example[0]} to {example[1]}.")
        self._parameter_names[name] = {
            spelling: f"{name}/{new}"
            for old, new in way.names.items()
            for spelling in (without_module(unwrapped(old).removeprefix(way.saved_prefix)), f"{source}/{old}", old)
        }

    def _pair_leftover_weights(self) -> None:
        for name, source in self._source_of.items():
            rest = self._left.pop(source, {})
            if not self._saved.model_holds_others:
                self._paired[name] = rest | self._paired[name]
                continue
            for key, value in rest.items():
                child, _, inner = key.partition(".")
                target = f"objects/{child}" if f"objects/{child}" in self._state.parts else f'"{child}"'
                self._paired.setdefault(target, {})[inner] = value

    def _pair_optimizer(self, name: str, part: OptimizerState) -> None:
        model = name.replace("optimizers", "models")
        named = {source: self._with_live_names(self._left[source], model) for source in self._candidates(name)}

        def merit(source: str) -> tuple[bool, ...]:
            return part.fits(named[source]), *self._affinity(name, source)

        if named:
            source = max(named, key=merit)
            self._take(name, source)
            self._paired[name] = named[source]

    def _with_live_names(self, optimizer: Any, likeliest_model: str) -> Any:
        if not has_torchs_shape(optimizer):
            return optimizer
        known = {old: new for names in self._parameter_names.values() for old, new in names.items()}
        known |= self._parameter_names.get(likeliest_model, {})

        def live_name(key: Any) -> Any:
            return known.get(key) or known.get(without_module(unwrapped(key)), key) if isinstance(key, str) else key

        groups, keys = optimizer["param_groups"], parameter_keys(optimizer)
        # Since torch 2.6 a group may list its parameters' names, which is safer than their order.
        listed = [live_name(key) for group in groups for key in group.get("param_names", ())]
        use_listed = len(listed) == len(keys) and set(listed) <= set(known.values())
        return rekeyed(optimizer, listed if use_listed else [live_name(key) for key in keys])

    def _pair_scheduler(self, name: str) -> None:
        if candidates := self._candidates(name):
            self._paired[name] = self._take(name, max(candidates, key=functools.partial(self._affinity, name)))
