"""For `harness check`: a record of what went into each batch, to tell afterwards where two runs parted."""

import json
from pathlib import Path
from typing import Any

from harness.training.data.fingerprint import fingerprint
from harness.training.live_trial import LiveTrial
from trial_api._runtime import get_state, is_stateful


class Tracer:
    def __init__(self, live: LiveTrial, path: Path) -> None:
        self._live = live
        self._path = path

    def before_batch(self, batch_idx: int, batch: Any) -> None:
        live, run = self._live, self._live.run
        callbacks = list(live.callbacks.by_name.values())
        # Checkpoints speak for these.
        saved = [live.trial, live.context, *callbacks, *run.models, *run.optimizers, *run.objects.values()]
        saved += [run.precision.scaler, *run.lr_schedulers, *(wrapper._scheduler for wrapper in run.lr_schedulers)]
        saved += [wrapped.reducer for wrapped in run.reducers]
        attributes, stateful = {}, []
        with live.rng.preserved():
            for owner in (live.trial, *callbacks):
                for name, value in vars(owner).items():
                    if any(value is thing for thing in saved):
                        continue
                    label = f"{type(owner).__name__}.{name}"
                    stateful += [label] if is_stateful(value) else []
                    attributes[label] = fingerprint(get_state(value) if is_stateful(value) else value, ignoring=saved)
        entry = {"batch": batch_idx, "data": fingerprint(batch), "attributes": attributes, "stateful": stateful}
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
