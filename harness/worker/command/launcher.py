"""Runs a command for each of a trial's slots on this node, with torchrun's or horovodrun's variables."""

import importlib.util
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from harness.errors import cause_of
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.exits import PAUSED_EXIT
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.supervision.signals import PAUSE_SIGNALS
from harness.training.distributed import network
from harness.training.distributed.rendezvous import served_store
from harness.worker.forking import ForkedRanks


def launch(folder: AttemptFolder, command: Sequence[str], with_horovod: bool) -> int:
    """Run the command once for each rank, and return the launcher's exit code."""
    spec = AttemptSpec.read(folder.spec)
    node, counts = network.own_node(spec), network.ranks_by_node(spec)
    places = {place.rank: place for place in network.places_on(node, counts)}
    horovod: Any = None
    if with_horovod and importlib.util.find_spec("horovod"):
        from harness.training.backends.support import horovod_rendezvous as horovod
    store, servers = None, None
    if 0 in places:
        store = served_store(network.own_address(places[0]))
        servers = f"{store.host} {store.port} {horovod.serve(places[0]) if horovod else ''}"
    # A command may launch one program after another, and each has servers of its own.
    turn = next(turn for turn in itertools.count() if folder.is_first_to(f"launch {turn} on {node}"))
    host, port, horovod_server = network.announced(folder.path / f"servers-{turn}", servers).split(" ", 2)
    supervisor = ForkedRanks(folder, spec, places)
    if (rank := supervisor.fork()) is not None:
        variables = places[rank].as_environment() | network.interface_variables(places[rank])
        variables |= {"MASTER_ADDR": host, "MASTER_PORT": port}
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}  # no rank serves one
        if horovod:
            variables |= horovod.variables(places[rank], counts, horovod_server)
        _exec_rank(folder, rank, command, variables)
    ended = supervisor.watch()
    if ended.has_failed:
        is_silent = bool(supervisor.first_cause and supervisor.first_cause.is_silent)
        ending = RankEnding(ended.outcome, ended.message, at=0, is_silent=is_silent, fault=ended.fault)
        folder.launcher.write_ending(ending)
        return 1
    return 0 if ended.outcome in ("completed", "invalid") else PAUSED_EXIT


def _exec_rank(folder: AttemptFolder, rank: int, command: Sequence[str], variables: dict[str, str]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
    words = [sys.executable, *command] if command[0].endswith(".py") else list(command)
    try:
        os.execvpe(words[0], words, os.environ | variables)
    except OSError as error:
        folder.rank(rank).write_ending(RankEnding("broken", f"Cannot run {words[0]}: {cause_of(error)}."))
        os._exit(1)
