"""`rank-N.json`, the index of what only one of several ranks has.

In one manifest, the shards of a thousand ranks would take hundreds of megabytes, which every rank would have to parse.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.checkpoint.errors import DamagedCheckpoint
from harness.checkpoint.format.file_names import MANIFEST_FILE
from harness.checkpoint.format.manifest import (
    Chunk,
    FileEntry,
    Manifest,
    TensorEntry,
    chunks_of,
    inconsistency,
    parse_manifest,
)

_OF_A_RANK = re.compile(r"rank-(\d+)\.")


class RankIndex(BaseModel):
    """What only one rank of a trial-harness checkpoint has. The manifest has this file's checksum."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    state: dict[str, Any]
    """The rank's own encoded parts."""
    tensors: dict[str, TensorEntry] = {}
    """The tensors of the rank's own parts."""
    duplicates: dict[str, str] = {}
    """The rank's tensors that other ranks have too, each with the name that it has in the manifest."""
    shards: dict[str, Chunk] = {}
    """The rank's chunk of each of the manifest's `sharded` tensors."""

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), separators=(",", ":")).encode()


def index_file(rank: int) -> str:
    return f"rank-{rank}.json"


def writer_of(file: str) -> int:
    """Return the rank whose file it is. Those that all ranks share count as rank 0's."""
    return int(match[1]) if (match := _OF_A_RANK.match(file)) else 0


def read_index(
    folder: Path, manifest: Manifest, rank: int, read: Callable[[Path], bytes] = Path.read_bytes
) -> RankIndex:
    """Return a rank's index, verified. If the manifest holds everything itself, that has only the rank's state."""
    if manifest.rank_state:
        return RankIndex.model_construct(state=manifest.rank_state[rank])
    path = folder / index_file(rank)
    if FileEntry.of_whole(content := read(path)) != manifest.files.get(path.name):
        raise DamagedCheckpoint(path, "does not match its checksum")
    try:
        index = RankIndex.model_validate(json.loads(content))
        manifest.check_chunks(chunk for _, chunk in own_chunks(manifest, index))
    except ValidationError as error:
        raise inconsistency(path, error) from None
    except (ValueError, KeyError, RecursionError) as error:
        raise DamagedCheckpoint(path, f"does not suit the manifest: {error}") from None
    return index


def own_chunks(manifest: Manifest, index: RankIndex) -> Iterator[tuple[str, Chunk]]:
    """Yield the chunks that the index lists, each after its dtype."""
    yield from chunks_of(index.tensors)
    yield from ((manifest.sharded[name].dtype, chunk) for name, chunk in index.shards.items())


def read_whole_manifest(folder: Path) -> Manifest:
    """Return the manifest with all that the ranks' indexes hold, for a reader that needs every tensor's checksums."""
    path = folder / MANIFEST_FILE
    manifest = parse_manifest(path.read_bytes(), path)
    indexes = [read_index(folder, manifest, rank) for rank in range(manifest.ranks)]
    tensors = dict(manifest.tensors)
    try:
        for name, layout in manifest.sharded.items():
            chunks: dict[tuple[int, ...], Chunk] = {}
            for chunk in filter(None, (index.shards.get(name) for index in indexes)):
                chunks.setdefault(tuple(chunk.offsets), chunk)
            tensors[name] = TensorEntry(**dict(layout), chunks=list(chunks.values()))
        for index in indexes:
            tensors |= index.tensors | {name: manifest.tensors[other] for name, other in index.duplicates.items()}
    except (ValidationError, KeyError):
        raise DamagedCheckpoint(path, "does not suit the ranks' indexes") from None
    return manifest.model_copy(
        update={"rank_state": [each.state for each in indexes], "tensors": tensors, "sharded": {}}
    )
