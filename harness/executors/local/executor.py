"""Runs attempts as processes on this machine. They outlive a scheduler, and the next one adopts them."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from harness.config.experiment import ExperimentConfig
from harness.executors.base import LOST_WITH_THE_SCHEDULER, Executor, Exit, own_variables
from harness.executors.devices.tpu import tpu_slots
from harness.executors.devices.visible import seeing_only
from harness.executors.local.opening_imports import opening_imports
from harness.executors.local.slots import core_count, slots_for
from harness.executors.local.warm_parent import WarmParent
from harness.executors.local.warm_requests import FOR_A_CLASS, FOR_A_COMMAND, early_and_late
from harness.executors.sampling import note_place, sample_in_the_background
from harness.policy.slots import gpus_of
from harness.protocol.attempt_folder import ATTEMPT_VARIABLE, AttemptFolder
from harness.protocol.events import Ended
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.exits import ExitWatch
from harness.protocol.supervision.signals import PAUSE_SIGNALS
from harness.protocol.worker_variables import worker_command, worker_environment
from harness.records import AttemptRecord, Launch
from harness.store.home import Home
from harness.store.network_fs import is_shared
from harness.system.files import has_appeared
from harness.system.locks import holder_of, is_held, sign, try_lock
from harness.system.memory import peak_of

_MOST_IDLE_PARENTS = 8  # one for each GPU of a large machine
_IDLE_SECONDS = 60  # Each holds some hundred megabytes.


@dataclass
class _Worker:
    """A worker that this scheduler has started."""

    folder: AttemptFolder
    python: str
    environment: dict[str, str]
    lock: int | None  # The scheduler holds this descriptor until the worker is known to have it.
    parent: WarmParent | None = None
    process: "subprocess.Popen[bytes] | None" = None  # It is set only for a worker that was started cold.
    code: int | None = None
    peak_bytes: int = 0
    exit_watch: ExitWatch = field(default_factory=ExitWatch)

    def poll(self) -> None:
        """Reap a worker that was started cold. `Popen.poll` would not tell how much memory it had used."""
        assert self.process is not None
        if self.code is None and (ended := os.wait4(self.process.pid, os.WNOHANG))[0]:
            self.process.returncode = self.code = os.waitstatus_to_exitcode(ended[1])
            self.peak_bytes = peak_of(ended[2])

    def release_lock(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
            self.lock = None

    def has_started_as(self, pid: int) -> None:
        assert self.lock is not None
        with contextlib.suppress(OSError):  # The disk is full.
            sign(self.lock, pid)
        self.release_lock()


class LocalExecutor(Executor):
    name = "local"

    @classmethod
    def launch_for(cls, config: ExperimentConfig, home: Home, in_foreground: bool) -> Launch:
        slots = tpu_slots(config) or slots_for(config.resources.slots_per_trial)
        host = socket.gethostname() if is_shared(home.root) else None
        return Launch(sys.executable, own_variables(), slots, core_count(), cls.name, host=host)

    @classmethod
    def has_started(cls, folder: AttemptFolder) -> bool:
        return has_appeared(folder.lock)

    @classmethod
    def may_be_running(cls, folder: AttemptFolder) -> bool:
        return is_held(folder.lock)

    def __init__(self, preloads: Sequence[str] = ()) -> None:
        """The warm processes of trial classes import the modules in `preloads` as well as their usual ones."""
        self._preloads = preloads
        self._workers: dict[str, _Worker] = {}
        self._parents: list[tuple[object, WarmParent]] = []  # The most recently used comes last.
        self._seen_alive: set[AttemptFolder] = set()
        self._sampled: set[AttemptFolder] = set()

    def start(
        self, folder: AttemptFolder, spec: AttemptSpec, launch: Launch, variables: Mapping[str, str], slots: list[str]
    ) -> None:
        environment = worker_environment(seeing_only(gpus_of(slots), variables), spec)
        # The lock is taken here and inherited by the worker, so there is no moment when a live worker looks dead.
        lock = try_lock(folder.lock)
        assert lock is not None, "attempts are numbered, so the folder is new"
        folder.log.touch()
        note_place(folder.resources(0), list(dict.fromkeys(gpus_of(slots))))
        worker = _Worker(folder, launch.python, environment | {ATTEMPT_VARIABLE: str(folder.path)}, lock)
        early, late = early_and_late(worker.environment)
        if spec.config.entry.is_a_command:
            imports = [FOR_A_COMMAND, *opening_imports(spec, environment)]
        else:
            imports = [FOR_A_CLASS, *self._preloads]
        parent = None
        with contextlib.suppress(OSError):  # The cold start fails in the same way, and gives up the lock.
            parent = self._parent_for(launch.python, early, imports) if sys.platform == "linux" else None
        if parent is not None and parent.ask(late, lock):
            worker.parent = parent
        else:
            _start_cold(worker)
        self._workers[str(folder.path)] = worker

    def _parent_for(self, python: str, environment: dict[str, str], imports: list[str]) -> WarmParent:
        key = python, environment, imports
        found = next((parent for known, parent in self._parents if known == key and parent.takes_more), None)
        chosen = found or WarmParent(python, environment, imports)
        others = [each for each in self._parents if each[1] is not chosen]
        busy = [worker.parent for worker in self._workers.values()]
        idle = [parent for _, parent in others if parent not in busy]
        for parent in idle:
            if not parent.takes_more or parent in idle[:-_MOST_IDLE_PARENTS]:
                parent.close()
        self._parents = [*(each for each in others if each[1].is_there or each[1] in busy), (key, chosen)]
        return chosen

    def wait(self, seconds: float) -> None:
        """Wait that long, or until a warm process has news, so that a free slot is filled at once."""
        busy, now = [worker.parent for worker in self._workers.values()], time.monotonic()
        for _, parent in self._parents:
            if parent in busy:
                parent.used_at = now
            elif parent.is_there and now > parent.used_at + _IDLE_SECONDS:
                parent.close()
        for parent in select.select([each for _, each in self._parents if each.is_there], [], [], seconds)[0]:
            self._hear_from(parent)

    def _hear_from(self, parent: WarmParent) -> None:
        for news, path, number in parent.answers():
            if (worker := self._workers.get(path)) is None:
                continue
            if news == "started":
                worker.has_started_as(number)
            elif news == "used":
                worker.peak_bytes = number
            elif news == "exited":
                worker.code = number
            else:
                parent.takes_more, worker.parent = False, None

    def is_alive(self, folder: AttemptFolder) -> bool:
        if (worker := self._workers.get(str(folder.path))) is None:
            if alive := is_held(folder.lock):
                self._seen_alive.add(folder)
            return alive
        self._seen_alive.add(folder)
        if worker.parent is not None:
            self._hear_from(worker.parent)
        if worker.lock is not None and not (worker.parent and worker.parent.is_there):
            _start_cold(worker)
        if worker.process is not None:
            worker.poll()
        elif worker.parent and not worker.parent.is_there:
            return worker.code is None and is_held(folder.lock)
        return worker.code is None

    def sample_usage(self, folder: AttemptFolder, slots: list[str]) -> None:
        if folder not in self._sampled and (pid := holder_of(folder.lock)) and pid != os.getpid():
            self._sampled.add(folder)
            sample_in_the_background(folder.resources(0), pid, list(dict.fromkeys(gpus_of(slots))))

    def kill(self, folder: AttemptFolder) -> None:
        with contextlib.suppress(OSError):
            folder.abort.touch()
        if self.is_alive(folder) and (pid := holder_of(folder.lock)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def clean_up(self, folder: AttemptFolder, attempt: AttemptRecord) -> Exit:
        worker = self._workers.pop(str(folder.path), None)
        if worker is not None:
            worker.release_lock()  # It was given up before it had a process.
        was_witnessed = folder in self._seen_alive
        self._seen_alive.discard(folder)
        self._sampled.discard(folder)
        if session := holder_of(folder.lock):
            _kill_session(session, folder, was_witnessed)
        if not was_witnessed:  # it was gone before this scheduler began, as after a reboot
            return Exit(LOST_WITH_THE_SCHEDULER)
        return Exit(_ending_for(worker))

    def close(self) -> None:
        while self._parents:
            self._parents.pop()[1].close()
        for worker in self._workers.values():
            worker.release_lock()


def _start_cold(worker: _Worker) -> None:
    assert worker.lock is not None
    try:
        with worker.folder.log.open("ab") as log:
            worker.process = subprocess.Popen(
                worker_command(worker.python, worker.folder, worker.lock),
                cwd=worker.folder.path,
                env=worker.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[worker.lock],
                start_new_session=True,
            )
    except OSError:
        worker.release_lock()
        raise
    worker.parent = None
    worker.has_started_as(worker.process.pid)


def _kill_session(session: int, folder: AttemptFolder, was_witnessed: bool) -> None:
    """End what a dead worker left running, such as loader workers and torchrun's ranks."""
    ran_a_command = has_appeared(folder.pythons(node=0))
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            # Unless the worker was there a moment ago, its id may be a stranger's by now.
            is_in_the_session = os.getsid(pid) == session and (was_witnessed or _belongs_to(pid, folder))
            if is_in_the_session or (ran_a_command and _is_a_rank_of(pid, folder)):
                os.kill(pid, signal.SIGKILL)


def _is_a_rank_of(pid: int, folder: AttemptFolder) -> bool:
    """Return whether torchrun started the process for this attempt. It gives each rank a session of its own."""
    variables = psutil.Process(pid).environ()
    return variables.get(ATTEMPT_VARIABLE) == str(folder.path) and "TORCHELASTIC_RUN_ID" in variables


def _ending_for(worker: _Worker | None) -> Ended:
    """Return the ending for a worker's exit code. An adopted worker's is unknown, as its parent was another process."""
    if worker is None or (code := worker.code) is None:
        return Ended("failed", "The worker died without saying why.")
    if -code in PAUSE_SIGNALS:
        return Ended("paused", "The worker was asked to stop while it was starting, which spends no restart.")
    return Ended("failed", worker.exit_watch.describe("The worker", code, worker.peak_bytes))


def _belongs_to(pid: int, folder: AttemptFolder) -> bool:
    """Return whether the process is the attempt's. A fork shows its parent's variables, so its open log counts too."""
    process = psutil.Process(pid)
    outputs = [file.path for file in process.open_files()]
    return process.environ().get(ATTEMPT_VARIABLE) == str(folder.path) or str(folder.log) in outputs
