"""Finds the libraries' models inside a live one, and tells what PEFT calls an adapter's weights."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from harness.checkpoint.state.models import saved_tensors
from harness.checkpoint.state.names import bare_name

_PEFT_PREFIX = "base_model.model."


def has_an_adapter(module: Module) -> bool:
    return "peft" in sys.modules and bool(getattr(module, "peft_config", None))


def is_pretrained(module: Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def outermost(model: Module, is_wanted: Callable[[Module], bool]) -> Iterator[tuple[str, Any]]:
    """Yield each wanted module that lies in no other, with the prefix that its weights have in the model."""
    found: list[str] = []
    for name, module in model.named_modules():
        prefix = f"{bare_name(model, name)}.".lstrip(".")
        # A wrapper such as torch.compile's passes on the attributes of what it wraps.
        is_a_wrapper = any(not bare_name(module, child) for child, _ in module.named_children())
        if not prefix.startswith(tuple(found)) and not is_a_wrapper and is_wanted(module):
            found.append(prefix)
            yield prefix, module


def adapter_of(holder: Any) -> tuple[str, Any]:
    """Return the name and the settings of the adapter that is in use."""
    active = getattr(holder, "active_adapters", list(holder.peft_config))
    names = active() if callable(active) else active
    if len(names) != 1:
        raise ValueError(f"it has {len(names)} active adapters, and a folder holds one")
    if (config := holder.peft_config[names[0]]).is_prompt_learning:
        raise ValueError("its adapter is a learnt prompt, which PEFT saves in another form than it trains")
    return names[0], config


def adapter_names(holder: Any, with_embeddings: bool) -> dict[str, str]:
    """Return the name in PEFT's file of each tensor that it saves, by the tensor's name in the holder."""
    # Stand-ins keep PEFT from gathering shards, and tell by their identity which is which.
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in saved_tensors(holder).items()}
    name_of = {id(stand_in): name for name, stand_in in stand_ins.items()}
    kept = sys.modules["peft"].get_peft_model_state_dict(
        holder, stand_ins, adapter_of(holder)[0], save_embedding_layers=with_embeddings
    )
    if derived := [name for name, value in kept.items() if id(value) not in name_of]:
        raise ValueError(f"PEFT computes {derived[0]} as it saves")
    return {name_of[id(value)]: in_pefts_file(name) for name, value in kept.items()}


def in_pefts_file(name: str) -> str:
    """Return the name with the prefix that it lacks if the adapter was added to a model in place."""
    return _PEFT_PREFIX + name.removeprefix(_PEFT_PREFIX)


def has_resized_its_vocabulary(holder: Any) -> bool:
    """Compare with the base model's config, as far as that is on this machine. PEFT itself would ask the hub."""
    config, base = getattr(holder, "config", None), adapter_of(holder)[1].base_model_name_or_path
    with contextlib.suppress(OSError, AttributeError):
        if base and config is not None:
            original = type(config).from_pretrained(base, local_files_only=True)
            return bool(original.get_text_config().vocab_size != config.get_text_config().vocab_size)
    return False
