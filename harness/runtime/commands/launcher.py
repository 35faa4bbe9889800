"""Runs a command once for each of a trial's slots, with the variables that torchrun or horovodrun would set."""

import importlib.util
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from harness.attempt.folder import AttemptFolder
from harness.attempt.rank_folder import RankEnding
from harness.attempt.signals import PAUSE_SIGNALS
from harness.attempt.spec import AttemptSpec
from harness.errors import cause_of
from harness.ranks import Place
from harness.runtime.commands.endings import last_exception
from harness.runtime.ranks.network import LOOPBACK, on_loopback
from harness.runtime.ranks.supervisor import Supervisor

PAUSED_EXIT = os.EX_TEMPFAIL  # not 0, so that a shell does not go on to what follows `&&`


def launch(folder: AttemptFolder, command: Sequence[str], with_horovod: bool) -> int:
    """Returns the exit code."""
    spec = AttemptSpec.read(folder.spec)
    size = spec.config.resources.ranks
    _store, variables = _serve_store()
    horovod: Any = None
    if with_horovod and importlib.util.find_spec("horovod"):
        from harness.runtime.backends.support import horovod_rendezvous as horovod

        horovod_port = horovod.serve()
    supervisor = Supervisor(folder, spec)
    if (rank := supervisor.fork()) is not None:
        place = Place(rank, size, rank, size)
        variables |= (
            place.as_environment() | on_loopback() | (horovod.variables(place, horovod_port) if horovod else {})
        )
        _become(folder, rank, command, variables)
    ended = supervisor.watch()
    if ended.outcome in ("failed", "broken"):
        if not any(folder.rank(each).read_ending() for each in range(size)):
            ended = last_exception(folder.log) or ended
        folder.launcher.write_ending(RankEnding(ended.outcome, ended.message, at=0))
        return 1
    return 0 if ended.outcome in ("completed", "invalid") else PAUSED_EXIT


def _serve_store() -> tuple[object, dict[str, str]]:
    """For `init_process_group`. Rank 0 would serve it on every interface, at a port that may be taken."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    variables = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
    return store, variables | {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}


def _become(folder: AttemptFolder, rank: int, command: Sequence[str], variables: dict[str, str]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
    words = [sys.executable, *command] if command[0].endswith(".py") else list(command)
    try:
        os.execvpe(words[0], words, os.environ | variables)
    except OSError as error:
        folder.rank(rank).write_ending(RankEnding("broken", f"Cannot run {words[0]}: {cause_of(error)}."))
        os._exit(1)
