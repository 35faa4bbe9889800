"""The changes of state that a user may ask for. The scheduler carries them out."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.checkpoint.stores.local import MARKER
from harness.checkpoint.stores.remote import StoreUnreachable, is_url
from harness.config.experiment import ExperimentConfig
from harness.config.loading import check_has_its_secrets, override_config
from harness.config.yaml.writer import write_yaml
from harness.errors import HarnessError, InputError
from harness.locks import holding, is_held
from harness.policy.retention import apply_retention
from harness.records import BUSY, ENDED, CheckpointState, ExperimentRecord, State
from harness.scheduler.checkpoint_gc import tidy_now
from harness.scheduler.experiment_storage import checked_root, runner_for, settle_folder
from harness.service.continuing import check_can_continue, reopen, retry_failed_trials
from harness.service.downloads import kept_checkpoint
from harness.service.submit.environment import Launch
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store

_RESUMABLE = (State.ACTIVE, State.STOPPING_PAUSED, State.PAUSED)


def _refusal(experiment: ExperimentRecord, verb: str, fix: str = "") -> InputError:
    state = "queued or running" if experiment.state is State.ACTIVE else experiment.state
    return InputError(f"Cannot {verb} experiment {experiment.id}: it is {state}. {fix}".strip())


def pause(store: Store, experiment_id: int) -> None:
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in _RESUMABLE:
            raise _refusal(experiment, "pause")
        if experiment.state is State.ACTIVE:
            store.update(experiment, state=State.STOPPING_PAUSED)


def activate(store: Store, experiment_id: int) -> None:
    stored = store.experiment(experiment_id)
    _check_has_a_place(stored, stored.config)
    launch = Launch.from_this_process(stored.config)
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in _RESUMABLE:
            raise _refusal(experiment, "activate", f"Use `harness experiment continue {experiment_id}`.")
        store.update(experiment, state=State.ACTIVE, in_foreground=False, launch=launch.over(experiment.launch))


def _check_has_a_place(experiment: ExperimentRecord, config: ExperimentConfig) -> None:
    """Or it would train on the login node."""
    if experiment.launch.allocation and config.runtime.executor is None:
        raise InputError(
            f"Experiment {experiment.id} ran in a Slurm job of your own. Submit that again, or say where it is to run: "
            f"harness experiment continue {experiment.id} --config runtime.executor=slurm (or local)."
        )


def stop(store: Store, experiment_id: int, kill: bool) -> None:
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state is State.CANCELED or experiment.state is State.STOPPING_KILLED:
            return
        if experiment.state not in (*BUSY, State.PAUSED):
            raise _refusal(experiment, "kill" if kill else "cancel")
        store.update(experiment, state=State.STOPPING_KILLED if kill else State.STOPPING_CANCELED)


@contextlib.contextmanager
def in_foreground(store: Store, experiment_id: int, launch: Launch) -> Iterator[None]:
    """Have an experiment run for as long as this process follows it. One that runs in the background stays there."""
    is_followed = is_held(store.home.followers_lock(experiment_id))
    with holding(store.home.followers_lock(experiment_id), shared=True):
        with store.transaction():
            experiment = store.experiment(experiment_id)
            is_retried = experiment.state in (State.ERROR, State.COMPLETED) and retry_failed_trials(store, experiment)
            if experiment.state in _RESUMABLE or is_retried:
                theirs, ours = (each.request and each.request.split()[0] for each in (experiment.launch, launch))
                if experiment.state is State.ACTIVE and is_followed and theirs not in (None, ours):
                    launch = experiment.launch  # another job is running it
                follows = experiment.in_foreground or experiment.state is not State.ACTIVE or bool(launch.allocation)
                store.update(experiment, state=State.ACTIVE, in_foreground=follows, launch=launch, ended_at=None)
        try:
            yield
        except HarnessError:  # the scheduler has failed, so it cannot do the pausing
            _ask_workers_to_stop(store, experiment_id)
            raise


def _ask_workers_to_stop(store: Store, experiment_id: int) -> None:
    with contextlib.suppress(OSError, InputError):
        for trial in store.trials(experiment_id) if store.experiment(experiment_id).in_foreground else ():
            for attempt in store.attempts(trial.id)[-1:]:
                store.home.attempt(experiment_id, trial.id, attempt.number).request_stop()


def continue_(store: Store, experiment_id: int, overrides: Sequence[str], accepts_changed_files: bool = False) -> None:
    # These may be slow, so they are not inside the transaction.
    stored = store.experiment(experiment_id)
    config = override_config(stored.config, overrides)
    _check_has_a_place(stored, config)
    check_has_its_secrets(config)
    launch = Launch.from_this_process(config).over(stored.launch)
    root = checked_root(config, Path(stored.config_path), launch)
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in (*ENDED, State.PAUSED):
            raise _refusal(experiment, "continue", f"Wait for it, or use `harness experiment pause {experiment_id}`.")
        config = override_config(experiment.config, overrides)
        check_can_continue(store, experiment, config)
        settle_folder(store, experiment, config, root)
        reopen(store, experiment, config)
        if accepts_changed_files:
            for trial in store.trials(experiment_id):
                WorkingFolder(store.home.trial(experiment_id, trial.id)).accept_changed_links()
        store.update(experiment, state=State.ACTIVE, in_foreground=False, ended_at=None, config=config, launch=launch)


def kill_trial(store: Store, trial_id: int) -> None:
    """The rest of its search goes on."""
    with store.transaction():
        trial = store.trial(trial_id)
        if not store.experiment(trial.experiment_id).config.searcher.is_a_search:
            stop(store, trial.experiment_id, kill=True)
        elif trial.state not in (State.ACTIVE, State.CANCELED):
            raise InputError(f"Cannot kill trial {trial_id}: it is {trial.state}.")
        else:
            store.update(trial, state=State.CANCELED)


def set_resource(store: Store, experiment_id: int, key: str, value: int | None) -> None:
    """`priority` or `max_slots`, which the scheduler acts on at once."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in (*BUSY, State.PAUSED):
            raise _refusal(experiment, "change", f"Use `harness experiment continue {experiment_id} --config ...`.")
        set_keys(store, experiment_id, {f"resources.{key}": value})


