"""Runs an attempt at a trial whose entrypoint is a command."""

import contextlib
import dataclasses
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from harness import determined_path
from harness.config.placeholders import fill_line, fill_words, values_for
from harness.errors import cause_of
from harness.protocol.attempt_folder import AttemptFolder, Mark
from harness.protocol.events import CheckpointSaved, Ended
from harness.protocol.log_lines import log_to_stderr
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.exits import ExitWatch
from harness.protocol.supervision.heartbeat import seconds_between_looks
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.supervision.signals import PAUSE_SIGNALS, pausing_on_signals
from harness.snapshots.trainers import may_attach
from harness.system.files import has_appeared
from harness.system.memory import describe_use, peak_of_children
from harness.training.distributed.network import own_node, places_on, ranks_by_node
from harness.worker.command import warm_script
from harness.worker.command.device import check_device
from harness.worker.command.endings import ending_of_command, explained
from harness.worker.command.termination import Termination
from harness.worker.preparation import skip_damaged_checkpoints

_Command: TypeAlias = "subprocess.Popen[bytes] | warm_script.ForkedScript"
_CANNOT_RUN = (126, 127)  # the shell's exit codes
_MOST_SIGNALS_IN_A_ROW = 10
_REFUSED_MEMORY = re.compile(r"(\b|Array)MemoryError|can't allocate memory")
_A_RANK_IS_GONE = "The ranks lost one of their peers, which was killed or cut off. The log has what its launcher saw."
_SIGNALLED = "The command ended after a signal told it to stop, which spends no restart."
_TERMINATED = "The command was sent SIGTERM, and has ended. It will start again in the same working folder."
# A trap waits for the running command, and so lets it save. Exiting then keeps the shell from the next one.
_NOTE_SIGNALS = f"""trap 'printf "\\{signal.SIGTERM:o}" >> "$HARNESS_SIGNALS_FILE"; exit 0' INT TERM"""


def run_command(folder: AttemptFolder, spec: AttemptSpec) -> Ended:
    log_to_stderr()
    ended = skip_damaged_checkpoints(folder, spec) or explained(run_on_this_node(folder, spec), folder)
    if ended.has_failed and _REFUSED_MEMORY.search(ended.message or ""):
        used = describe_use(peak_of_children())
        ended = dataclasses.replace(
            ended, message=f"{ended.message}\nThe command ran out of memory, having used {used}."
        )
    if ended.message == _SIGNALLED and _is_always_signalled(folder, spec):  # it would be started again for ever
        return Ended(
            "broken",
            f"The command has ended on a signal {_MOST_SIGNALS_IN_A_ROW} times in a row, with no checkpoint. "
            "If it sends that itself, as `kill 0` does, have it signal only the processes that it started.",
        )
    return ended


def run_on_this_node(folder: AttemptFolder, spec: AttemptSpec) -> RankEnding:
    signals: list[int] = []
    was_terminated = False

    def pause(number: int) -> None:
        signals.append(number)
        folder.request_stop()

    with pausing_on_signals(pause):
        try:
            exit_watch = ExitWatch()
            if (ending := check_device(folder, spec)) is None:
                code, was_terminated = _wait(_start(folder, spec), folder, spec)
                ending = _ending(folder, spec, code, exit_watch)
        except OSError as error:
            return RankEnding("broken", f"Cannot run the entrypoint: {error.filename}: {cause_of(error)}.")
    if folder.was_done(Mark.PLATEAUED) and ending.outcome in ("paused", "held", "completed"):
        return RankEnding("completed")
    if folder.was_done(Mark.LEAVES) and ending.outcome != "failed":
        return ending
    caught = folder.caught_signals.read_bytes() if has_appeared(folder.caught_signals) else b""
    if ending.outcome == "completed" and any(each in caught for each in PAUSE_SIGNALS) and not was_terminated:
        return RankEnding("paused", _SIGNALLED)
    if ending.outcome == "completed" and folder.was_done(Mark.FINISHED):
        return ending  # The request to pause came after training, and the script has run on to its end.
    # A launcher signals the other ranks when one fails, so a failure is excused only by a signal that came here.
    if ending.outcome in ("failed", "completed") and (signals or was_terminated):
        return RankEnding("paused", _SIGNALLED if signals else _TERMINATED)
    return ending


def _is_always_signalled(folder: AttemptFolder, spec: AttemptSpec) -> bool:
    """Return whether the attempts just before this one all ended on a signal, without a checkpoint."""
    for number in range(spec.attempt - _MOST_SIGNALS_IN_A_ROW + 1, spec.attempt):
        events = AttemptFolder.in_trial(folder.trial_folder, number).read_events(0)[0]
        if Ended("paused", _SIGNALLED) not in events or any(isinstance(event, CheckpointSaved) for event in events):
            return False
    return True


