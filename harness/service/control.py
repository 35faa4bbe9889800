"""The commands that pause, resume, end and edit experiments. They record the wish, and the scheduler carries it out."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.loading import check_has_its_secrets, override_config
from harness.config.sections.brackets import with_the_brackets_of
from harness.config.yaml.writer import write_yaml
from harness.executors.registry import EXECUTORS
from harness.policy.lifecycle import Action, refusal, state_after
from harness.protocol.side_files.metadata import Metadata
from harness.records import BUSY, ENDED, ExperimentRecord, Launch, State
from harness.scheduler.checkpoint_gc import apply_retention, collect_now
from harness.scheduler.experiment_storage import checked_root, settle_folder
from harness.service.continuing import check_can_continue, notes_on_continuing, reopen_rungs, reopen_trials
from harness.service.steering.edited_config import with_secrets
from harness.service.submit.environment import launch_to_go_on
from harness.service.submit.new_version import NewCode, drafting
from harness.snapshots.working_folder import WorkingFolder
from harness.store.store import Store


def _transition(store: Store, experiment_id: int, action: Action) -> None:
    with store.transaction():
        store.transition(store.experiment(experiment_id), action)


def pause(store: Store, experiment_id: int) -> None:
    _transition(store, experiment_id, Action.PAUSE)


def cancel(store: Store, experiment_id: int) -> None:
    _transition(store, experiment_id, Action.CANCEL)


def kill(store: Store, experiment_id: int) -> None:
    _transition(store, experiment_id, Action.KILL)


def kill_trial(store: Store, trial_id: int) -> None:
    """End a trial at once. The rest of its search goes on."""
    with store.transaction():
        experiment = store.experiment_of(trial_id)
        store.transition(store.trial(trial_id) if experiment.config.searcher.is_a_search else experiment, Action.KILL)


def background_launch(experiment: ExperimentRecord, config: ExperimentConfig) -> Launch:
    """Return the launch to go on with. This may be slow, so it is not for use inside a transaction."""
    EXECUTORS[experiment.launch.executor].check_can_run_in_background(experiment, config)
    return launch_to_go_on(config, experiment.launch)


def activate(store: Store, experiment_id: int) -> None:
    stored = store.experiment(experiment_id)
    launch = background_launch(stored, stored.config)
    with store.transaction():
        store.transition(store.experiment(experiment_id), Action.ACTIVATE, in_foreground=False, launch=launch)


def continue_(
    store: Store,
    experiment_id: int,
    overrides: Sequence[str],
    accepts_changed_files: bool = False,
    code: NewCode | None = None,
) -> list[str]:
    """Reopen the experiment, and return any notes on the overrides."""
    stored = store.experiment(experiment_id)
    config = override_config(stored.config, overrides)
    check_has_its_secrets(config)
    launch = background_launch(stored, config)
    root = checked_root(config, Path(stored.config_path), launch)
    new_code = drafting(store, stored, config, root, code) if code else contextlib.nullcontext()
    with new_code as draft, store.transaction():
        experiment = store.experiment(experiment_id)
        state_after(experiment, Action.CONTINUE)  # This check comes first, since its error is the clearest.
        config = override_config(experiment.config, overrides)
        config = config.model_copy(
            update={"searcher": with_the_brackets_of(experiment.config.searcher, config.searcher)}
        )
        check_can_continue(store, experiment, config)
        settle_folder(store, experiment, config, root)
        reopen_trials(store, experiment, config)
        reopen_rungs(store, experiment, config)
        if accepts_changed_files:
            for trial in store.trials(experiment_id):
                WorkingFolder(store.home.trial(experiment_id, trial.id)).accept_changed_links()
        store.transition(experiment, Action.CONTINUE, in_foreground=False, config=config, launch=launch)
        if draft is not None:
            draft.adopt(store, experiment)
    return notes_on_continuing(store, stored, config)


def set_resource(store: Store, experiment_id: int, key: str, value: int | None) -> None:
    """Set `priority` or `max_slots`, which the scheduler acts on at once."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if experiment.state not in (*BUSY, State.PAUSED):
            raise refusal(experiment, "change", f"Use `harness experiment continue {experiment_id} --config ...`.")
        set_keys(store, experiment_id, {f"resources.{key}": value})


def set_keys(store: Store, experiment_id: int, values: Mapping[str, object]) -> None:
    """Set keys of the config that no worker reads."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        overrides = [f"{key}={write_yaml(value)}" for key, value in values.items()]
        store.update(experiment, config=override_config(experiment.config, overrides))


def relabel(store: Store, experiment_id: int, add: Sequence[str] = (), remove: Sequence[str] = ()) -> None:
    with store.transaction():
        labels = dict.fromkeys((*store.experiment(experiment_id).config.labels, *add))
        set_keys(store, experiment_id, {"labels": [label for label in labels if label not in remove]})


def set_retention(store: Store, experiment_id: int, counts: Mapping[str, int]) -> None:
    with store.transaction():
        set_keys(store, experiment_id, {f"checkpoint_storage.{key}": value for key, value in counts.items()})
        apply_retention(store, store.experiment(experiment_id))
    collect_now(store, [trial.id for trial in store.trials(experiment_id)])


def set_archived(store: Store, experiment_id: int, is_archived: bool) -> None:
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if is_archived and experiment.state not in ENDED:
            raise refusal(experiment, "archive", "Wait for it, or cancel it.")
        store.update(experiment, is_archived=is_archived)


def change(
    store: Store, experiment_id: int, titles: Mapping[str, object], priority: int | None, is_archived: bool | None
) -> None:
    """Make all of these changes, or none. `titles` may have the name, the description and the labels."""
    with store.transaction():
        experiment = store.experiment(experiment_id)
        if real := experiment.config.model_dump(include=set(titles)):
            set_keys(store, experiment_id, with_secrets(dict(titles), experiment.secrets.hidden_in(real), real))
        if priority is not None:
            set_resource(store, experiment_id, "priority", priority)
        if is_archived is not None:
            set_archived(store, experiment_id, is_archived)


def set_checkpoint_metadata(store: Store, trial_id: int, uuid: str, values: Mapping[str, Any]) -> None:
    Metadata(store.home.trial(store.trial(trial_id).experiment_id, trial_id)).write(uuid, values)
