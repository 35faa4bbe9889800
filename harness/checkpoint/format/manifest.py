"""`manifest.json`, the index of a checkpoint. `docs/reference/checkpoint-format.md` describes the format."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.format.boxes import tiles

CODE_FILE = "code.zip"
FORMAT_VERSION = 2

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Chunk(_Entry):
    """A box of a tensor, stored contiguously in row-major order."""

    file: FileName
    key: str
    """Its name in the file's safetensors header."""
    start: NonNegativeInt
    """Its first byte in the file."""
    size: NonNegativeInt
    offsets: list[NonNegativeInt]
    """The index of its first element in the whole tensor."""
    shape: list[NonNegativeInt]
    xxh3: str


class TensorLayout(_Entry):
    dtype: str
    """torch's name for it, such as `float32`."""
    shape: list[NonNegativeInt]
    device: str
    """The kind of device that it was on."""
    dim_order: list[NonNegativeInt] | None = None
    """Dimensions from outermost to innermost in memory, unless row-major. Kernels round by layout."""
    sharding: str | None = None
    """How it was spread over ranks or devices, in the words of the library that did so."""

    @model_validator(mode="after")
    def _order_suits_it(self) -> Self:
        if self.dim_order is not None and sorted(self.dim_order) != list(range(len(self.shape))):
            raise ValueError(f"dim_order {self.dim_order} does not suit the shape {self.shape}")
        return self


class TensorEntry(TensorLayout):
    chunks: list[Chunk]

    @model_validator(mode="after")
    def _chunks_fill_it(self) -> Self:
        if not tiles(self.shape, [(chunk.offsets, chunk.shape) for chunk in self.chunks]):
            raise ValueError(f"the chunks do not add up to the shape {self.shape}")
        return self


def chunks_of(tensors: Mapping[str, TensorEntry]) -> Iterator[tuple[str, Chunk]]:
    """Yield the tensors' chunks, each after its dtype."""
    return ((tensor.dtype, chunk) for tensor in tensors.values() for chunk in tensor.chunks)


class FileEntry(_Entry):
    size: NonNegativeInt
    head_size: NonNegativeInt
    """The bytes before the first chunk: a safetensors header, or all of any other file."""
    head_xxh3: str

    @classmethod
    def of_whole(cls, content: bytes) -> Self:
        return cls(size=len(content), head_size=len(content), head_xxh3=xxhash.xxh3_64_hexdigest(content))


class Progress(_Entry):
    batches: NonNegativeInt
    epochs: NonNegativeInt


class GitState(_Entry):
    commit: str
    branch: str | None
    dirty: bool
    """Whether a tracked file had changes, or a source file was not tracked."""


class TrialInfo(_Entry):
    experiment_id: int
    trial_id: int
    attempt: int
    seed: int
    code_folder: str
    """Where the trial ran."""
    config: dict[str, Any]
    """The experiment config without `environment`, `checkpoint_storage` and `notify`, and with passwords hidden."""
    trial_class: str | None = None
    """As `module:Class`, perhaps after the folder that it is imported from. Left out, it is the entrypoint."""
    git: GitState | None = None
    """The repository that the code came from, as it was when the code was copied. Format 1 has none."""


class RuntimeInfo(_Entry):
    backend: str
    ranks: PositiveInt
    device: str
    threads: PositiveInt
    torch: str
    harness: str
    conditions: dict[str, str] = {}
    """What else decides the device's bits, such as the GPU's model and cuDNN's version. Format 1 has none."""


class PretrainedModel(_Entry):
    """A model of transformers or PEFT that lies in a saved one, with what its own folder needs."""

    part: str
    prefix: str
    """What its weights' names begin with in that part."""
    is_trained: bool
    files: dict[FileName, str]
    """The text of `config.json` and the like."""
    names: dict[str, str]
    """Each weight's name in the library's file, by its name after the prefix."""
    fault: str | None = None
    """Why it cannot be exported."""


class Description(_Entry):
    """What a checkpoint says about itself."""

    uuid: str
    created_at: str
    progress: Progress
    hyperparameters: dict[str, Any]
    trial: TrialInfo
    runtime: RuntimeInfo
    pretrained: list[PretrainedModel] = []
    """Format 1 has none."""


class Manifest(Description):
    """The index of a trial-harness checkpoint."""

    format: Literal["trial-harness"] = "trial-harness"
    format_version: Literal[1, 2] = 2
    state: dict[str, Any]
    """The encoded parts that all ranks share, by name."""
    rank_state: list[dict[str, Any]]
    """Each rank's own encoded parts. If it is empty, each of the ranks has them in an index, `rank-N.json`."""
    next_data: list[str | None] = []
    """Each rank's fingerprint of the batch that comes next, where it was known. Format 1 has none."""
    pickled: list[str]
    """The places in the state that hold a pickle."""
    tensors: dict[str, TensorEntry]
    sharded: dict[str, TensorLayout] = {}
    """The tensors whose chunks are listed in the ranks' indexes. Format 1 has none."""
    files: dict[FileName, FileEntry]
    checksum: str = ""
    """xxh3 of the compact JSON of all other fields, in the file's order."""

    @model_validator(mode="after")
    def _chunks_lie_in_files(self) -> Self:
        self.check_chunks(chunk for _, chunk in chunks_of(self.tensors))
        return self

    def check_chunks(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if chunk.file not in self.files or chunk.start + chunk.size > self.files[chunk.file].size:
                raise ValueError(f"chunk {chunk.key} lies outside {chunk.file}")

    @property
    def ranks(self) -> int:
        return len(self.rank_state) or self.runtime.ranks

    def to_bytes(self) -> bytes:
        return seal(self.model_dump(exclude={"checksum"}))


def _compact(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def seal(fields: dict[str, Any]) -> bytes:
    body = _compact(fields)
    return body[:-1] + f',"checksum":"{xxhash.xxh3_64_hexdigest(body)}"}}'.encode()


def parse_manifest(raw: bytes, path: Path) -> Manifest:
    try:
        fields = json.loads(raw.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(path, f"is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise DamagedCheckpoint(path, "is not a JSON object")
    version = fields.get("format_version")
    is_newer = isinstance(version, int) and version > FORMAT_VERSION
    too_new = f"has format version {version}, and this release reads up to {FORMAT_VERSION}"
    # The checksum is the same in every version, so damage is never taken for a newer format.
    if fields.pop("checksum", None) != xxhash.xxh3_64_hexdigest(_compact(fields)):
        raise DamagedCheckpoint(path, "does not match its checksum" + (f". It {too_new}" if is_newer else ""))
    if is_newer:
        raise CheckpointError(f"{path} {too_new}. Upgrade trial-harness.")
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise inconsistency(path, error) from None


def inconsistency(path: Path, error: ValidationError) -> DamagedCheckpoint:
    first = error.errors()[0]
    where = ".".join(map(str, first["loc"])) or "its top level"
    return DamagedCheckpoint(path, f"is inconsistent at {where}: {first['msg']}")
