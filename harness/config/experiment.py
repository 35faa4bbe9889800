"""The experiment file's keys and defaults. The docstrings become the editor schema's descriptions."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, field_validator, model_serializer, model_validator

from harness.config.section import Count, PositiveCount, Section

UNITS = ("batches", "records", "epochs")
ENTRYPOINT_PATTERN = r"^\w+(\.\w+)*:\w+$"


class Length(Section):
    """An amount of training, in exactly one unit."""

    batches: Count | None = None
    records: Count | None = None
    """Rounded down to whole batches of `global_batch_size`, and at least one."""
    epochs: Count | None = None
    """Passes over the training loader, which must have a length."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        given = list(self._as_written())
        if len(given) != 1:
            raise ValueError(f"takes exactly one of batches, records or epochs, got {' and '.join(given) or 'none'}.")
        return self

    @model_serializer
    def _as_written(self) -> dict[str, int]:
        return {unit: getattr(self, unit) for unit in UNITS if getattr(self, unit) is not None}

    def in_batches(self, global_batch_size: int | None, epoch_length: int | None) -> int | None:
        """None if the size of this length's unit is unknown."""
        if self.records:
            return max(self.records // global_batch_size, 1) if global_batch_size else None
        if self.epochs:
            return self.epochs * epoch_length if epoch_length else None
        return self.batches or 0


class Searcher(Section):
    """Which trials to run, for how long, and how to rank them."""

    name: Literal["single"]
    """`single` runs one trial."""
    metric: str = Field(min_length=1)
    """The validation metric that ranks checkpoints."""
    smaller_is_better: bool = True
    max_length: Length
    """How long a trial trains."""
    source_trial_id: PositiveCount | None = None
    """Warm-start from this trial's newest checkpoint."""
    source_checkpoint_uuid: str | None = None
    """Warm-start from this checkpoint: one of this home's, or a folder of that name in `checkpoint_storage`."""

    @property
    def has_source(self) -> bool:
        return self.source_trial_id is not None or self.source_checkpoint_uuid is not None

    @model_validator(mode="after")
    def _has_one_source_at_most(self) -> Self:
        if self.source_trial_id is not None and self.source_checkpoint_uuid is not None:
            raise ValueError("source_trial_id and source_checkpoint_uuid cannot be combined. Keep one.")
        return self

    @field_validator("source_checkpoint_uuid")
    @classmethod
    def _is_a_name(cls, uuid: str | None) -> str | None:
        if uuid is not None and not re.fullmatch(r"[\w-]+", uuid):
            raise ValueError(f"expected a checkpoint's uuid, got {uuid!r}. For a path, use --warm-start.")
        return uuid

    @field_validator("max_length")
    @classmethod
    def _is_not_zero(cls, length: Length) -> Length:
        if not (length.batches or length.records or length.epochs):
            raise ValueError("must be at least 1, got 0.")
        return length


def _without_null_bytes(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a null character. Remove it.")
    return text


_PathText = Annotated[str, Field(min_length=1), AfterValidator(_without_null_bytes)]


class CheckpointStorage(Section):
    """Where checkpoints go, and which are kept."""

    type: Literal["shared_fs", "directory"] | None = None
    """Left out, checkpoints go under the home folder."""
    host_path: _PathText | None = None
    """The folder, for `shared_fs`. A relative path starts at the experiment file."""
    storage_path: _PathText | None = None
    """A folder inside `host_path`."""
    container_path: _PathText | None = None
    """The folder, for `directory`."""
    save_trial_latest: Count = 1
    """How many of a trial's newest checkpoints to keep. An unfinished trial keeps at least two."""
    save_trial_best: Count = 1
    """How many of a trial's best validated checkpoints to keep."""
    save_experiment_best: Count = 0
    """How many of the experiment's best validated checkpoints to keep."""
    save_on_rank: Count | None = None
    """The one rank that writes and reads all files. Left out, each rank writes its share."""

    @model_validator(mode="after")
    def _paths_suit_the_type(self) -> Self:
        owners = {"host_path": "shared_fs", "storage_path": "shared_fs", "container_path": "directory"}
        for key, owner in owners.items():
            if getattr(self, key) is not None and self.type != owner:
                raise ValueError(f"{key} needs `type: {owner}`.")
        if self.type and not (self.host_path or self.container_path):
            needed = "host_path" if self.type == "shared_fs" else "container_path"
            raise ValueError(f"type {self.type} needs {needed}, the folder for checkpoints.")
        return self

    def folder(self, relative_to: Path) -> Path | None:
        root = self.host_path or self.container_path
        if root is None:
            return None
        return (relative_to / Path(root).expanduser() / (self.storage_path or "")).resolve()


class Optimizations(Section):
    """How gradients are accumulated and exchanged."""

    aggregation_frequency: PositiveCount = 1
    """Batches per optimizer step."""
    average_aggregated_gradients: bool = True
    """Divide accumulated gradients by `aggregation_frequency`."""
    average_training_metrics: bool = True
    """Average training metrics over the ranks. If false, they are rank 0's."""
    gradient_compression: bool = False
    """Exchange gradients between ranks as fp16."""
    tensor_fusion_threshold: Count = 64
    """For Horovod: the most MiB of gradients in one message."""
    tensor_fusion_cycle_time: Count = 1
    """For Horovod: milliseconds between its looks for messages to send."""
    auto_tune_tensor_fusion: bool = False
    """Let Horovod tune those two. On three or more ranks, runs then no longer repeat bit for bit."""
    grad_updates_size_file: str | None = None
    """No effect."""


class Reproducibility(Section):
    """Seeds."""

    experiment_seed: Count | None = None
    """Decides the trial's seed and its sampled hyperparameters. Left out, it is the clock time."""


class Resources(Section):
    """What a trial occupies."""

    slots_per_trial: Count = 1
    """How many ranks train it, each on a slot. 0 trains on the CPU without taking one."""

    @property
    def ranks(self) -> int:
        return max(self.slots_per_trial, 1)


def _is_assignment(text: str) -> str:
    if not re.fullmatch(r"[^=\s\0]+=[^\0]*", text):
        raise ValueError(f"expected NAME=value, got {text!r}.")
    return text


_Variables = list[Annotated[str, AfterValidator(_is_assignment)]]


class VariablesByDevice(Section):
    """Variables for one kind of slot."""

    cpu: _Variables = []
    cuda: _Variables = []
    gpu: _Variables = []
    """Another name for `cuda`."""
    rocm: _Variables = []
    """No effect: slots are NVIDIA GPUs or cores."""


class Environment(Section):
    """The worker process's environment."""

    environment_variables: Annotated[
        Annotated[_Variables, Tag("<list>")] | Annotated[VariablesByDevice, Tag("<mapping>")],
        Discriminator(lambda raw: "<mapping>" if isinstance(raw, dict | VariablesByDevice) else "<list>"),
    ] = []
    """A list of NAME=value, or such lists under `cpu` and `cuda`."""

    def variables(self, on_gpu: bool) -> dict[str, str]:
        chosen = self.environment_variables
        if isinstance(chosen, VariablesByDevice):
            chosen = chosen.gpu + chosen.cuda if on_gpu else chosen.cpu
        return dict(assignment.split("=", 1) for assignment in chosen)


class Runtime(Section):
    """How the trial is run."""

    backend: Literal["ddp", "zero", "fsdp", "horovod", "xla", "xla_spmd"] | None = None
    """How ranks share the work. Left out, it is `ddp` on several slots."""
    fsdp_blocks: list[Annotated[str, Field(min_length=1)]] | None = None
    """The layers that `fsdp` gathers one at a time: class names, or paths such as `encoder.layers.*`."""
    mesh: dict[Annotated[str, Field(pattern=r"^\w+$")], PositiveCount] | None = None
    """For `xla_spmd`: the size of each axis of devices. Batches are divided along `data`, by default the only one."""
    hang_timeout_seconds: float = Field(default=1800.0, gt=0, allow_inf_nan=False)
    """A trial on several ranks is restarted when it makes no progress for this long."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Autocast training and evaluation to this type. `fp16` also scales the loss."""
    safety_checkpoint_seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Time between safety checkpoints. Left out, it is 2 to 10 minutes, by what a save costs."""


class ExperimentConfig(Section):
    """An experiment for trial-harness."""

    name: str | None = None
    """Left out, it is the name of the trial class."""
    description: str | None = None
    labels: list[str] = []
    entrypoint: str = Field(json_schema_extra={"pattern": ENTRYPOINT_PATTERN})
    """The trial class, as `module:Class`."""
    hyperparameters: dict[str, Any] = {}
    """What `context.get_hparam` returns: constants, ranges to sample from, or mappings of them."""
    data: dict[str, Any] = {}
    """What `context.get_data_config` returns."""
    searcher: Searcher
    scheduling_unit: PositiveCount = 100
    """Batches between reports of training metrics."""
    min_validation_period: Length = Length(batches=0)
    """How often to validate. 0 means only at the end."""
    min_checkpoint_period: Length = Length(batches=0)
    """How often to checkpoint, besides safety checkpoints. 0 means no period."""
    perform_initial_validation: bool = False
    """Validate before the first batch."""
    checkpoint_policy: Literal["best", "all", "none"] = "best"
    """Which validations are followed by a checkpoint."""
    checkpoint_storage: CheckpointStorage = CheckpointStorage()
    optimizations: Optimizations = Optimizations()
    reproducibility: Reproducibility = Reproducibility()
    max_restarts: Count = 5
    """How often a crashed trial is restarted."""
    records_per_epoch: Count = 0
    """For the trial to read. An epoch is always the length of the training loader."""
    resources: Resources = Resources()
    environment: Environment = Environment()
    runtime: Runtime = Runtime()

    @field_validator("entrypoint")
    @classmethod
    def _names_a_class(cls, entrypoint: str) -> str:
        module, _, name = entrypoint.partition(":")
        if module.endswith(".py") or not re.fullmatch(ENTRYPOINT_PATTERN, entrypoint):
            guess = module.removesuffix(".py").replace("/", ".").strip(".") + ":" + name.strip()
            example = guess if re.fullmatch(ENTRYPOINT_PATTERN, guess) else "model_def:MyTrial"
            raise ValueError(f"expected module:Class, got {entrypoint!r}. Write it like {example}.")
        return entrypoint

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump()
