"""Makes a planned replay in the foreground, with workers that write only to a throwaway home."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.checkpoint.stores.remote import is_url
from harness.config.secrets import Secrets
from harness.errors import InputError
from harness.executors.devices.claims import GpuClaims, describe_busy
from harness.executors.devices.visible import seeing_only
from harness.executors.local.slots import slots_for
from harness.policy.slots import gpus_of
from harness.protocol.attempt_folder import ATTEMPT_VARIABLE, AttemptFolder
from harness.protocol.events import CheckpointSaved, Ended, Event
from harness.protocol.spec import AttemptSpec, Replay
from harness.protocol.supervision.exits import ExitWatch
from harness.protocol.supervision.signals import PAUSE_SIGNALS
from harness.protocol.version import VERSION
from harness.protocol.worker_variables import worker_command, worker_environment
from harness.records import Launch
from harness.scheduler.attempts.start import variables_for
from harness.scheduler.forks import start_after_the_trunk
from harness.scheduler.launch_variables import renewed
from harness.service.replay.plan import Plan, Stretch
from harness.service.replay.verdict import Verdict, checkpoint_to_compare, judge
from harness.service.submit.environment import with_its_own_python
from harness.snapshots.snapshot import SnapshotFolder
from harness.snapshots.working_folder import WorkingFolder
from harness.store.home import Home
from harness.store.store import Store
from harness.system.files import has_appeared
from harness.system.locks import try_lock
from harness.system.memory import peak_of_children
from harness.text import printable_in_colour

_PROMPT = b"(Pdb) "
_LONGEST_LINE = 1 << 16


class Output(NamedTuple):
    """Where the trial's output goes unless it has a terminal."""

    show: Callable[[str], None]
    hurry: Callable[[], None]  # After a signal, `show` must not block.


def replay(store: Store, plan: Plan, shares_gpus: bool, output: Output) -> Verdict:
    """Rerun the trial, and compare it with the records."""
    launch = with_its_own_python(renewed(plan.experiment.launch), plan.experiment.launch)
    with store.home.throwaway("replay") as scratch, _gpus_for(plan, launch, shares_gpus) as gpus:
        _mirror(store.home, scratch, plan)
        events: list[Event] = []
        saved_at = None
        resume_from = store.path_of(plan.checkpoint) if plan.checkpoint else None
        for number, stretch in enumerate(plan.stretches, start=1):
            spec = _spec_for(store, scratch, plan, stretch, number, resume_from).model_copy(
                update={"on_gpu": bool(gpus)}
            )
            variables = seeing_only(gpus, variables_for(launch, Path(plan.experiment.code_path), spec))
            folder = scratch.attempt(plan.experiment.id, plan.trial.id, number)
            exit_watch = ExitWatch()  # It counts the kernel's kills from now on.
            code = _run(folder, spec, launch.python, variables, output)
            own = folder.read_events(0)[0]
            events += own
            if not any(isinstance(event, Ended) for event in own):
                events.append(Ended("failed", exit_watch.describe("The worker", code, peak_of_children())))
            saved = next((event for event in own if isinstance(event, CheckpointSaved)), None)
            if saved is not None:
                resume_from, saved_at = spec.storage / saved.uuid, saved.batches
            if saved_at != _end_of(plan, number):
                break
        final = resume_from if saved_at == plan.until else None
        return judge(store, plan, events, folder.read_progress(), final, scratch)


@contextlib.contextmanager
def _gpus_for(plan: Plan, launch: Launch, shares_gpus: bool) -> Iterator[list[str]]:
    """Claim GPUs if the trial ran on some and this machine has some."""
    last = plan.stretches[-1].spec
    ranks = max(stretch.spec.config.resources.ranks for stretch in plan.stretches)
    launch = dataclasses.replace(launch, slots=slots_for(ranks) if last.on_gpu else [])
    claims = GpuClaims()
    try:
        busy = claims.claim(launch)
        gpus = sorted(dict.fromkeys(gpus_of(launch.slots)), key=busy.__contains__)[:ranks]
        if busy.keys() & gpus and not (shares_gpus or last.config.runtime.share_gpus):
            raise InputError(describe_busy(busy, way="add --share-gpus"))
        claims.keep_only((launch, gpu) for gpu in gpus)
        yield gpus
    finally:
        claims.keep_only(())


