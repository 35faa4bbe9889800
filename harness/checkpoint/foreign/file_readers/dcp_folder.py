"""A folder that `torch.distributed.checkpoint` wrote, as the nested dict that was saved."""

import functools
import math
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.foreign.file_readers.safe_pickle import Function, StandIn, parsing, unpickle
from harness.checkpoint.foreign.file_readers.torch_file import read_torch_file
from harness.checkpoint.format.boxes import tiles
from harness.checkpoint.format.lazy_tensor import Piece, StoredTensor

METADATA_FILE = ".metadata"

_DATA_CLASS_MODULES = (
    "torch.distributed.checkpoint.metadata",
    "torch.distributed.checkpoint.filesystem",
    "torch.distributed._shard.sharded_tensor.metadata",
)


class _Branch(dict[Any, Any]):
    """This marks a level that the planner flattened, unlike a dict that was saved whole."""


def _stand_in(name: str) -> Any:
    if name == "torch.serialization._get_layout":
        return Function(str)
    return StandIn if name.rpartition(".")[0] in _DATA_CLASS_MODULES else None


def read_dcp_folder(folder: Path, trust_pickle: bool) -> dict[str, Any]:
    path = folder / METADATA_FILE
    with parsing(path, "the index of a distributed checkpoint"):
        metadata = unpickle(path.read_bytes(), path, _stand_in, keep_stand_ins=True).state
        places = {}
        for index, place in metadata["storage_data"].items():
            offsets = index.state.get("offset")
            places[index.state["fqn"], None if offsets is None else tuple(offsets)] = _checked_location(
                folder, place.state
            )
        tree = _Branch()
        for name, entry in metadata["state_dict_metadata"].items():
            if type(entry).__name__ == "BytesStorageMetadata":
                file, start, length = places[name, None]
                value = read_torch_file(file, trust_pickle, start, length)
            else:
                value = _tensor(name, entry.state, places)
            # Names hold dots, so only the planner's record tells where one ends.
            *parents, last = (metadata.get("planner_data") or {}).get(name, [name])
            branch = tree
            for step in parents:
                branch = branch.setdefault(step, _Branch())
            branch[last] = value
        return dict(_with_lists(tree))


def _checked_location(folder: Path, place: dict[str, Any]) -> tuple[Path, int, int]:
    name, start, length = str(place["relative_path"]), place["offset"], place["length"]
    if Path(name).name != name or not all(type(number) is int and number >= 0 for number in (start, length)):
        raise ValueError(f"it points outside its folder, to {name}")
    if place.get("transform_descriptors"):
        raise CheckpointError(f"{folder} was written through {place['transform_descriptors']}. Save it without that.")
    if (size := (folder / name).stat().st_size) < start + length:
        raise DamagedCheckpoint(folder / name, f"has {size:,} bytes and should have at least {start + length:,}")
    return folder / name, start, length


def _tensor(name: str, entry: dict[str, Any], places: dict[Any, tuple[Path, int, int]]) -> StoredTensor:
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape = tuple(torch.empty(entry["size"], dtype=dtype, device="meta").shape)
    # Replicas of one shard are listed once for each device.
    chunks = [chunk.state for chunk in entry["chunks"]]
    boxes = {tuple(chunk["offsets"]): tuple(chunk["sizes"]) for chunk in chunks if 0 not in chunk["sizes"]}
    if not tiles(shape, list(boxes.items())):
        raise ValueError(f"the shards of {name} do not add up to its shape {list(shape)}")
    pieces = []
    for offsets, sizes in boxes.items():
        file, start, length = places[name, offsets]
        if math.prod(sizes) * dtype.itemsize > length:
            raise ValueError(f"a shard of {name} claims more than its {length:,} bytes")
        read = functools.partial(_read_shard, file, start, length, dtype, sizes)
        pieces.append(Piece(offsets, sizes, read, read))
    return StoredTensor(dtype, shape, pieces)


def _read_shard(
    file: Path, start: int, length: int, dtype: torch.dtype, shape: tuple[int, ...], rows: range | None = None
) -> torch.Tensor:
    shard = read_torch_file(file, False, start, length)
    if not isinstance(shard, StoredTensor) or (shard.dtype, tuple(shard.shape)) != (dtype, shape):
        raise DamagedCheckpoint(file, f"does not hold at byte {start:,} the shard that {METADATA_FILE} describes")
    return shard.read() if rows is None else shard.pieces[0].rows(rows)


def _with_lists(node: Any) -> Any:
    """Turn branches back into lists. The planner writes a list's indices as integers, and a dict's keys as text."""
    if not isinstance(node, _Branch):
        return node
    if node and all(type(key) is int for key in node) and sorted(node) == list(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(value) for key, value in node.items()}
