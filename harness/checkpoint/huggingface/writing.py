"""Writes a folder that `from_pretrained` loads, tensor by tensor and without either library."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.foreign.source import Source, read_json
from harness.checkpoint.foreign.trainer_folder import ADAPTER_CONFIG
from harness.checkpoint.format.lazy_tensor import AnyTensor
from harness.checkpoint.format.manifest import PretrainedModel
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.format.tensor_file import write_tensor_file
from harness.checkpoint.restore.opening import our_part_of
from harness.text import abbreviate

_ADAPTER_FILE = "adapter_model.safetensors"
# Only these are copied from a trainer's folder, since whatever else lies there is not meant to be published.
_GOES_WITH_THE_WEIGHTS = (
    *("config.json", "generation_config.json", ADAPTER_CONFIG, "modeling_*.py", "configuration_*.py"),
    *("tokenizer*.json", "tokenization_*.py", "special_tokens_map.json", "added_tokens.json", "vocab.*"),
    *("merges.txt", "*.model", "chat_template.*", "*processor_config.json"),
)


def with_the_whole_adapter(saved: SavedState) -> SavedState:
    """Return a trainer's checkpoint with the adapter that PEFT saved, and any trained weights that it left out."""
    if saved.adapter is None:
        return saved
    file, ours = saved.path / _ADAPTER_FILE, our_part_of(saved)
    adapter = Source(file, trust_pickle=False).state if file.exists() else saved.parts["models/0"]
    if ours is not None and ours.manifest is not None:
        names = {old: new for each in ours.manifest.pretrained for old, new in each.names.items()}
        adapter = {names[key]: v for key, v in ours.parts.get("weights_left_out", {}).items() if key in names} | adapter
    return dataclasses.replace(saved, parts=saved.parts | {"models/0": adapter})


def write_pretrained(saved: SavedState, parts: dict[str, Any], folder: Path, name: str | None) -> list[str]:
    """Write the model with that name, or the only one that is trained. Return what the folder has no place for."""
    folder.mkdir()
    if _is_the_librarys_folder(saved):
        if name not in (None, "models/0"):
            raise CheckpointError(f"{saved.path} has one model, and no {name}. Leave out --model.")
        part, tensors, rest = "models/0", parts["models/0"], []
        for file in {file for pattern in _GOES_WITH_THE_WEIGHTS for file in saved.path.glob(pattern) if file.is_file()}:
            shutil.copyfile(file, folder / file.name)
    else:
        model = _choose(saved, name)
        part, weights = model.part, parts[model.part]
        if lacking := [key for key in model.names if not isinstance(weights.get(model.prefix + key), AnyTensor)]:
            raise CheckpointError(f"{saved.path} lacks {abbreviate(lacking)}, as when a hook has left weights out.")
        tensors = {new: weights[model.prefix + old] for old, new in model.names.items()}
        rest = [f"{part}/{key}" for key in weights if not key.startswith(model.prefix)]
        for file_name, text in model.files.items():
            (folder / file_name).write_text(text, encoding="utf-8")
    weights_file = _ADAPTER_FILE if (folder / ADAPTER_CONFIG).exists() else "model.safetensors"
    write_tensor_file(folder / weights_file, tensors, metadata={"format": "pt"})
    if rest:
        saved.notes.append(
            f"These weights lie outside the library's model, which computes without them: {abbreviate(rest)}."
        )
    return [each for each in parts if each != part]


def _is_the_librarys_folder(saved: SavedState) -> bool:
    if saved.adapter is not None:
        return (saved.path / ADAPTER_CONFIG).exists()
    config = saved.path / "config.json"  # Many scripts keep their own settings under this name.
    return config.exists() and "model_type" in read_json(config)


def _choose(saved: SavedState, name: str | None) -> PretrainedModel:
    manifest = (our_part_of(saved) or saved).manifest
    models = {f"{each.part}/{each.prefix}".rstrip("/."): each for each in manifest.pretrained} if manifest else {}
    if not models:
        raise CheckpointError(f"{saved.path} has no config of a transformers or PEFT model. {_instead(saved)}")
    wanted = [name] if name else [key for key in models if models[key].is_trained] or list(models)
    if len(wanted) > 1 or wanted[0] not in models:
        fault = f"no model {name}" if name else "several models"
        raise CheckpointError(f"{saved.path} has {fault}. Choose with --model from {', '.join(models)}.")
    if (model := models[wanted[0]]).fault is not None:
        raise CheckpointError(f"{wanted[0]} of {saved.path} cannot be exported: {model.fault}. {_instead(saved)}")
    return model


def _instead(saved: SavedState) -> str:
    if saved.manifest is not None and saved.manifest.trial.trial_class:
        return "Export its weights as safetensors, or call save_pretrained on the model in harness.load_trial(PATH)."
    return "Export its weights as safetensors, and load those into the model."
