"""Notes in a manifest what a model's folder needs beside its weights, so that an export need not build the trial."""

import copy
import json
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from harness.checkpoint.foreign.trainer_folder import ADAPTER_CONFIG
from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.manifest import PretrainedModel
from harness.checkpoint.huggingface import live_models
from harness.checkpoint.huggingface.live_models import has_an_adapter, is_pretrained
from harness.checkpoint.state.models import saved_tensors

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # BatchNorm learns these although it is frozen.


class Describer:
    """Describes the models at each save. A config hardly changes, so the last description serves where it can."""

    def __init__(self) -> None:
        self._trained: set[int] = set()  # the ids of the weights that have been trained, even if they are frozen again
        self._description: list[PretrainedModel] | None = None

    def describe(
        self, models: Mapping[str, Module], optimizers: Iterable[Optimizer], is_last: bool
    ) -> list[PretrainedModel]:
        """Return an entry for each model of transformers or PEFT inside these, which are keyed by their part's name."""
        if not sys.modules.keys() & {"peft", "transformers.modeling_utils"}:
            return []
        trained = {id(weight) for model in models.values() for weight in model.parameters() if weight.requires_grad}
        trained |= {id(weight) for optimizer in optimizers for weight in getattr(optimizer, "state", ())}
        if is_last or self._description is None or not trained <= self._trained:
            self._trained |= trained
            self._description = list(_entries(models, self._trained))
        return self._description


def _entries(models: Mapping[str, Module], trained: Container[int]) -> Iterator[PretrainedModel]:
    for part, model in models.items():
        for prefix, module in live_models.outermost(model, lambda each: has_an_adapter(each) or is_pretrained(each)):
            try:
                files, names = _adapter(module, trained) if has_an_adapter(module) else _whole_model(module)
                fault = None
            except Exception as error:  # Whatever the library makes of this model, its checkpoint has to be saved.
                files, names, fault = {}, {}, str(error)
            yield PretrainedModel(
                part=part,
                prefix=prefix,
                is_trained=any(id(parameter) in trained for parameter in module.parameters()),
                files=files,
                names=names,
                fault=fault,
            )


def _whole_model(model: Any) -> tuple[dict[str, str], dict[str, str]]:
    config, tensors = copy.deepcopy(model.config), saved_tensors(model)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype_name(model.dtype)
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    pairs = getattr(model, "all_tied_weights_keys", {}).items()
    tied = {name for name, source in pairs if tensors.get(name) is tensors.get(source)}
    return files, {name: name for name in tensors if name not in tied}


def _adapter(holder: Any, trained: Container[int]) -> tuple[dict[str, str], dict[str, str]]:
    settings = live_models.adapter_of(holder)[1].to_dict() | {"inference_mode": True}
    names = live_models.adapter_names(holder, with_embeddings=live_models.has_resized_its_vocabulary(holder))
    # PEFT would leave these out, and the model would come back as another. It loads them all the same.
    tensors = saved_tensors(holder)
    covered = {id(tensors[name]) for name in names}
    for name, tensor in tensors.items():
        if id(tensor) not in covered and (id(tensor) in trained or name.endswith(_STATISTICS)):
            names[name] = live_models.in_pefts_file(name)
    return {ADAPTER_CONFIG: json.dumps(settings, indent=2, default=sorted)}, names
