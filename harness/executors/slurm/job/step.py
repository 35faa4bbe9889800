"""One attempt's tasks, as a step of the job."""

import re
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import TextIO

from harness.executors.slurm.commands import on_its_own_cluster
from harness.executors.slurm.job.attempt import stack_request
from harness.executors.slurm.job.gpus import allotted_gpus, has_gpus_by_task
from harness.executors.slurm.task import CANNOT_SEE_THE_HOME, outcome_folder
from harness.protocol.attempt_folder import ATTEMPT_VARIABLE, AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.heartbeat import seconds_between_looks
from harness.protocol.supervision.rank_folder import RankEnding
from harness.worker.log_relay import LogRelay
from harness.worker.supervisor import Rank, Supervisor

_SECONDS_TO_END = 5
# srun would take these over from the job, and they are for another layout of tasks.
_OF_THE_JOBS_LAYOUT = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|NNODES|JOB_NUM_NODES|(CPUS|TRES|GPUS)_PER_TASK|GPUS|GPUS_PER_SOCKET|TRES_BIND|CPU_BIND.*"
    r"|GPU_BIND|CPUS_PER_GPU|DISTRIBUTION|HOSTFILE)|SRUN_CPUS_PER_TASK"
)
_LABEL = re.compile(r" *(\d+): ?(.*)", re.DOTALL)
_LOST_TASKS = re.compile(r"srun: error: \S+: tasks? ([\d,-]+): (.+)")
_NO_NEWS = re.compile(
    r"srun: (got SIGCONT|forcing job term|.* lacks support for cpu binding)|.*\[c10d\] The hostname of"
)


class _SrunOutput(LogRelay):
    """Relays srun's one stream, in which each line is labelled with its task."""

    def __init__(self, log: TextIO, tags_ranks: bool) -> None:
        super().__init__(log, tags_ranks)
        self.lost_tasks: dict[int, str] = {}  # It maps each lost task to what srun said of it.

    def relay_line(self, rank: int | None, line: str) -> None:
        if label := _LABEL.fullmatch(line):
            rank, line = int(label[1]), label[2]
        elif lost := _LOST_TASKS.match(line):
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", lost[1]):
                self.lost_tasks |= dict.fromkeys(range(int(first), int(last or first) + 1), lost[2])
        if not _NO_NEWS.match(line):
            super().relay_line(rank, line)


class Step(Supervisor):
    def __init__(
        self, folder: AttemptFolder, spec: AttemptSpec, log: TextIO, on_tick: Callable[[], Ended | None]
    ) -> None:
        self._is_a_command = spec.config.entry.is_a_command
        self._hosts = [node.name for node in spec.nodes for _ in range(1 if self._is_a_command else node.ranks)]
        tasks = [Rank(task, outcome_folder(folder, spec, task)) for task in range(len(self._hosts))]
        self._output = _SrunOutput(log, tags_ranks=len(tasks) > 1 and not self._is_a_command)
        super().__init__(spec, tasks, self._output)
        self._folder = folder
        self._on_tick = on_tick

    def start(self, python: str, environment: Mapping[str, str]) -> None:
        """Start each task on the node that is named for it, where it sees all of the job's cores and GPUs."""
        (hosts := self._folder.path / "hosts").write_text("".join(f"{host}\n" for host in self._hosts))
        kept = {name: value for name, value in environment.items() if not _OF_THE_JOBS_LAYOUT.fullmatch(name)}
        layout = [f"--ntasks={len(self._hosts)}", "--distribution=arbitrary"]  # Slurm 23.11 refuses --nodes here.
        if has_gpus_by_task(environment) or environment.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_SOCKET"}:
            layout.append(f"--gpus-per-node={allotted_gpus(environment)}")
        sharing = "--overlap", "--overcommit", "--cpu-bind=none", "--mpi=none"
        # Without the last two options, srun would end the other tasks with a signal that looks like a preemption's.
        streams = "--label", "--input=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"
        self._srun = subprocess.Popen(
            [
                "srun",
                *layout,
                *sharing,
                *streams,
                python,
                "-P",
                "-m",
                "harness.executors.slurm.task",
                str(self._folder.path),
            ],
            env=on_its_own_cluster(kept) | {"SLURM_HOSTFILE": str(hosts), ATTEMPT_VARIABLE: str(self._folder.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._srun.stdout is not None
        self._relay.follow(self._srun.stdout.fileno(), None)

    def _refresh(self) -> None:
        code = self._srun.poll()
        for rank in self._ranks:
            rank.ending = rank.ending or rank.folder.read_ending()
        for rank in self._ranks:
            if said := self._output.lost_tasks.get(rank.number) or (code is not None and f"code {code}"):
                rank.ending, rank.is_alive = rank.ending or _ending_of_a_lost_task(said), False

    def _is_cut_short(self) -> Ended | None:
        return self._on_tick()

    def _has_heartbeats(self) -> bool:
        """Return False for a command, whose launcher watches its ranks, and for one rank, which waits for no other."""
        return not self._is_a_command and len(self._ranks) > 1

    def _have_stacks_dumped(self) -> None:
        stack_request(self._folder).touch()
        time.sleep(1 + 5 * seconds_between_looks(self._spec))

    def _kill_all(self) -> None:
        if self._srun.poll() is not None:
            return
        self._folder.abort.touch()
        for end in (self._srun.terminate, self._srun.kill):  # On SIGTERM, srun kills its tasks.
            end()
            deadline = time.monotonic() + _SECONDS_TO_END
            while self._srun.poll() is None and time.monotonic() < deadline:
                self._relay.pump(0.05)


def _ending_of_a_lost_task(said: str) -> RankEnding:
    if said.endswith(f"code {CANNOT_SEE_THE_HOME}"):
        return RankEnding("broken", "A node cannot see the home. Set HARNESS_HOME to a folder that all nodes mount.")
    # What any task has said for itself is the better explanation.
    message = f"Its task is gone, as when it is killed or its node fails (srun: {said})."
    return RankEnding("failed", message, lost_a_peer=True, is_silent=True)
