"""Slurm's programs, and what they print."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from harness.errors import HarnessError, cause_of

_SECONDS = 120
_PASSING = re.compile(
    r"Unable to contact|timed out|[Cc]onnection (refused|failure|reset)|Zero Bytes|temporarily|try again|standby mode"
    r"|MaxSubmit|job submit limit|Communication|Protocol authentication error|Unexpected message"
    r"|submissions? .*disabled"
)
# Slurm gives these to a job, and would apply them to one that is submitted from inside it.
_OF_A_JOB = re.compile(r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SLURMD_|SRUN_|SQUEUE_|SINFO_|SCANCEL_")


class SlurmRefused(HarnessError):
    """Slurm has refused a request, and would refuse it again."""


class SlurmUnreachable(HarnessError):
    """Slurm cannot take a request now, and may take it later."""


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _OF_A_JOB.match(name)}


@dataclass(frozen=True)
class ListedJob:
    state: str
    reason: str
    was_preempted: bool
    seconds_left: float
    limit: float


class Slurm:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = outside_any_job(environment)

    @property
    def cluster(self) -> tuple[str | None, str | None]:
        """A key that is equal for two environments that reach the same controller."""
        return self.path_of("squeue"), self._environment.get("SLURM_CONF")

    def path_of(self, program: str) -> str | None:
        return shutil.which(program, path=self._environment.get("PATH"))

    def run(self, program: str, *arguments: str) -> str:
        try:
            done = subprocess.run(
                [self.path_of(program) or program, *arguments],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SECONDS,
                check=False,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise SlurmUnreachable(f"{program} did not answer in {_SECONDS} seconds") from None
        except OSError as error:
            raise SlurmRefused(f"Cannot run {program}: {cause_of(error)}") from None
        if done.returncode:
            said = " ".join(done.stderr.split()).rstrip(".") or f"{program} ended with code {done.returncode}"
            raise (SlurmUnreachable if done.returncode < 0 or _PASSING.search(said) else SlurmRefused)(said)
        return done.stdout

    def jobs(self, only: str | None = None) -> dict[str, ListedJob]:
        """Return all of this user's jobs, from one call. Slurm forgets a job some minutes after its end."""
        fields = ",".join(f"{name}:0|" for name in ("JobID", "State", "PreemptTime", "TimeLeft", "TimeLimit", "Reason"))
        which = f"--jobs={only}" if only else "--me"
        rows = (line.split("|") for line in self.run("squeue", "-ah", "--states=all", which, "-O", fields).splitlines())
        return {
            number.strip(): ListedJob(state, reason, preempted[:1].isdigit(), _seconds(left), _seconds(limit))
            for number, state, preempted, left, limit, reason, *_ in (row for row in rows if len(row) >= 6)
        }

    def addresses(self, nodes: str) -> dict[str, str]:
        """Return the address of each node in a list such as `n[1-2]`, in Slurm's order."""
        names = self.run("scontrol", "show", "hostnames", nodes).split()
        listing = self.run("scontrol", "-ao", "show", "node", nodes) if len(names) > 1 else ""
        found = dict(re.findall(r"NodeName=(\S+) .*?NodeAddr=(\S+)", listing))
        return {name: found.get(name, name) for name in names}

    def most_gpus_on_a_node(self, partition: str | None, gpu_type: str | None) -> int:
        """Return the most GPUs that a node of that partition has, or a node of the default one."""
        rows = (line.split() for line in self.run("sinfo", "-ah", "-o", "%P %G").splitlines())
        counts = [0]
        for name, resources in (row for row in rows if len(row) == 2):
            if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
                gpus = re.findall(r"\bgpu:(?:([^:,(]+):)?(\d+)", re.sub(r"\(.*?\)", "", resources))
                counts.append(sum(int(count) for kind, count in gpus if gpu_type in (None, kind)))
        return max(counts)


def _seconds(text: str) -> float:
    """Parse `[DAYS-][HOURS:]MINUTES:SECONDS`. A limit that has passed is INVALID."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text.strip())):
        return 0 if text.strip() == "INVALID" else float("inf")
    return sum(int(count or 0) * size for count, size in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def counts_by_node(text: str) -> list[int]:
    """Parse a variable's value such as `2(x3),1`."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]
