"""The experiment file's keys and defaults. The docstrings become the editor schema's descriptions."""

import copy
import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag
from pydantic.json_schema import SkipJsonSchema

from harness.config.secrets import Secrets, secrets_of, without_secret_keys, without_secrets
from harness.config.sections.base import Count, PositiveCount, Section
from harness.config.sections.checkpoint_storage import CheckpointStorage
from harness.config.sections.entrypoint import Entrypoint, check_entrypoint, parse_entrypoint
from harness.config.sections.hyperparameters import map_leaves
from harness.config.sections.length import Length
from harness.config.sections.notify import Notify
from harness.config.sections.searcher import Searcher
from harness.config.sections.slurm import Slurm, SlurmName
from harness.text import HIDDEN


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
    """For Horovod: how many milliseconds it waits between checks for messages to send."""
    auto_tune_tensor_fusion: bool = False
    """Let Horovod tune the fusion threshold and cycle time. Runs on three or more ranks then do not repeat exactly."""
    grad_updates_size_file: str | None = None
    """This key has no effect."""


class Reproducibility(Section):
    """What makes an experiment repeatable."""

    experiment_seed: Count | None = None
    """This decides each trial's seed and its sampled hyperparameters. Left out, it is drawn at random."""
    deterministic_kernels: bool = True
    """Have torch use only kernels that repeat bit for bit. Without them a trial may be faster, and is not exact."""

    def with_seed(self, seed: int | None) -> "Reproducibility":
        return self.model_copy(update={"experiment_seed": seed})


class Resources(Section):
    """What a trial occupies."""

    slots_per_trial: Count = 1
    """How many ranks train a trial, each on a slot. 0 trains on the CPU without taking one."""
    max_slots: PositiveCount | None = None
    """The most slots that all the experiment's trials hold at once."""
    priority: Count = 42
    """A smaller number is more urgent, and pauses trials with a larger one."""
    preemptible: bool | None = None
    """Whether other experiments may pause its trials. Left out, they may not pause a script that has never saved."""
    resource_pool: SlurmName | None = None
    """Slurm's partition."""
    is_single_node: bool | None = None
    """On Slurm, keep a trial's ranks on one node."""

    @property
    def ranks(self) -> int:
        return max(self.slots_per_trial, 1)


def _check_assignment(text: str) -> str:
    if not re.fullmatch(r"[^=\s\0]+=[^\0]*", text):
        name = re.match(r"[A-Z][A-Z\d_]*\b", text)  # the rest may be a secret
        raise ValueError(f"expected NAME=value, got {HIDDEN if name is None else f'{name[0]} without its `=`'}.")
    return text


_Variables = list[Annotated[str, AfterValidator(_check_assignment)]]


class VariablesByDevice(Section):
    """Variables for one kind of slot."""

    cpu: _Variables = []
    cuda: _Variables = []
    gpu: _Variables = []
    """Another name for `cuda`."""
    rocm: _Variables = []
    """A trial gets these variables when it runs on AMD's GPUs."""


class Environment(Section):
    """The worker process's environment."""

    environment_variables: Annotated[
        Annotated[_Variables, Tag("<list>")] | Annotated[VariablesByDevice, Tag("<mapping>")],
        Discriminator(lambda raw: "<mapping>" if isinstance(raw, dict | VariablesByDevice) else "<list>"),
    ] = []
    """A list of NAME=value, or such lists under `cpu`, `cuda` and `rocm`."""

    def variables(self, on_gpu: bool) -> dict[str, str]:
        chosen = self.environment_variables
        if isinstance(chosen, VariablesByDevice):
            is_amds = Path("/dev/kfd").exists() and not Path("/dev/nvidiactl").exists()
            chosen = chosen.cpu if not on_gpu else chosen.rocm if is_amds else chosen.gpu + chosen.cuda
        return dict(assignment.split("=", 1) for assignment in chosen)


def _check_linked_path(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in text:
        raise ValueError(f"expected a path inside the code folder, got {text!r}. An absolute path needs no link.")
    return str(path)


class Runtime(Section):
    """How the trial is run."""

    executor: Literal["local", "slurm"] | None = None
    """Where trials run. Left out, on this machine, or in the Slurm allocation that `harness run` is called in."""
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
    """Time between safety checkpoints. Left out, it follows from what a save costs and from its size."""
    restart_delay_seconds: float = Field(default=2.0, ge=0, allow_inf_nan=False)
    """The wait before the second restart in a row. It doubles for each further one, up to 5 minutes."""
    max_skipped_steps: Count = 0
    """How many optimizer steps to leave out because they make weights NaN or infinite. One more ends the trial."""
    attach: bool = True
    """Give a script's transformers or Lightning trainer metrics, checkpoints and an exact resume."""
    share_gpus: bool = False
    """Use a GPU even if another process or home holds it."""
    linked_paths: list[Annotated[str, AfterValidator(_check_linked_path)]] = []
    """Files and folders in the code folder that trials read and write in place, and get no copy of."""


class ExperimentConfig(Section):
    """An experiment for trial-harness."""

    name: str | None = None
    """Left out, it is the description, or the name of the trial class or script."""
    description: str | None = None
    labels: list[str] = []
    entrypoint: Annotated[str | list[str], BeforeValidator(check_entrypoint)]
    """The trial class, as `module:Class`, or a command, in which `{{name}}` stands for a hyperparameter."""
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
    """How many times in a row a crashed trial is restarted, with no new checkpoint in between."""
    preemption_timeout: float = Field(default=3600.0, gt=0, allow_inf_nan=False)
    """Seconds after which a trial that was asked to pause or stop is killed."""
    records_per_epoch: Count = 0
    """Only the trial's own code reads this. An epoch is always the length of the training loader."""
    resources: Resources = Resources()
    environment: Environment = Environment()
    runtime: Runtime = Runtime()
    slurm: Slurm = Slurm()
    notify: Notify = Notify()
    ignored: SkipJsonSchema[dict[str, Any]] = {}  # Determined's keys that do nothing here. Trials may read them

    @property
    def entry(self) -> Entrypoint:
        return parse_entrypoint(self.entrypoint)

    @property
    def secrets(self) -> Secrets:
        sections = {"entrypoint", "environment", "checkpoint_storage", "slurm", "notify", "data", "hyperparameters"}
        return secrets_of(self.model_dump(include=sections))

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump()

    def as_shown(self) -> dict[str, Any]:
        """Return the config with its secrets hidden, for anything that leaves the home."""
        return without_secrets(self.model_dump(exclude={"ignored"}))

    def as_trials_see_it(self) -> dict[str, Any]:
        """Return the config in Determined's shape, with the ignored keys and every hyperparameter in its long form."""
        values = without_secret_keys(self.model_dump(exclude={"ignored"}))
        values.update(bind_mounts=[], debug=False, profiling={"enabled": False})
        values["optimizations"]["mixed_precision"] = "O0"
        for name, value in self.ignored.items():
            section, _, key = name.rpartition(".")
            (values[section] if section else values)[key] = copy.deepcopy(value)
        long_form = map_leaves(self.hyperparameters, lambda _, leaf: leaf.model_dump(exclude_unset=True))
        return values | {"hyperparameters": long_form}
