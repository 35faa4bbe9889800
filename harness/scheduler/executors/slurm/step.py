"""One attempt's tasks, as a step of the job."""

import subprocess
import time
from collections.abc import Callable, Mapping
from typing import TextIO

from harness.attempt.events import Ended
from harness.attempt.folder import ATTEMPT_VARIABLE, AttemptFolder
from harness.attempt.rank_folder import RankEnding
from harness.attempt.spec import AttemptSpec
from harness.runtime.ranks.hangs import seconds_between_looks
from harness.runtime.ranks.log_relay import LogRelay
from harness.runtime.ranks.supervisor import Rank, Supervisor
from harness.runtime.task import CANNOT_SEE_THE_HOME, outcome_folder

_SECONDS_TO_END = 5
# srun would take these over from the job, and they are for another layout of tasks.
_OF_THE_JOBS_LAYOUT = (
    *(
        "SLURM_NTASKS",
        "SLURM_NPROCS",
        "SLURM_NNODES",
        "SLURM_CPUS_PER_TASK",
        "SLURM_TRES_PER_TASK",
        "SLURM_GPUS_PER_TASK",
    ),
    *("SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "SRUN_CPUS_PER_TASK", "SLURM_HOSTFILE"),
)


class Step(Supervisor):
    def __init__(
        self, folder: AttemptFolder, spec: AttemptSpec, log: TextIO, on_tick: Callable[[], Ended | None]
    ) -> None:
        self._is_a_command = spec.config.entry.trial_class is None
        self._hosts = [node.name for node in spec.nodes for _ in range(1 if self._is_a_command else node.ranks)]
        tasks = [Rank(task, outcome_folder(folder, spec, task)) for task in range(len(self._hosts))]
        super().__init__(spec, tasks, LogRelay(log, tags_ranks=len(tasks) > 1 and not self._is_a_command))
        self._folder = folder
        self._on_tick = on_tick

    def start(self, python: str, environment: Mapping[str, str]) -> None:
        """Each task goes to the node that is named for it, and sees all of the job's cores and GPUs there."""
        (hosts := self._folder.path / "hosts").write_text("".join(f"{host}\n" for host in self._hosts))
        kept = {name: value for name, value in environment.items() if not name.startswith(_OF_THE_JOBS_LAYOUT)}
        layout = f"--nodes={len(self._spec.nodes)}", f"--ntasks={len(self._hosts)}", "--distribution=arbitrary"
        sharing = "--overlap", "--overcommit", "--cpu-bind=none", "--mpi=none"
        streams = "--label", "--input=none", "--export=ALL", "--kill-on-bad-exit=1", "--wait=0"
        self._srun = subprocess.Popen(
            ["srun", *layout, *sharing, *streams, python, "-P", "-m", "harness.runtime.task", str(self._folder.path)],
            env=kept | {"SLURM_HOSTFILE": str(hosts), ATTEMPT_VARIABLE: str(self._folder.path)},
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
        if code is None:
            return
        if code == CANNOT_SEE_THE_HOME:
            lost = RankEnding(
                "broken", "A node cannot see the home. Set HARNESS_HOME to a folder that all nodes mount."
            )
        else:
            # Dated last, since srun ends the other tasks when one has failed.
            lost = RankEnding(
                "failed",
                f"Its task is gone, as when its node fails (srun: code {code}).",
                lost_a_peer=True,
                is_silent=True,
            )
        for rank in self._ranks:
            rank.ending, rank.is_alive = rank.ending or lost, False

    def _is_cut_short(self) -> Ended | None:
        return self._on_tick()

    def _has_pulses(self) -> bool:
        """A launcher watches its own ranks, and one rank alone waits for no other."""
        return not self._is_a_command and len(self._ranks) > 1

    def _have_stacks_dumped(self) -> None:
        self._folder.stacks_wanted.touch()
        time.sleep(1 + 5 * seconds_between_looks(self._spec))

    def _kill_all(self) -> None:
        if self._srun.poll() is not None:
            return
        self._folder.abort.touch()
        for end in (self._srun.terminate, self._srun.kill):  # at the first, it kills its tasks
            end()
            deadline = time.monotonic() + _SECONDS_TO_END
            while self._srun.poll() is None and time.monotonic() < deadline:
                self._relay.pump(0.05)
