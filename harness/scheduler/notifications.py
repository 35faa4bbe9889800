"""Carries out the config's `notify`. A process of its own sends each notice, so that no failure of it harms a trial."""

import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass

from harness.config.sections.notify import Occasion
from harness.policy.advice import way_forward
from harness.protocol.log_lines import format_value
from harness.records import ENDED, ExperimentRecord, State
from harness.scheduler.launch_variables import variables_of
from harness.store.store import Store
from harness.text import one_line, printable

_LONGEST_MESSAGE = 2000
_SECONDS_OF_QUIET = 600  # Outages that follow each other more closely count as one.


@dataclass(frozen=True)
class _Delivery:
    experiment_id: int
    process: "subprocess.Popen[bytes]"


class Notifier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._deliveries: list[_Delivery] = []
        self._waited_at: dict[int, float] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._deliveries)

    def tell_of_waiting(self, experiment: ExperimentRecord, cause: str) -> None:
        """Send a notice if the outage is new. Call this for as long as it lasts."""
        now, last = time.monotonic(), self._waited_at.get(experiment.id)
        self._waited_at[experiment.id] = now
        was_told = cause == experiment.waiting_for if last is None else now - last < _SECONDS_OF_QUIET
        if not was_told:
            self._send(experiment, experiment.state, "waiting", f"is waiting. {cause}")

    def tell_of_end(self, before: ExperimentRecord) -> None:
        """Send a notice if the experiment has ended. `before` still has the variables that an ended one forgets."""
        notify, experiment = before.config.notify, self._store.find_experiment(before.id)
        if not (notify.command or notify.webhook) or experiment is None or experiment.state not in ENDED:
            return
        trials, state = self._store.trials(experiment.id), experiment.state
        failed = [each for each in trials if each.has_failed or (state is State.ERROR and each.state is State.ERROR)]
        if state is State.CANCELED:
            self._send(before, state, "ended", "was canceled.")
        elif failed:
            what = "failed" if state is State.ERROR else f"completed, but {len(failed)} of {len(trials)} trials failed"
            first, store = failed[0], self._store
            attempts, has_saved = store.attempts(first.id), bool(store.checkpoints(first.id))
            advice = way_forward(experiment, first, attempts, has_saved, store.was_attached(attempts))
            cause = experiment.secrets.hide_in_output(first.message or "")[:_LONGEST_MESSAGE]
            self._send(before, state, "failed", f"{what}. Trial {first.id}: {cause}{advice}")
        else:
            self._send(before, state, "ended", f"completed.{self._best_of(experiment)}")

    def _best_of(self, experiment: ExperimentRecord) -> str:
        searcher, sample = experiment.config.searcher, self._store.leading_sample(experiment)
        if sample.mean is None:
            return ""
        result, trial = f"{one_line(searcher.metric)}={format_value(sample.mean)}", sample.trials[0]
        if searcher.repeats == 1 and (best := self._store.recorded_best(trial.id)):
            return f" Best: {result}, by trial {trial.id} at batch {best[1]}."
        return f" Best mean over {len(sample.values)} seeds: {result}, by trial {trial.id} and its repeats."

    def _send(self, experiment: ExperimentRecord, state: State, occasion: Occasion, news: str) -> None:
        config, launch = experiment.config, experiment.launch
        if occasion not in config.notify.events or not (config.notify.command or config.notify.webhook):
            return
        message = f"Experiment {experiment.id} ({one_line(config.name or '')}) {news}"
        notice = {
            "event": occasion,
            "experiment_id": experiment.id,
            "state": state,
            "message": printable(experiment.secrets.hide_in_output(message)),
        }
        request = {
            "notify": config.notify.model_dump(),
            "notice": notice,
            "folder": experiment.code_path,
            "variables": variables_of(config, launch),
        }
        with contextlib.suppress(OSError):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "harness.notify"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._deliveries.append(_Delivery(experiment.id, process))
            assert process.stdin is not None
            with process.stdin as pipe:  # A command line would show the secrets to every user.
                pipe.write(json.dumps(request).encode())
            process.stdin = None

    def collect(self) -> None:
        """Note in the experiment's log why a notice did not get through."""
        for delivery in [each for each in self._deliveries if each.process.poll() is not None]:
            self._deliveries.remove(delivery)
            faults = delivery.process.communicate()[0].decode(errors="replace").strip()
            if faults and (attempt := self._store.newest_attempt(delivery.experiment_id)):
                with contextlib.suppress(OSError):
                    self._store.folder_of(attempt).note(faults)
