"""`core_context.searcher`: how far to train, for scripts from before Determined 0.38."""

import enum
from collections.abc import Callable, Iterator

from harness.config.sections.length import UNITS
from harness.integrations.core.attempt_client import AttemptClient
from harness.integrations.core.train import TrainContext
from harness.ranks import Ranks


class Unit(enum.Enum):
    EPOCHS = "EPOCHS"
    RECORDS = "RECORDS"
    BATCHES = "BATCHES"


class SearcherMode(enum.Enum):
    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"


class SearcherOperation:
    def __init__(
        self, length: int, is_chief: bool, on_progress: Callable[[float], None], on_end: Callable[[float], None]
    ) -> None:
        self.length = length  # The length counts from the start of the trial.
        self._is_chief = is_chief
        self._on_progress = on_progress
        self._on_end = on_end
        self._completed = False

    def report_progress(self, length: float) -> None:
        self._check_is_chief("report_progress")
        self._on_progress(length)

    def report_completed(self, searcher_metric: float) -> None:
        self._check_is_chief("report_completed")
        if self._completed:
            raise RuntimeError("report_completed() was called twice for one operation. Call it once, at its end.")
        self._completed = True
        self._on_end(float(searcher_metric))

    def _check_is_chief(self, method: str) -> None:
        if not self._is_chief:
            raise RuntimeError(f"Only rank 0 may call {method}(). Guard it with `distributed.rank == 0`.")


class SearcherContext:
    def __init__(self, client: AttemptClient | None, ranks: Ranks, train: TrainContext) -> None:
        self._client = client
        self._ranks = ranks
        self._train = train

    def operations(
        self, searcher_mode: SearcherMode = SearcherMode.WorkersAskChief, auto_ack: bool = True
    ) -> Iterator[SearcherOperation]:
        """Yield an operation for each rung that the trial may train to. Under WorkersAskChief, all ranks iterate."""
        client, ranks, is_shared = (
            self._client,
            self._ranks,
            SearcherMode(searcher_mode) is SearcherMode.WorkersAskChief,
        )
        if ranks.rank and not is_shared:
            raise RuntimeError(f"Rank {ranks.rank} called operations(). Under ChiefOnly, only rank 0 may.")
        for length in self._lengths():
            operation = SearcherOperation(length, ranks.rank == 0, self._note_progress, self._completion(length))
            yield operation
            if ranks.rank == 0 and not operation._completed:
                raise RuntimeError("An operation ended without a result. Call op.report_completed(metric) at its end.")
            is_held = client is not None and client.is_held
            if client is not None and (ranks.broadcast(is_held) if is_shared else is_held):
                client.is_held = True
                client.note_pause()
                return

    def acknowledge_out_of_ops(self) -> None:
        """Do nothing, since the end of the operations is noted without this call."""

    def get_configured_units(self) -> Unit | None:
        if self._client is None:
            return Unit.EPOCHS
        searcher = self._client.spec.config.searcher
        has_one = searcher.unit in UNITS and searcher.extent and not isinstance(searcher.max_length, int)
        return Unit(searcher.unit.upper()) if has_one else None

    def _lengths(self) -> list[int]:
        if (client := self._client) is None:
            return [1]
        searcher, client.follows_operations = client.spec.config.searcher, True
        if client.spec.rungs and not searcher.time_metric:
            return client.spec.rungs[client.spec.rungs_cleared :]
        if not (length := searcher.length.amount if searcher.length else searcher.max_time):
            raise RuntimeError("searcher.operations() needs a length. Add searcher.max_length to the config.")
        return [length]

    def _note_progress(self, length: float) -> None:
        if self._client is not None:
            self._train.report_progress(min(max(length / (self._client.spec.config.searcher.extent or 1), 0), 1))

    def _completion(self, length: int) -> Callable[[float], None]:
        def complete(metric: float) -> None:
            if (client := self._client) is None:
                return
            searcher, rungs = client.spec.config.searcher, client.spec.rungs
            if not client.has_reported_its_metric:  # trials are ranked by their validations
                self._train.report_validation_metrics(client.steps, {searcher.metric: metric})
            client.has_reported_its_metric = False
            if length in rungs and not searcher.time_metric:
                client.reach_rungs(rungs.index(length) + 1, metric, waits=length != rungs[-1])

        return complete
