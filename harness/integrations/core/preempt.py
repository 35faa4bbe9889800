"""`core_context.preempt`: whether to save and exit."""

import enum

from harness.integrations.core.attempt_client import AttemptClient
from harness.ranks import Ranks


class PreemptMode(enum.Enum):
    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"
    WorkersAskMaster = "WORKERS_ASK_MASTER"


class PreemptContext:
    def __init__(self, client: AttemptClient | None, ranks: Ranks, mode: PreemptMode) -> None:
        self._client = client
        self._ranks = ranks
        self._mode = PreemptMode(mode)

    def should_preempt(self, auto_ack: bool = True) -> bool:
        """Return whether the script should save and exit. Under WorkersAskChief, every rank must call this."""
        if self._mode is PreemptMode.ChiefOnly and self._ranks.rank:
            raise RuntimeError(f"Rank {self._ranks.rank} called should_preempt(). Under ChiefOnly, only rank 0 may.")
        stops = self._client is not None and self._client.is_asked_to_stop()
        if self._client is not None and self._client.was_signalled:
            self._client.folder.request_stop()  # the other ranks may have had no signal
        if self._mode is PreemptMode.WorkersAskChief:
            stops = self._ranks.broadcast(stops)
        if stops and auto_ack:
            self.acknowledge_preemption_signal()
        return stops

    def acknowledge_preemption_signal(self) -> None:
        """From now on, any exit is a pause, and not the trial's end."""
        if self._client is not None:
            self._client.note_pause()
