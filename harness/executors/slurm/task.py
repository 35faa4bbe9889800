"""One of srun's tasks: `python -m harness.executors.slurm.task FOLDER`.

It forks a rank, or this node's run of a command, and stays beside it to take Slurm's signals, to tell of a silent
death, and to end it once the attempt is fenced.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

from harness.checkpoint.stores.remote import StoreUnreachable
from harness.executors.sampling import note_place, sample_in_the_background
from harness.executors.slurm.job.attempt import note_signal, stack_request
from harness.executors.slurm.job.folder import SLURMS_SIGNALS
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.faults import Fault
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.exits import ExitWatch
from harness.protocol.supervision.heartbeat import seconds_between_looks
from harness.protocol.supervision.rank_folder import RankEnding, RankFolder
from harness.system.disks import MARKER
from harness.system.files import exists_uncached
from harness.system.garbage import importing_for_good
from harness.system.memory import peak_of
from harness.training.distributed.network import places_on, ranks_by_node, settle_on_node
from harness.training.state import object_store
from harness.worker.command.runner import run_on_this_node
from harness.worker.fast_exit import fast_exit
from harness.worker.forking import die_with_parent
from harness.worker.hangs import STACK_SIGNAL, answer_with_stacks

CANNOT_SEE_THE_HOME = os.EX_CONFIG
_SECONDS_TO_APPEAR = 10  # A new file may take this long to show on a network disk.


def outcome_folder(folder: AttemptFolder, spec: AttemptSpec, task: int) -> RankFolder:
    return folder.task(task) if spec.config.entry.is_a_command else folder.rank(task)


def main(folder: AttemptFolder) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, SLURMS_SIGNALS)  # until each process has its handlers
    task, node_name = int(os.environ["SLURM_PROCID"]), os.environ["SLURMD_NODENAME"]
    if not _appears(folder.spec):
        print(f"Node {node_name} cannot see {folder.path}.", file=sys.stderr)
        return CANNOT_SEE_THE_HOME
    spec = AttemptSpec.read(folder.spec)
    own = outcome_folder(folder, spec, task)
    (lifeline, our_end), exit_watch = os.pipe(), ExitWatch()
    if pid := os.fork():
        note_place(folder.resources(task), gpus := _gpus_to_sample(spec, node_name), node_name)
        sample_in_the_background(folder.resources(task), pid, gpus)
        if (code := _watch(pid, folder, spec)) is not None:
            how = exit_watch.describe(f"Its process on {node_name}", code, peak_of(os.wait4(pid, 0)[2]))
            own.write_ending(RankEnding("failed", how, is_silent=True))
        return 0  # or srun would kill the others before they have had their say
    os.close(our_end)
    os.setpgid(0, 0)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    answer_with_stacks(own)
    die_with_parent(lifeline)
    own.write_ending(_work(folder, spec, task, node_name))
    return 0


def _gpus_to_sample(spec: AttemptSpec, node_name: str) -> list[str]:
    """Return the trial's GPUs on this node, which its first task samples for all."""
    if not spec.on_gpu or os.environ.get("SLURM_LOCALID", "0") != "0":
        return []
    node = next(each for each in spec.nodes if each.name == node_name)
    chosen = node.gpus or range(node.ranks)
    visible = _visible_gpus(max(chosen) + 1)
    return [visible[index] for index in chosen if index < len(visible)]


def _visible_gpus(count: int) -> list[str]:
    """Return the GPUs that Slurm shows this task, or the first `count` if it hides none."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not exists_uncached(path) and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()


def _work(folder: AttemptFolder, spec: AttemptSpec, task: int, node_name: str) -> RankEnding:
    counts, is_a_command = ranks_by_node(spec), spec.config.entry.is_a_command
    places = [place for node in range(len(counts)) for place in places_on(node, counts)]
    node = task if is_a_command else places[task].cross_rank
    own = [place.rank for place in places if place.cross_rank == node] if is_a_command else [task]
    if fault := _fault_of_the_storage(spec, own, node_name):
        return fault
    if gpus := spec.nodes[node].gpus:
        visible = _visible_gpus(max(gpus) + 1)
        if len(visible) <= max(gpus):
            return RankEnding("broken", f"Node {node_name} has too few GPUs. Ask for them with --gpus-per-node.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index] for index in gpus)
        if "ROCR_VISIBLE_DEVICES" in os.environ:  # AMD's GPUs are numbered anew among those that Slurm lists there.
            os.environ["HIP_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
    try:
        settle_on_node([each.address for each in spec.nodes], node)
    except OSError as error:
        return RankEnding("failed", f"Node {node_name} has no route to the trial's other nodes: {error}.")
    if is_a_command:
        return run_on_this_node(folder, spec)
    with importing_for_good():
        from harness.worker.class_runner import work_as_rank  # imports torch, which only the rank needs

    return work_as_rank(folder, spec, places[task])


def _fault_of_the_storage(spec: AttemptSpec, ranks: list[int], node_name: str) -> RankEnding | None:
    settings = spec.config.checkpoint_storage
    if spec.upload_to is not None and (settings.save_on_rank or 0) in ranks:  # That rank uploads for all.
        try:
            object_store.check(spec)
        except StoreUnreachable as error:
            return RankEnding("failed", f"Node {node_name} does not reach the storage. {error}")
    needs_the_folder = (settings.host_path or settings.container_path) and settings.save_on_rank in (None, *ranks)
    if needs_the_folder and not _appears(spec.storage.parent / MARKER):  # The submission made this marker.
        unseen = f"Node {node_name} does not see the storage {spec.storage.parent}."
        if any(path.parent == spec.storage for path in (*spec.checkpoints, *spec.script_checkpoints)):
            return RankEnding("failed", unseen, fault=Fault("outage"))  # The nodes have seen it before.
        fix = "Choose a checkpoint_storage that every node and the login node mount, or set its save_on_rank."
        return RankEnding("broken", f"{unseen} {fix}")
    return None


def _watch(pid: int, folder: AttemptFolder, spec: AttemptSpec) -> int | None:
    """Watch the child, and return its exit code, or None if it had to be ended."""

    def pause(*_: object) -> None:
        note_signal(folder)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)

    for number in SLURMS_SIGNALS:
        signal.signal(number, pause)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SLURMS_SIGNALS)
    next_look, has_dumped = 0.0, False
    try:
        while (ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is None:
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + 4 * seconds_between_looks(spec)
                # The first test refreshes NFS's view of the attempt's folder for the other three.
                if folder.is_fenced() or folder.abort.exists() or not folder.spec.exists():
                    return None
                if not has_dumped and (has_dumped := stack_request(folder).exists()):
                    os.kill(pid, STACK_SIGNAL)
            time.sleep(0.05)
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # it is not yet reaped, so the id is still ours


if __name__ == "__main__":
    attempt_folder = AttemptFolder(Path(sys.argv[1]))
    del sys.argv[1:]  # a trial may parse them
    fast_exit(main(attempt_folder))
