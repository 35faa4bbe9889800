"""Creates a search's next trials. A sample that depends on results is drawn in a process, beside the scheduler."""

import json
import math
import subprocess
import tempfile
import time
from collections.abc import Container
from typing import Any, Literal

from harness.errors import HarnessError
from harness.policy.lifecycle import Action
from harness.policy.search.methods import method_of
from harness.policy.search.samples import by_sample
from harness.policy.search.sampling import trial_seed
from harness.records import ExperimentRecord, State, TrialRecord
from harness.scheduler.searches.decisions import create_trial
from harness.store.store import Store

_SECONDS_WITH_SLOTS_KEPT = 5  # Lending the slots for less time would only start a trial and pause it again.
_MOST_SECONDS = 300


class _SamplerProcess:
    """One run of a search method's `sampler_module`. It uses files, since a pipe could block the scheduler."""

    def __init__(self, experiment: ExperimentRecord, module: str, number: int, request: dict[str, Any]) -> None:
        self.number = number
        self.status: Literal["drawing", "slow", "done"] = "drawing"
        self._began = time.monotonic()
        stdin, self._stdout, self._stderr = (tempfile.TemporaryFile() for _ in range(3))  # noqa: SIM115
        with stdin:
            stdin.write(json.dumps(request).encode())
            stdin.seek(0)
            self._process = subprocess.Popen(
                [experiment.launch.python, "-P", "-m", module],
                env=experiment.launch.environment,
                stdin=stdin,
                stdout=self._stdout,
                stderr=self._stderr,
            )

    def has_news(self) -> bool:
        before, seconds = self.status, time.monotonic() - self._began
        if self._process.poll() is not None or seconds > _MOST_SECONDS:
            self.status = "done"
        elif seconds > _SECONDS_WITH_SLOTS_KEPT:
            self.status = "slow"
        return self.status != before

    def result(self) -> Any:
        if self._process.poll() is None:
            raise HarnessError(f"it took more than {_MOST_SECONDS} seconds")
        output = self._stderr if self._process.returncode else self._stdout
        output.seek(0)
        last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self._process.returncode:
            raise HarnessError(last_line or f"it ended with code {self._process.returncode}")
        return json.loads(last_line)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._stdout.close()
        self._stderr.close()


class Sampler:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._samples: dict[int, _SamplerProcess] = {}  # at most one for each experiment

    def has_news(self) -> bool:
        news = [sample.has_news() for sample in self._samples.values()]
        return any(news)

    def is_slow(self, experiment_id: int) -> bool:
        """Return whether the experiment's next sample takes so long that others should have its slots."""
        return experiment_id in self._samples and self._samples[experiment_id].status == "slow"

    def keep_only(self, experiment_ids: Container[int]) -> None:
        for experiment_id in list(self._samples):
            if experiment_id not in experiment_ids:
                self._samples.pop(experiment_id).close()

    def create_trial(self, experiment: ExperimentRecord, number: int) -> TrialRecord | None:
        """Return the new trial, or None until its sample is drawn. A sample that cannot be drawn fails its trial."""
        method, sample = method_of(experiment.config), self._samples.get(experiment.id)
        guides = method.guides_of(number, self._store.trials(experiment.id)) if method.sampler_module else []
        if sample is not None and (sample.status != "done" or sample.number != number):
            return None
        if not (guides and method.sampler_module):
            return create_trial(self._store, experiment, number)
        try:
            if sample is None:
                request = self._request(experiment, number, guides)
                self._samples[experiment.id] = _SamplerProcess(experiment, method.sampler_module, number, request)
                return None
            return create_trial(self._store, experiment, number, sample.result())
        except (HarnessError, OSError, ValueError) as error:
            with self._store.transaction():
                trial = create_trial(self._store, experiment, number)
                self._store.transition(trial, Action.FAIL, message=f"The searcher could not sample this trial: {error}")
            return None
        finally:
            if sample is not None:
                self._samples.pop(experiment.id).close()

    def _request(self, experiment: ExperimentRecord, number: int, guides: list[TrialRecord]) -> dict[str, Any]:
        config, results = experiment.config, []
        for own in by_sample((trial for trial in guides if not trial.is_invalid), config.searcher.repeats):
            bests = [
                None if t.state is State.ERROR else self._store.best_validation(t.id, config.searcher) for t in own
            ]
            score = config.searcher.score(sum(best[0] if best else math.nan for best in bests) / len(own))
            results.append((own[0].hparams, math.inf if math.isnan(score) else score))
        return {"section": config.hyperparameters, "seed": trial_seed(config, number), "results": results}
