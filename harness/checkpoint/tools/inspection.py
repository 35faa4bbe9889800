"""What a checkpoint holds."""

import json
import math
from typing import Any

import xxhash

from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.lazy_tensor import AnyTensor, leaves, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.format.tensor_file import raw_bytes
from harness.checkpoint.restore.opening import our_part_of
from harness.checkpoint.restore.position import known_position
from harness.checkpoint.tools.values import bare_weights, by_position, flattened


def inspect(saved: SavedState) -> dict[str, Any]:
    position = known_position(saved)
    parts = [_describe(saved, name) for name in saved.parts]
    manifest = (our_part_of(saved) or saved).manifest
    return {
        "path": str(saved.path),
        "layout": saved.layout,
        "batches": position.count if position else None,
        "batches_source": position.source if position else None,
        "git": manifest.trial.git.model_dump() if manifest and manifest.trial.git else None,
        "size": sum(part["size"] for part in parts),
        "parts": parts,
        "notes": saved.notes,
    }


def _describe(saved: SavedState, name: str) -> dict[str, Any]:
    part = bare_weights(saved, name) if name.startswith("models/") else by_position(saved.parts[name])
    tensors = {id(value): value for _, value in leaves(part) if isinstance(value, AnyTensor)}
    digest = xxhash.xxh3_64()
    for path, value in sorted(flattened(part, "").items()):
        if isinstance(value, AnyTensor):
            digest.update(json.dumps([path, dtype_name(value.dtype), list(value.shape)]).encode())
            digest.update(raw_bytes(loaded(value).to_dense()))
        else:
            digest.update(json.dumps([path, value]).encode())
    size = sum(value.element_size() * math.prod(value.shape) for value in tensors.values())
    label = saved.labels.get(name)
    return {"name": name, "label": label, "tensors": len(tensors), "size": size, "checksum": digest.hexdigest()}