def _start(folder: AttemptFolder, spec: AttemptSpec) -> _Command:
    entrypoint, values = spec.config.entrypoint, values_for(spec.hparams, spec.seed)
    pythons = _write_pythons(folder.pythons(own_node(spec)))
    programs = pythons, Path(sys.executable).parent, os.environ.get("PATH", os.defpath)
    attaches, sources = spec.config.runtime.attach, spec.snapshot.rglob("*.py") if spec.snapshot else ()
    variables = {
        "PATH": os.pathsep.join(map(str, programs)),
        # `harness/compat/sitecustomize.py` reads these.
        "HARNESS_SIGNALS_FILE": str(folder.caught_signals),
        "HARNESS_ATTACH": "1" if attaches else "",
        "HARNESS_SEED": str(spec.seed) if attaches and may_attach(sources, entrypoint) else "",
    }
    if isinstance(entrypoint, str):
        words = ["/bin/sh", "-c", f"{_NOTE_SIGNALS}; {fill_line(entrypoint, values)}"]
    else:
        words = fill_words(entrypoint, values)
    environment = os.environ | variables
    if warm_script.is_warm():
        own_words = _expanded(entrypoint, values, spec.code, environment) if isinstance(entrypoint, str) else words
        if own_words and (script := warm_script.fork_script(own_words, spec.code, variables)):
            return script
    return subprocess.Popen(words, cwd=spec.code, env=environment)


def _expanded(line: str, values: Mapping[str, Any], folder: Path, environment: Mapping[str, str]) -> list[str]:
    """Return the words that the shell makes of a single command, or none if it finds fault with them."""
    printing = fill_line(f"printf '%s\\0' {line.strip()}", values)
    done = subprocess.run(["/bin/sh", "-c", printing], cwd=folder, env=environment, capture_output=True, check=False)
    return os.fsdecode(done.stdout).split("\0")[:-1]


def _wait(command: _Command, folder: AttemptFolder, spec: AttemptSpec) -> tuple[int, bool]:
    """Return the command's exit code, and whether it had to be sent SIGTERM for a pause."""
    seconds = seconds_between_looks(spec)
    while not _needs_a_signal(folder):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return command.wait(seconds), False
    if (code := command.poll()) is not None:
        return code, False
    termination = Termination(command.pid)
    while termination.advance():
        folder.is_first_to(f"{Mark.TERMINATED} {own_node(spec)}")
        time.sleep(seconds)
    return command.wait(), True


def _needs_a_signal(folder: AttemptFolder) -> bool:
    return folder.was_done(Mark.LEAVES) or (folder.stop_is_requested() and not folder.was_done(Mark.STOPS_ITSELF))


def _write_pythons(folder: Path) -> Path:
    """Write `python` and `python3` wrappers that run this Python and find `determined` whatever PYTHONPATH is."""
    folder.mkdir(exist_ok=True)
    search_path = f"{shlex.quote(determined_path.FOLDER)}${{PYTHONPATH:+:$PYTHONPATH}}"
    for program in (folder / "python", folder / "python3"):
        program.write_text(f'#!/bin/sh\nPYTHONPATH={search_path} exec {shlex.quote(sys.executable)} "$@"\n')
        program.chmod(0o700)
    return folder


def _ending(folder: AttemptFolder, spec: AttemptSpec, code: int, exit_watch: ExitWatch) -> RankEnding:
    """Return how the command ended, from the notes that any of its processes left or else from its exit code."""
    ranks = (folder.rank(place.rank) for place in places_on(own_node(spec), ranks_by_node(spec)))
    noted = [ending_of_command(rank, code) for rank in (folder.launcher, *ranks)]
    for outcome in ("invalid", "held", "paused", "broken", "failed", "completed"):
        if alike := [ending for ending in noted if ending and ending.outcome == outcome]:
            first = min(alike, key=lambda ending: (ending.lost_a_peer, ending.at))
            return dataclasses.replace(first, message=_A_RANK_IS_GONE) if first.lost_a_peer else first
    if code in _CANNOT_RUN:
        return RankEnding(
            "broken", "The shell cannot run the entrypoint. Give a command, such as python train.py, or module:Class."
        )
    code = 128 - code if 128 < code < 160 else code  # a shell reports the signal that killed its command
    return RankEnding("failed", exit_watch.describe("The command", code, peak_of_children()), is_silent=True)
