import itertools
import re
import shlex
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from harness.config.sections.base import PositiveCount, Section

_LAYOUT = "Use resources.slots_per_trial and slurm.slots_per_node."
# The options that harness sets itself, each group with what to do instead.
_RESERVED = {
    ("--nodes", "-N", "--ntasks", "-n", "--ntasks-per-node", "--tasks-per-node"): _LAYOUT,
    ("--output", "-o", "--error", "-e"): "`harness trial logs` has the output.",
    ("--array", "-a"): "Use a grid search.",
    ("--export",): "A job gets the command's variables, and environment.environment_variables.",
    ("--chdir", "-D", "--wrap", "--wait", "-W", "--parsable", "--test-only", "--clusters", "-M"): "Remove it.",
}


def sbatch_options(entries: Sequence[str]) -> list[tuple[str, str | None]]:
    """Return names and values. A bare word is the last option's value, so sbatch never takes it for a script."""
    options: list[tuple[str, str | None]] = []
    for word in (word for entry in entries for word in _words(entry)):
        if match := re.fullmatch(r"(--[\w-]+)(?:=(.*))?|(-[A-Za-z])(.+)?", word, re.DOTALL):
            options.append((match[1] or match[3], match[2] if match[1] else match[4]))
        elif options and options[-1][1] is None:
            options[-1] = options[-1][0], word
        else:
            raise ValueError(f"{word!r} is no option of sbatch's. Write each like --mem=4G.")
    return options


def _words(entry: str) -> list[str]:
    """Split an entry as on an #SBATCH line, or else into one option and the rest of the text as its value."""
    try:
        words = shlex.split(entry)
    except ValueError:
        words = []
    pairs = itertools.pairwise(words)
    if words and all(word.startswith("-") or re.fullmatch(r"--[\w-]+|-\w", before) for before, word in pairs):
        return words
    return re.split(r"(?<=\w)\s+", entry.strip(), maxsplit=1) if re.match(r"\s*-[\w-]+\s", entry) else [entry.strip()]


def _check_sbatch_args(entries: list[str]) -> list[str]:
    if "\0" in "".join(entries):
        raise ValueError("holds a null character. Remove it.")
    for name, _ in sbatch_options(entries):
        for names, fix in _RESERVED.items():
            if name in names:
                raise ValueError(f"{name} is set by harness. {fix}")
    return entries


def _check_time(limit: object) -> object:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", str(limit)):
        raise ValueError(f"expected minutes, or a time such as 4:00:00 or 2-12, got {limit!r}.")
    return limit


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w.,+-]*", name):
        raise ValueError(f"expected one of the cluster's names, got {name!r}. `sinfo -o '%P %G'` lists them.")
    return name


SlurmName = Annotated[str, AfterValidator(_check_name)]


class Slurm(Section):
    """The settings of the jobs that `runtime.executor: slurm` submits."""

    slots_per_node: PositiveCount | None = None
    """A trial's ranks on each node. Left out, as many GPUs as a node has, or wherever Slurm finds cores."""
    gpu_type: SlurmName | None = None
    """The type of GPU to ask for, as in `--gres=gpu:TYPE:N`."""
    sbatch_args: Annotated[list[str], AfterValidator(_check_sbatch_args)] = []
    """Further options for sbatch, such as `--mem=32G`."""
    time_limit: Annotated[str | int, BeforeValidator(_check_time)] | None = None
    """The limit for each run of the job, as for `--time`. A trial that needs longer saves and is requeued."""
    seconds_to_save: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """How long before the time limit a trial is paused. Left out, 300, or a quarter of a shorter limit."""

    def option(self, *names: str) -> str | None:
        """Return the last value that `sbatch_args` gives to an option with one of these names."""
        return next((value or "" for name, value in reversed(sbatch_options(self.sbatch_args)) if name in names), None)
