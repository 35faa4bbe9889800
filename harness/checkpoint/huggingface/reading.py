"""Gives the weights in the libraries' files the names and shapes that the live model has."""

import collections
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.lazy_tensor import AnyTensor, Piece, StoredTensor, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.huggingface import live_models
from harness.checkpoint.state.models import ModelWeights, saved_tensors, shape_of

# The same weights give another model if one of these differs.
DECISIVE_SETTINGS = ("base_model_name_or_path", "lora_alpha", "alpha_pattern", "use_rslora")


def fit_to_live_models(saved: SavedState, models: Sequence[Module]) -> None:
    """Rewrite the saved models that one of the libraries has converted. Their tensors stay on disk."""
    if saved.adapter is not None:
        saved.parts["models/0"] = _with_its_base(saved, saved.adapter, models)
    elif saved.manifest is None:
        inner = [module for model in models for _, module in live_models.outermost(model, live_models.is_pretrained)]
        for name, weights in saved.of_kind("models").items():
            for module in inner:
                fit = _fit(weights, live := saved_tensors(module))
                if fit < len(weights) and _fit(new := _converted(weights, module), live) > fit:
                    saved.notes.append(f"{name} is converted from the names in which transformers stores such a model.")
                    saved.parts[name] = new
                    break


def _fit(weights: Mapping[str, Any], live: Mapping[str, torch.Tensor]) -> int:
    return sum(name in live and shape_of(value) == shape_of(live[name]) for name, value in weights.items())


def _with_its_base(saved: SavedState, settings: dict[str, Any], models: Sequence[Module]) -> dict[str, Any]:
    """Return the adapter's weights, together with the frozen ones that the trial has loaded by itself."""
    holders = [
        (model, *found) for model in models for found in live_models.outermost(model, live_models.has_an_adapter)
    ]
    if not holders:
        raise CheckpointError(
            f"{saved.path} holds a PEFT adapter, such as a LoRA adapter, and the trial's model has none. Load the base "
            f"model ({settings.get('base_model_name_or_path') or 'unnamed'}) and give it to peft.get_peft_model."
        )
    model, prefix, holder = max(holders, key=lambda each: any(p.requires_grad for p in each[2].parameters()))
    try:
        own, config = live_models.adapter_names(holder, with_embeddings=False), live_models.adapter_of(holder)[1]
    except ValueError as error:
        raise CheckpointError(f"{saved.path} holds a PEFT adapter, which the model cannot take: {error}.") from None
    tensors = saved_tensors(holder)
    live_name = {live_models.in_pefts_file(name): name for name in tensors} | {new: old for old, new in own.items()}
    adapter = {prefix + live_name[key] if key in live_name else key: v for key, v in saved.parts["models/0"].items()}
    for key in DECISIVE_SETTINGS:
        if key in settings and (now := getattr(config, key, None)) != settings[key]:
            saved.notes.append(f"The adapter's {key} was {settings[key]} and is now {now}.")
    # Whatever is trained has to come from the file. A tied weight follows whichever of its names is there.
    live = saved_tensors(model)
    needed = {id(tensor) for name, tensor in live.items() if tensor.requires_grad or name in adapter}
    needed |= {id(tensors[name]) for name in own}
    saved.notes.append("The checkpoint has only an adapter, so the frozen weights stay as the trial has loaded them.")
    return {name: v for name, v in ModelWeights(model).capture().items() if id(live.get(name)) not in needed} | adapter


def _converted(weights: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """Apply the renamings, splits and merges that `from_pretrained` would. Before release 5 there are none."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
    except ImportError:
        return dict(weights)
    transforms, live = get_model_conversion_mapping(model), saved_tensors(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if each not in converters]
    converted: dict[str, Any] = {}
    sources: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    for key in sorted(weights, key=dot_natural_key):  # so that expert 10 comes after expert 9
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, live)
        if name not in live or not isinstance(weights[key], AnyTensor):
            converted[key] = weights[key]
        elif pattern is None:
            converted[name] = weights[key]
        else:
            sources[name].append((key, pattern))

    for first, keys in sources.items():
        converter = next(each for each in converters if keys[0][1] in each.source_patterns)
        converted |= _Conversion(converter, model, first, [(*each, weights[each[0]]) for each in keys]).results()
    return converted


@dataclass(frozen=True)
class _Conversion:
    """Makes one or more of the model's tensors from one or more saved ones, as when a layer's experts are stacked."""

    converter: Any
    model: Any
    first_name: str
    sources: list[tuple[str, str, AnyTensor]]  # each with its key, and the converter's pattern that the key matches

    def results(self) -> dict[str, AnyTensor]:
        try:
            outlines = self._run(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"))
        except (RuntimeError, ValueError, KeyError):  # They do not fit each other, and the restore lists them.
            return {key: tensor for key, _, tensor in self.sources}
        return {name: self._stored(name, outline) for name, outline in outlines.items()}

    def _stored(self, name: str, outline: torch.Tensor) -> StoredTensor:
        piece = Piece([0] * outline.ndim, outline.shape, lambda: self._run(loaded)[name])
        return StoredTensor(outline.dtype, tuple(outline.shape), [piece])

    def _run(self, load: Callable[[AnyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)  # It collects its inputs.
        for key, pattern, tensor in self.sources:
            converter.add_tensor(self.first_name, key, pattern, load(tensor))
        results = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