def set_keys(store: Store, experiment_id: int, values: Mapping[str, object]) -> None:
    """For those that no worker reads."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        overrides = [f"{key}={write_yaml(value)}" for key, value in values.items()]
        store.update(experiment, config=override_config(experiment.config, overrides))


def relabel(store: Store, experiment_id: int, add: Sequence[str] = (), remove: Sequence[str] = ()) -> None:
    with store.transaction():
        labels = dict.fromkeys((*store.experiment(experiment_id).config.labels, *add))
        set_keys(store, experiment_id, {"labels": [label for label in labels if label not in remove]})


def set_retention(store: Store, experiment_id: int, policy: Mapping[str, int]) -> None:
    with store.transaction():
        set_keys(store, experiment_id, {f"checkpoint_storage.{key}": value for key, value in policy.items()})
        apply_retention(store, store.experiment(experiment_id))
    tidy_now(store)


def set_archived(store: Store, experiment_id: int, is_archived: bool) -> None:
    """It is left out of `experiment list`."""
    experiment, mark = store.experiment(experiment_id), store.home.archived_mark(experiment_id)
    if is_archived and experiment.state not in ENDED:
        raise _refusal(experiment, "archive", "Wait for it, or cancel it.")
    if is_archived:
        mark.touch()
    else:
        mark.unlink(missing_ok=True)


def delete_checkpoints(store: Store, uuids: Sequence[str]) -> list[str]:
    """Return those whose files are left alone, because this home is a copy of the one that owns them."""
    with store.transaction():
        for checkpoint in (checkpoints := [kept_checkpoint(store, each) for each in uuids]):
            trial = store.trial(checkpoint.trial_id)
            if trial.state is State.ACTIVE and store.checkpoints(trial.id)[0] == checkpoint:
                raise InputError(f"Trial {trial.id} resumes from {checkpoint.uuid}. Let it end, or kill it first.")
            if other := store.needed_as_starts().get(store.path_of(checkpoint)):
                raise InputError(f"Experiment {other} has yet to start from {checkpoint.uuid}. Let it run first.")
            store.update(checkpoint, state=CheckpointState.DELETING)
    tidy_now(store)
    return [store.location_of(each) for each in checkpoints if store.home.has_borrowed(each.storage)]


def delete(store: Store, experiment_id: int) -> list[str]:
    """Return the folders of checkpoints that are left alone, because this home is a copy of the one that owns them."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state in BUSY:
            raise _refusal(experiment, "delete", f"Stop it first: `harness experiment kill {experiment_id}`.")
        ours = {store.path_of(c) for trial in store.trials(experiment_id) for c in store.checkpoints(trial.id)}
        for path, other in store.needed_as_starts().items():
            if path in ours:
                raise InputError(f"Experiment {other} has yet to start from {path}. Let it run, or delete it first.")
        store.update(experiment, state=State.DELETING)  # the record goes last, so a second try finds the rest
    attempts = [attempt for trial in store.trials(experiment_id) for attempt in store.attempts(trial.id)]
    borrowed = {each.storage.rpartition("/")[0] for each in attempts if store.home.has_borrowed(each.storage)}
    remotes = [remote for remote in store.remotes() if remote.experiment_id == experiment_id]
    for remote in (remote for remote in remotes if not store.home.has_borrowed(remote.url)):
        try:
            runner_for(experiment.config, experiment.launch.renewed()).run("delete", store.remote(remote.url))
        except StoreUnreachable as error:
            raise HarnessError(f"{error}. Delete the experiment again once the store is back.") from None
    in_storage = {store.storage_of(attempt).folder.parent for attempt in attempts if not is_url(attempt.storage)}
    folders = [folder for folder in in_storage if (folder / MARKER).exists() and str(folder) not in borrowed]
    start = Path(experiment.start.path) if experiment.start and experiment.start.url else Path()
    folders += [folder for folder in start.parents if folder.parent == store.home.downloads]
    for folder in (*folders, store.home.experiment(experiment_id)):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    store.execute("DELETE FROM experiments WHERE id = ?", experiment_id)
    return sorted(borrowed)
