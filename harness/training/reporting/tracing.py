"""Records what went into each batch, so that `harness check` can tell where two runs diverged."""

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
        # These are left out, since comparing the checkpoints covers them.
        saved = [live.trial, live.context, *callbacks, *run.lr_schedulers, *run.saved_objects()]
        attributes, stateful = {}, []
        with live.rng.preserved():
            for owner in (live.trial, *callbacks):
                for name, value in vars(owner).items():
                    if any(value is thing for thing in saved):
                        continue
                    label = f"{type(owner).__name__}.{name}"
                    if is_stateful(value):
                        stateful.append(label)
                        value = get_state(value)
                    attributes[label] = fingerprint(value, ignoring=saved)
        entry = {"batch": batch_idx, "data": fingerprint(batch), "attributes": attributes, "stateful": stateful}
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
