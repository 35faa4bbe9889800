"""Divides what a rank has written between its own index and the manifest, and assembles the manifest."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.checkpoint.errors import CheckpointError
from harness.checkpoint.format.boxes import tiles
from harness.checkpoint.format.encoding import Json, without_rank
from harness.checkpoint.format.manifest import Chunk, Description, FileEntry, Manifest, TensorEntry, TensorLayout
from harness.checkpoint.format.rank_index import RankIndex
from harness.checkpoint.write.write_plan import EncodedState

_Box = tuple[tuple[int, ...], tuple[int, ...]]


class Layout(NamedTuple):
    """This has the fields of a `TensorLayout`, in a form that can be a key."""

    dtype: str
    shape: tuple[int, ...]
    device: str
    dim_order: tuple[int, ...] | None
    sharding: str | None


@dataclass(frozen=True)
class Contribution:
    """What one rank tells the committer."""

    shared: dict[str, Json]  # only rank 0's
    own: list[dict[str, Json]]  # empty if the rank has an index
    scattered: dict[str, Json]
    pickled: list[str]
    tensors: dict[str, TensorEntry]  # those for the manifest
    shards: dict[tuple[Layout, _Box | None], list[str]]  # the names of the sharded tensors, by the box that it wrote
    files: dict[str, FileEntry]
    next_data: str | None


@dataclass(frozen=True)
class Written:
    """What one rank has put into its files of tensors."""

    state: EncodedState
    layouts: Mapping[str, Layout]
    chunks: Mapping[str, Chunk]  # with their offsets in the whole tensors
    writers: Mapping[str, str]  # from each tensor that other ranks have too, to the name that it is written under

    def index(self) -> RankIndex:
        own = [name for name in self._whole if self._is_for_the_index(name)]
        return RankIndex.model_construct(
            state=self.state.own,
            tensors={name: self._entry(name) for name in own},
            duplicates={name: other for name, other in self.writers.items() if other != name},
            shards={name: chunk for name, chunk in self.chunks.items() if name not in self._whole},
        )

    def contribution(self, rank: int, files: dict[str, FileEntry], has_an_index: bool) -> Contribution:
        shards: dict[tuple[Layout, _Box | None], list[str]] = {}
        for name, layout in self.layouts.items():
            if name not in self._whole and name not in self.writers:
                chunk = self.chunks.get(name)  # A rank may have no row of a small tensor.
                box = None if chunk is None else (tuple(chunk.offsets), tuple(chunk.shape))
                shards.setdefault((layout, box), []).append(name)
        listed = [name for name in self._whole if not (has_an_index and self._is_for_the_index(name))]
        return Contribution(
            shared={} if rank else self.state.shared,
            own=[] if has_an_index else [self.state.own],
            scattered=self.state.scattered,
            pickled=self.state.pickled,
            tensors={name: self._entry(name) for name in listed},
            shards=shards,
            files=files,
            next_data=self.state.next_data(),
        )

    @functools.cached_property
    def _whole(self) -> dict[str, Chunk]:
        """Return the chunks that are whole tensors."""
        return {name: chunk for name, chunk in self.chunks.items() if tuple(chunk.shape) == self.layouts[name].shape}

    def _is_for_the_index(self, name: str) -> bool:
        return name != without_rank(name) and name not in self.writers

    def _entry(self, name: str) -> TensorEntry:
        return TensorEntry(**self.layouts[name]._asdict(), chunks=[self.chunks[name]])


def assemble(description: Description, ranks: Sequence[Contribution], others: Mapping[str, FileEntry]) -> Manifest:
    state = dict(ranks[0].shared)
    for name, tree in ranks[0].scattered.items():
        state[name] = tree | {"state": {k: v for rank in ranks for k, v in rank.scattered[name]["state"].items()}}
    tensors: dict[str, TensorEntry] = {}
    for rank in ranks:
        tensors |= {name: entry for name, entry in rank.tensors.items() if name not in tensors}
    return Manifest(
        **dict(description),
        state=state,
        rank_state=[own for rank in ranks for own in rank.own],
        next_data=[rank.next_data for rank in ranks],
        pickled=list(dict.fromkeys(place for rank in ranks for place in rank.pickled)),
        tensors=tensors,
        sharded=_sharded_tensors(ranks, tensors),
        files={name: entry for rank in ranks for name, entry in rank.files.items()} | dict(others),
    )


def _sharded_tensors(ranks: Sequence[Contribution], whole: Mapping[str, TensorEntry]) -> dict[str, TensorLayout]:
    """Return the layouts of the tensors that no rank has written whole, once their shards are known to fit."""
    boxes: dict[str, dict[_Box, None]] = {}  # Ranks in parallel meshes write the same box.
    layouts: dict[str, Layout] = {}
    for rank in ranks:
        for (layout, box), names in rank.shards.items():
            layouts |= dict.fromkeys(names, layout)
            if box is not None:
                for name in names:
                    boxes.setdefault(name, {})[box] = None
    fits = functools.cache(tiles)  # Tensors of one shape are nearly always cut alike.
    sharded = {name: layout for name, layout in layouts.items() if name not in whole}
    for name, layout in sharded.items():
        if not fits(layout.shape, tuple(boxes.get(name, ()))):
            raise CheckpointError(
                f"{name} cannot be saved: the ranks' shards do not make up its shape, {list(layout.shape)}. "
                "Have every rank's state_dict hold the same sharded tensors under the same keys."
            )
    return {name: TensorLayout(**layout._asdict()) for name, layout in sharded.items()}
