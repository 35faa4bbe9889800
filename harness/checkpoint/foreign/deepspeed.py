"""A DeepSpeed engine's checkpoint. With ZeRO, each rank's file has a slice of the flattened weights and moments."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.foreign import trainer_folder
from harness.checkpoint.foreign.by_shape import add_entry, sort_by_shape
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.lazy_tensor import AnyTensor, Piece, StoredTensor
from harness.checkpoint.format.saved_state import SavedPosition, SavedState

_POINTER = "latest"  # It names the newest of the engine's folders beside it.
_MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_OF_OTHER_PARALLELISM = ("*mp_rank_01_*", "layer_*", "expp_rank_*", "offloaded_tensors")
# The rest of the model's file is what the script gave as `client_state`.
_ENGINES_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names", "skipped_steps"),
    *("global_steps", "global_samples", "dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions"),
    *("ds_config", "ds_version", "universal_checkpoint_info"),
}


class _Span(NamedTuple):
    """A run of elements in one rank's flat tensor."""

    rank: int
    start: int
    stop: int


class _Place(NamedTuple):
    """Where a parameter's elements lie, in order. Its moments lie in the same way."""

    flat: int  # which of each rank's flat tensors
    shape: tuple[int, ...]
    spans: list[_Span]


def _engine_folder(path: Path) -> Path | None:
    candidates = [path]
    if (pointer := path / _POINTER).is_file():
        candidates.append(path / Path(pointer.read_text(errors="replace").strip()).name)
    return next((each for each in candidates if any((each / name).exists() for name in _MODEL_FILES)), None)


def detect(source: Source) -> bool:
    return source.path.is_dir() and _engine_folder(source.path) is not None


def read(source: Source) -> SavedState:
    folder = _engine_folder(source.path)
    assert folder is not None
    if other := next((path for pattern in _OF_OTHER_PARALLELISM for path in folder.glob(pattern)), None):
        raise CheckpointError(
            f"{folder} has {other.name}, so DeepSpeed saved it with tensor, pipeline or expert parallelism, or with "
            "NVMe offload. Only plain ZeRO can be read. Save the whole weights with DeepSpeed, and start from those."
        )
    model_file = next(folder / name for name in _MODEL_FILES if (folder / name).exists())
    engine = source.read_dict(model_file)
    saved = SavedState(source.path, "DeepSpeed")
    if engine.get("param_shapes"):
        weights, optimizer = _Zero(source, folder, engine).merged(saved)
    else:  # Without ZeRO the model's file has everything. For fp16 the optimizer lies in a wrapper.
        weights, optimizer = engine["module"], engine["optimizer"]
        optimizer = optimizer and optimizer.get("optimizer_state_dict", optimizer)
    for kind, state in {"models": weights, "optimizers": optimizer, "lr_schedulers": engine["lr_scheduler"]}.items():
        if state:
            add_entry(saved, kind, state, kind.removesuffix("s"))
    if own := {key: value for key, value in engine.items() if key not in _ENGINES_KEYS}:
        sort_by_shape(saved, own, model_file.name)
    saved.position = SavedPosition(engine["global_steps"], f"{model_file.name}: global_steps", counts_steps=True)
    trainer_folder.read_files_around(source, folder, saved)
    return saved