def _mirror(home: Home, scratch: Home, plan: Plan) -> None:
    """Link the versions of the code, and copy the files that a resume would find in the trial's working folder."""
    own, mirrored = (each.trial(plan.experiment.id, plan.trial.id) for each in (home, scratch))
    mirrored.mkdir(parents=True)
    for entry in (*own.parent.glob("code*"), *own.parent.glob("version-*"), *own.parent.glob("inherited")):
        (mirrored.parent / entry.name).symlink_to(entry)
    if plan.checkpoint is not None:
        WorkingFolder(own).copy_to(WorkingFolder(mirrored))


def _end_of(plan: Plan, number: int) -> int:
    return plan.stretches[number].start if number < len(plan.stretches) else plan.until


def _spec_for(
    store: Store, scratch: Home, plan: Plan, stretch: Stretch, number: int, resume_from: Path | None
) -> AttemptSpec:
    recorded, ids, checkpoint = stretch.spec, (plan.experiment.id, plan.trial.id), plan.checkpoint
    snapshot = SnapshotFolder.in_experiment(store.home.experiment(plan.experiment.id), recorded.code_version)
    storage, downloads = scratch.trial(*ids) / "checkpoints", {}
    if number == 1 and checkpoint is not None and is_url(checkpoint.storage):
        resume_from, downloads = (
            storage / checkpoint.uuid,
            {checkpoint.uuid: store.remote(store.location_of(checkpoint))},
        )
    how = Replay(until=_end_of(plan, number), saves=True)
    if number == len(plan.stretches):
        saves = checkpoint_to_compare(store, plan) is not None
        how = Replay(until=plan.until, saves=saves, debugs=plan.debugs, debug_at=plan.debug_at, rank=plan.rank)
    # Only a trial that has diverged is checked after every batch again.
    state = plan.trial.restart_state if plan.trial.has_diverged else plan.trial.restart_state.forgiven()
    changes = {
        "version": VERSION,
        "replay": how,
        "attempt": number,
        "code": WorkingFolder(scratch.trial(*ids)).path,
        "snapshot": snapshot.code,
        "code_archive": snapshot.archive if has_appeared(snapshot.archive) else snapshot.first_archive,
        "storage": storage,
        "tensorboard": scratch.tensorboard(*ids),
        "checkpoints": [resume_from] if resume_from else [],
        "script_checkpoints": [],
        "start": plan.experiment.start if recorded.trunk_until else start_after_the_trunk(store, plan.experiment),
        "branch": recorded.branch and recorded.branch.model_copy(update={"until": None}),
        "rungs_cleared": len(recorded.rungs),
        "restart_state": state,
        "nodes": [],
        "upload_to": None,
        "downloads": downloads,
    }
    return recorded.model_copy(update=changes)


def _run(folder: AttemptFolder, spec: AttemptSpec, python: str, variables: dict[str, str], output: Output) -> int:
    folder.path.mkdir()
    folder.log.touch()
    spec.write(folder.spec)
    lock = try_lock(folder.lock)
    assert lock is not None
    has_a_terminal = sys.stdout.isatty()  # The debugger needs it for editing lines.
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock)
        worker = subprocess.Popen(
            worker_command(python, folder, lock),
            cwd=folder.path,
            env=worker_environment(variables, spec) | {ATTEMPT_VARIABLE: str(folder.path)},
            stdout=None if has_a_terminal else subprocess.PIPE,
            stderr=None if has_a_terminal else subprocess.STDOUT,
            pass_fds=[lock],
        )
        stack.enter_context(worker)
        stack.callback(worker.kill)

        def on_signal(number: int, _: object) -> None:
            """Leave Ctrl-C to the worker, which has it from a terminal already. It stops at its next step."""
            if not has_a_terminal:
                output.hurry()
                worker.send_signal(signal.SIGINT)
            if number == signal.SIGTERM:
                raise KeyboardInterrupt

        for number in PAUSE_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, on_signal))
        if worker.stdout is not None:
            _relay(worker.stdout.fileno(), spec.config.secrets, output.show)
        return worker.wait()


def _relay(pipe: int, secrets: Secrets, show: Callable[[str], None]) -> None:
    """Pass on whole lines, so that no secret is split, and the debugger's prompt."""
    held = b""
    while (raw := os.read(pipe, _LONGEST_LINE)) or held:
        held += raw
        is_whole = not raw or held.endswith(_PROMPT) or len(held) > 2 * _LONGEST_LINE
        end = len(held) if is_whole else held.rfind(b"\n") + 1
        show(printable_in_colour(secrets.hide_in_output(held[:end].decode(errors="replace"))))
        held = held[end:]
