"""Runs experiments through the real store, scheduler and local executor, with every attempt in a new process."""

import contextlib
import copy
import json
import re
import shutil
import time
from pathlib import Path

from harness.checkpoint.format.rank_index import read_whole_manifest
from harness.config.loading import load_config
from harness.protocol.initial_checkpoint import InitialCheckpoint
from harness.scheduler.loop import Scheduler
from harness.service import control
from harness.service.queries import checkpoints, trials
from harness.service.queries.logs.reader import LogReader
from harness.service.submit import submission
from harness.store.home import Home
from harness.store.store import Store
from tests.support.paths import ROOT

TRIALS = ROOT / "tests/trials"
_TRIAL_MODULES = {file.stem for file in TRIALS.glob("*.py")}
BASE_CONFIG = {
    "entrypoint": "noisy:Noisy",
    "hyperparameters": {"global_batch_size": 4},
    "searcher": {"name": "single", "metric": "loss", "max_length": {"batches": 12}},
    "scheduling_unit": 4,
    "max_restarts": 0,
    "reproducibility": {"experiment_seed": 7},
}


def wait_for(condition, seconds=300):
    """Return the condition's first true value. One that is costly to ask is asked less often, to spare the cores."""
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(min(0.02 + 2 * (time.monotonic() - asked_at), 0.5))


def make_config(trial=None, batches=None, hparams=None, data=None, **keys):
    config = copy.deepcopy(BASE_CONFIG) | {"data": data or {}}
    config["entrypoint"] = trial or config["entrypoint"]
    config["hyperparameters"] |= hparams or {}
    config["searcher"] |= keys.pop("searcher", {})
    if batches:
        config["searcher"]["max_length"] = {"batches": batches}
    # Left to itself, the safety timer would add checkpoints wherever a busy machine makes a trial take some seconds.
    runtime = {"restart_delay_seconds": 0, "safety_checkpoint_seconds": 120}
    return config | keys | {"runtime": runtime | keys.get("runtime", {})}


def copy_trials(folder):
    return shutil.copytree(TRIALS, folder, ignore=shutil.ignore_patterns("__pycache__"))


def copy_trials_named_in(text, folder):
    """Copy the test trials' modules that the text names, and those that they name. Each file costs every attempt."""
    for name in set(re.findall(r"\w+", text)) & _TRIAL_MODULES:
        if not (folder / f"{name}.py").exists():
            source = Path(shutil.copy(TRIALS / f"{name}.py", folder)).read_text()
            copy_trials_named_in(" ".join(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE)), folder)


def saved_state(checkpoint, only=None):
    """All that a checkpoint holds, with checksums standing in for the tensors."""
    manifest = read_whole_manifest(Path(checkpoint)).model_dump()
    state = manifest["state"] | manifest["rank_state"][0]
    for rank, parts in enumerate(manifest["rank_state"][1:], start=1):
        state |= {f"{name} on rank {rank}": part for name, part in parts.items()}
    for name, tensor in manifest["tensors"].items():
        state[f"{name.removeprefix('ranks/0/')} tensor"] = tensor["dtype"], [c["xxh3"] for c in tensor["chunks"]]
    return {name: value for name, value in state.items() if only is None or name.startswith(only)}


LEARNED = ("models/", "optimizers/", "lr_schedulers/", "scaler", "objects/", "loose_parameters", "gradients", "rng")


def resume_from(path, **options):
    return InitialCheckpoint(given=str(path), keeps_position=True, **options)


def warm_start(path, **options):
    return InitialCheckpoint(given=str(path), **options)


class Result:
    """Of one trial."""

    def __init__(self, lab, experiment_id, index=0):
        store = lab.store
        trial = store.trials(experiment_id)[index]
        self.id = experiment_id
        self.trial = trials.describe(store, trial.id, with_metrics=True)
        self.state = store.experiment(experiment_id).state
        self.checkpoints = checkpoints.of_trials(store, [trial.id], with_deleted=True)
        self.log = "\n".join(line.text for line in LogReader(store, experiment_id, trial.id).new_lines())
        self.code = store.home.experiment(experiment_id) / "code"
        self.working_folder = Path(self.trial["working_folder"])

    @property
    def final(self):
        return Path(self.trial["latest_checkpoint"]["path"])

    def learned(self):
        return saved_state(self.final, only=LEARNED)

    def history(self, name="loss", group="training"):
        return [(row["batches"], row["metrics"].get(name)) for row in self.trial["metrics"][group]]

    def journal(self, kind=None, rank=0):
        """What the trial noted, as lists that start with their kind, or as the details of one kind."""
        path = self.working_folder / f"journal{rank or ''}.jsonl"
        notes = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        return notes if kind is None else [note[1] if len(note) == 2 else note[1:] for note in notes if note[0] == kind]

    def saved_at(self, reason=None):
        return [c["batches"] for c in self.checkpoints if reason in (None, c["reason"])]

    def assert_equals(self, other):
        assert saved_state(self.final) == saved_state(other.final)
        assert json.dumps(self.trial["metrics"]) == json.dumps(other.trial["metrics"])


class Lab:
    def __init__(self, folder, executor):
        self.folder = folder
        self.code = folder / "code"
        self.code.mkdir()
        self.store = Store(Home.open())
        self._executor = executor

    def write(self, name, text):
        (self.code / name).write_text(text)
        copy_trials_named_in(text, self.code)

    def submit(self, *args, start=None, **keys):
        path = self.folder / "experiment.yaml"
        config = make_config(*args, **keys)
        path.write_text(json.dumps(config))
        copy_trials_named_in(str(config["entrypoint"]), self.code)
        submitted = submission.submission_of(load_config(path), path, self.code, start or InitialCheckpoint())
        return submission.create(self.store, submitted)

    def finish(self, experiment_id, expect="COMPLETED"):
        Scheduler(self.store, self._executor).run_until_idle()
        result = Result(self, experiment_id)
        assert result.state == expect, f"{result.trial['message']}\n{result.log}"
        return result

    def run(self, *args, expect="COMPLETED", **keys):
        return self.finish(self.submit(*args, **keys), expect)

    def results(self, experiment_id):
        return [Result(self, experiment_id, index) for index in range(len(self.store.trials(experiment_id)))]

    def search(self, *args, expect="COMPLETED", **keys):
        return self.results(self.run(*args, expect=expect, **keys).id)

    def until(self, condition):
        """Runs the scheduler until then, and leaves the workers as they are."""
        scheduler = Scheduler(self.store, self._executor)
        with contextlib.closing(scheduler):
            return wait_for(lambda: scheduler.tick() or condition())

    def until_held(self, experiment_id=1):
        self.until((self.store.home.experiment(experiment_id) / "held").exists)

    def release(self, *experiment_ids):
        for experiment_id in experiment_ids:
            (self.store.home.experiment(experiment_id) / "released").touch()

    def resume(self, result, *overrides, expect="COMPLETED"):
        control.continue_(self.store, result.id, overrides)
        return self.finish(result.id, expect)

    def check_exact(self, *args, pause_at, data=None, **keys):
        """Run straight through, and again with pauses, and compare everything. Returns both."""
        straight = self.run(*args, data=data, **keys)
        paused = self.run(*args, data=(data or {}) | {"pause_at": list(pause_at)}, **keys)
        assert paused.trial["attempts"] == len(pause_at) + 1
        assert "not exact" not in paused.log
        paused.assert_equals(straight)
        return straight, paused

    def close(self):
        for attempt in self.store.running_attempts():
            self._executor.kill(folder := self.store.folder_of(attempt))
            self._executor.clean_up(folder, attempt)
        self.store.close()