class _Zero:
    """The ranks' slices of one checkpoint."""

    def __init__(self, source: Source, folder: Path, engine: dict[str, Any]) -> None:
        self._source, self._folder, self._engine = source, folder, engine
        prefix = "bf16_" if any(folder.glob("bf16_*")) else ""
        self._ranks = [self._state_of(prefix, 0)]
        counts = self._ranks[0]["partition_count"]
        self._ranks += [
            self._state_of(prefix, rank) for rank in range(1, counts if type(counts) is int else max(counts))
        ]
        if odd := [rank for rank, state in enumerate(self._ranks) if state["partition_count"] != counts]:
            raise CheckpointError(
                f"In {folder}, the files of ranks 0 and {odd[0]} were saved by different numbers of ranks. "
                "Give a folder with the files of one save."
            )
        self._is_stage_3 = "fp32_flat_groups" in self._ranks[0]
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        self._masters = [state[key] for state in self._ranks]

    def _state_of(self, prefix: str, rank: int) -> dict[str, Any]:
        file = self._folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        return dict(self._source.read_dict(file)["optimizer_state_dict"])

    def merged(self, saved: SavedState) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the weights and the optimizer's state, whole and by name. A loss scaler is added to `saved`."""
        places = dict(self._places())
        # The masters are in fp32, while the module has them in the type that it computes in, if at all.
        masters = {
            name: self._joined(place, [own[place.flat] for own in self._masters]) for name, place in places.items()
        }
        if scaler := _as_grad_scaler(self._ranks[0].get("loss_scaler")):
            saved.fields["scaler_state_dict"] = scaler
        return self._weights(masters), self._optimizer(places)

    def _places(self) -> Iterator[tuple[str, _Place]]:
        paddings = self._ranks[0].get("param_alignment_paddings")
        for flat, shapes in enumerate(self._engine["param_shapes"]):
            sizes, offset = [own[flat].shape[0] for own in self._masters], 0
            for index, (name, shape) in enumerate(shapes.items()):
                count = math.prod(shape)
                if self._is_stage_3:
                    spans = _in_equal_shares(offset, count, len(sizes))
                    offset += math.ceil(count / len(sizes))
                else:
                    spans = _end_to_end(offset, offset + count, sizes)
                    offset += count + (paddings[flat][index] if paddings else 0)
                yield name, _Place(flat, tuple(shape), spans)

    def _weights(self, masters: dict[str, StoredTensor]) -> dict[str, Any]:
        engine, whole = self._engine, masters | self._frozen()
        tied = {id(engine["module"][name]): whole[name] for name in whole if name in engine["module"]}
        weights = {}
        for name, value in engine["module"].items():
            source = (engine.get("shared_params") or {}).get(name, name)
            # Stage 3 leaves an empty tensor in each parameter's place, also under a tied one's further names.
            is_a_placeholder = self._is_stage_3 and name not in engine["buffer_names"] and isinstance(value, AnyTensor)
            if source in whole:
                weights[name] = whole[source]
            elif not is_a_placeholder:
                weights[name] = tied.get(id(value), value)
        return weights

    def _frozen(self) -> dict[str, StoredTensor]:
        """Return the parameters that no optimizer has. In stage 3, each rank's model file has a share of them."""
        if not (self._is_stage_3 and (shapes := self._engine.get("frozen_param_shapes"))):
            return {}
        ranks = range(len(self._ranks))
        files = [self._folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in ranks]
        fragments = [self._source.read_dict(file)["frozen_param_fragments"] for file in files]
        return {
            name: self._joined(
                _Place(0, tuple(shape), _in_equal_shares(0, math.prod(shape), len(ranks))),
                [own[name] for own in fragments],
            )
            for name, shape in shapes.items()
        }

    def _optimizer(self, places: Mapping[str, _Place]) -> dict[str, Any]:
        inner = [own["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"] for own in self._ranks]
        if not isinstance(inner[0], Mapping):  # It has no groups, so it fits no optimizer, and the restore says so.
            return {"the state of an elastic_checkpoint": None}
        state, groups = {}, []
        for group in inner[0]["param_groups"]:
            names = [name for name, place in places.items() if place.flat in group["params"]]
            groups.append({key: value for key, value in group.items() if key != "step"} | {"params": names})
            for name in names:
                flat = places[name].flat
                if slots := inner[0]["state"].get(flat):
                    counted = {"step": group["step"]} if "step" in group else {}  # as Apex's optimizers count
                    state[name] = counted | {
                        slot: self._slot(places[name], [own["state"][flat][slot] for own in inner]) for slot in slots
                    }
        return {"state": state, "param_groups": groups}

    def _slot(self, place: _Place, values: Sequence[Any]) -> Any:
        if not isinstance(first := values[0], AnyTensor):
            return first
        if first.ndim:
            return self._joined(place, values)
        # Each parameter needs a step count of its own, since the optimizer adds to it in place.
        return first.clone() if isinstance(first, torch.Tensor) else StoredTensor(first.dtype, (), first.pieces)

    def _joined(self, place: _Place, flats: Sequence[AnyTensor]) -> StoredTensor:
        sizes = [span.stop - span.start for span in place.spans]
        if sum(sizes) != math.prod(place.shape) or any(s.stop > flats[s.rank].shape[0] for s in place.spans):
            raise DamagedCheckpoint(self._folder, "has fewer elements in its ranks' files than its model's file lists")
        row = math.prod(place.shape[1:])

        def read(rows: range | None = None) -> torch.Tensor:
            first, last = (0, sum(sizes)) if rows is None else (rows.start * row, rows.stop * row)
            runs = [torch.empty(0, dtype=flats[0].dtype, device="cpu")]
            for index, start, stop in _end_to_end(first, last, sizes):
                span = place.spans[index]
                runs.append(_reader_of(flats[span.rank])(range(span.start + start, span.start + stop)))
            return torch.cat(runs).reshape(place.shape if rows is None else (len(rows), *place.shape[1:]))

        return StoredTensor(flats[0].dtype, place.shape, [Piece([0] * len(place.shape), place.shape, read, read)])


def _reader_of(flat: AnyTensor) -> Callable[[range], torch.Tensor]:
    if isinstance(flat, StoredTensor):
        return flat.pieces[0].rows
    return lambda wanted: flat.detach()[wanted.start : wanted.stop]  # A trusted pickle has been loaded whole.


def _end_to_end(start: int, stop: int, sizes: Sequence[int]) -> list[_Span]:
    """Return where a range lies in slices of these sizes, which follow one another."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    spans = (_Span(rank, max(start, low) - low, min(stop, high) - low) for rank, (low, high) in enumerate(bounds))
    return [span for span in spans if span.start < span.stop]


def _in_equal_shares(offset: int, count: int, ranks: int) -> list[_Span]:
    """Return where a parameter lies if each rank has an equal share of it at that offset, the last ones padded."""
    spans = _end_to_end(0, count, [math.ceil(count / ranks)] * ranks)
    return [_Span(rank, offset + start, offset + stop) for rank, start, stop in spans]


def _as_grad_scaler(scaler: Any) -> dict[str, Any] | None:
    """Return a dynamic loss scaler's state as torch's `GradScaler` has it."""
    fields = scaler if scaler is None or isinstance(scaler, Mapping) else vars(scaler)
    if not fields or "scale_window" not in fields:
        return None
    return {
        "scale": float(fields["cur_scale"]),
        "growth_factor": float(fields["scale_factor"]),
        "backoff_factor": 1 / fields["scale_factor"],
        "growth_interval": fields["scale_window"],
        "_growth_tracker": (fields["cur_iter"] - fields["last_overflow_iter"] - 1) % fields["scale_window"],
    }
