"""How two checkpoints differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.encoding import dtype_name
from harness.checkpoint.format.lazy_tensor import AnyTensor, loaded
from harness.checkpoint.format.saved_state import SavedState
from harness.checkpoint.format.tensor_file import raw_bytes
from harness.checkpoint.restore.position import known_position
from harness.checkpoint.restore.renaming import renamings
from harness.checkpoint.state.optimizers import has_torchs_shape, parameter_keys, rekeyed
from harness.checkpoint.tools.values import flattened, tidy_parts

Difference = dict[str, Any]
_BLOCK = 1 << 22


def differences(a: SavedState, b: SavedState, only: Sequence[str] = ()) -> Iterator[Difference]:
    """Yield each difference. `only` picks parts by their name or its beginning, such as `models`."""
    first, second = _contents(a, b), _contents(b, a)
    if unknown := [chosen for chosen in only if not any(_is_within(name, chosen) for name in first | second)]:
        raise CheckpointError(f"Neither checkpoint has a part {unknown[0]}. They have: {', '.join(first | second)}.")
    for name in first | second:
        if only and not any(_is_within(name, chosen) for chosen in only):
            continue
        if name not in first or name not in second:
            yield _row(name, "only in a" if name in first else "only in b")
            continue
        left, right = first[name], second[name]
        if name.startswith("models/"):
            renaming = max(renamings(right, left), key=lambda each: each.score)
            right = {renaming.names.get(key, key): value for key, value in right.items()}
        elif has_torchs_shape(left) and has_torchs_shape(right):
            left, right = _keyed_alike(left, right)
        yield from _compare(flattened(left, name), flattened(right, name))


def are_equal(one: Any, other: Any) -> bool:
    return next(_compare(flattened(one, ""), flattened(other, "")), None) is None


def _is_within(name: str, chosen: str) -> bool:
    return f"{name}/".startswith(f"{chosen.rstrip('/')}/")


def _contents(saved: SavedState, other: SavedState) -> dict[str, Any]:
    contents = tidy_parts(saved)
    if (position := known_position(saved)) and known_position(other):
        contents["batches"] = position.count
    elif saved.counters and other.counters:
        contents["counters"] = {each.source.rpartition(": ")[2]: each.count for each in saved.counters}
    if saved.layout == other.layout and saved.hyperparameters is not None:
        contents["hyperparameters"] = saved.hyperparameters
    if saved.manifest and other.manifest:
        for rank, read in enumerate(saved.own_parts[1:], start=1):
            contents |= {f"ranks/{rank}/{name}": part for name, part in read().items()}
    return contents


def _keyed_alike(left: Any, right: Any) -> tuple[Any, Any]:
    keys, other_keys = parameter_keys(left), parameter_keys(right)
    if len(keys) != len(other_keys) or set(keys) == set(other_keys):
        return left, right
    shared = keys if all(isinstance(key, str) for key in keys) else other_keys
    return rekeyed(left, shared), rekeyed(right, shared)


def _row(name: str, kind: str, a: Any = None, b: Any = None, **amounts: Any) -> Difference:
    return {"name": name, "kind": kind, "a": a, "b": b, "max_difference": None, "elements": None} | amounts


def _compare(left: dict[str, Any], right: dict[str, Any]) -> Iterator[Difference]:
    for path in left | right:
        if path not in left or path not in right:
            yield _row(path, "only in a" if path in left else "only in b")
            continue
        a, b = _summary(left[path]), _summary(right[path])
        if json.dumps(a) != json.dumps(b):
            are_numbers = isinstance(a, int | float) and isinstance(b, int | float)
            kind = "shape or dtype" if isinstance(left[path], AnyTensor) else "setting"
            yield _row(path, kind, a, b, max_difference=abs(a - b) if are_numbers else None)
        elif isinstance(left[path], AnyTensor) and isinstance(right[path], AnyTensor) and left[path] is not right[path]:
            yield from _compare_values(path, loaded(left[path]).to_dense(), loaded(right[path]).to_dense())


def _summary(value: Any) -> Any:
    return f"{dtype_name(value.dtype)}{list(value.shape)}" if isinstance(value, AnyTensor) else value


def _compare_values(path: str, a: torch.Tensor, b: torch.Tensor) -> Iterator[Difference]:
    if not a.numel():
        return
    # By bits, so that NaN equals itself and 0.0 does not equal -0.0.
    bits_a, bits_b = (torch.frombuffer(raw_bytes(t), dtype=torch.uint8).view(t.numel(), -1) for t in (a, b))
    if torch.equal(bits_a, bits_b):
        return
    differs = (bits_a != bits_b).any(dim=1)
    wide = torch.complex128 if a.is_complex() else torch.float64
    blocks = zip(a.reshape(-1).split(_BLOCK), b.reshape(-1).split(_BLOCK), differs.split(_BLOCK), strict=True)
    gaps = [(x.to(wide) - y.to(wide)).abs().where(mask, 0).max() for x, y, mask in blocks]
    shown = _summary(a)
    yield _row(path, "values", shown, shown, max_difference=torch.stack(gaps).max().item(), elements=int(differs.sum()))
