"""Tells whether recorded checkpoints are still whole, so that none is shown as good on the database's word."""

import contextlib
import json
from collections.abc import Iterable

from harness.checkpoint.format.integrity import fault_in
from harness.checkpoint.stores.remote import is_url, parent_location
from harness.errors import HarnessError
from harness.records import BUSY, CheckpointRecord, CheckpointState
from harness.scheduler.experiment_storage import runner_for
from harness.scheduler.launch_variables import renewed
from harness.store.store import Store


class CheckpointHealth:
    """Checks each checkpoint once, so make a new one for each answer. It changes no record, as a disk may come back."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._faults: dict[str, str | None] = {}
        self._sizes: dict[str, dict[str, int] | None] = {}

    def intact(self, checkpoints: Iterable[CheckpointRecord]) -> Iterable[CheckpointRecord]:
        """Yield the intact checkpoints in the given order, checking each only when it is asked for."""
        return (each for each in checkpoints if self.state_of(each) is CheckpointState.COMPLETED)

    def state_of(self, checkpoint: CheckpointRecord) -> CheckpointState:
        if checkpoint.state is not CheckpointState.COMPLETED or self.fault_of(checkpoint) is None:
            return checkpoint.state
        is_recorded = self._store.checkpoint(checkpoint.uuid) is not None  # retention may have just taken it
        return CheckpointState.DAMAGED if is_recorded else CheckpointState.DELETED

    def fault_of(self, checkpoint: CheckpointRecord, reads_everything: bool = False) -> str | None:
        if is_url(checkpoint.storage):
            return self._fault_on_the_store(checkpoint)
        if reads_everything or checkpoint.uuid not in self._faults:
            self._faults[checkpoint.uuid] = fault_in(self._store.path_of(checkpoint), reads_everything)
        return self._faults[checkpoint.uuid]

    def _fault_on_the_store(self, checkpoint: CheckpointRecord) -> str | None:
        """Compare sizes, from one listing for an experiment. If the store does not answer, report no fault."""
        store, folder = self._store, parent_location(checkpoint.storage)
        if folder not in self._sizes:
            self._sizes[folder] = None
            experiment = store.experiment_of(checkpoint.trial_id)
            if experiment.state not in BUSY:  # A busy one's checkpoints change, and it is queried every second.
                with contextlib.suppress(HarnessError, OSError):
                    runner = runner_for(experiment.config, renewed(experiment.launch))
                    self._sizes[folder] = json.loads(runner.run("measure", store.remote(folder)))
        if (sizes := self._sizes[folder]) is None or (size := sizes.get(checkpoint.uuid, 0)) >= checkpoint.size:
            return None
        lack = f"has {size:,} of its {checkpoint.size:,} bytes" if size else "is gone"
        return f"{store.location_of(checkpoint)} {lack}"
