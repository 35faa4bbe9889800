"""The list of experiments."""

import collections
from collections.abc import Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from harness.policy.lifecycle import Action, allows, state_after
from harness.records import BUSY, ENDED, ExperimentRecord, Page, State
from harness.scheduler.searches.history import progress_in_brief
from harness.service.queries.lists.sorting import sorted_by
from harness.service.queries.summaries import summary_of
from harness.service.queries.views import ExperimentSummary, Listing, Number
from harness.store.experiments import Title
from harness.store.store import Store

StateFilter = Literal["active", "paused", "completed", "failed", "canceled"]
SortKey = Literal["id", "name", "state", "progress", "seconds_left", "best", "trials"]

_STATES: dict[StateFilter | None, Sequence[State]] = {
    None: list(State),
    "active": BUSY,
    "paused": [State.PAUSED],
    "completed": [State.COMPLETED],
    "failed": [State.ERROR],
    "canceled": [State.CANCELED],
}
_USERS_ACTIONS = (Action.PAUSE, Action.ACTIVATE, Action.CONTINUE, Action.CANCEL, Action.KILL)


class BestSample(TypedDict):
    """The result that leads an experiment. With repeats it is a mean, and the trial is the best of its seeds."""

    trial_id: int
    value: Number
    std: float | None


class ExperimentRow(ExperimentSummary):
    searcher: str
    is_a_search: bool
    metric: str
    smaller_is_better: bool
    trials: int
    planned_trials: int
    first_trial_id: int
    best: BestSample | None
    actions: list[str]  # those that its state allows


class Label(TypedDict):
    label: str
    experiments: int


def listing(
    store: Store,
    page: Page,
    search: str = "",
    state: StateFilter | None = None,
    labels: Sequence[str] = (),
    archived: bool = False,
    sort: SortKey = "id",
    descends: bool = True,
) -> Listing[ExperimentRow]:
    """Return the experiments that have all the labels, and every word of the search in their id or their titles."""
    with store.snapshot():
        ids = store.experiment_ids(_STATES[state], archived)
        titles = store.experiment_titles() if search or labels or sort == "name" else {}
        if search or labels:
            ids = [each for each in ids if _matches(each, titles[each], search, labels)]

        def value_of(number: int) -> Any:
            if sort == "id" or sort == "name":
                return number if sort == "id" else titles[number].name
            found = row(store, number)
            return (found["best"] and found["best"]["value"]) if sort == "best" else found[sort]

        shown = page.of(sorted_by(ids, value_of, descends))
        return Listing(items=[row(store, number) for number in shown], total=len(ids))


def _matches(number: int, title: Title, search: str, labels: Sequence[str]) -> bool:
    text = " ".join([title.name or "", title.description or "", *title.labels]).casefold()
    has_each_word = all(word in text or word.lstrip("#") == str(number) for word in search.casefold().split())
    return has_each_word and set(labels) <= set(title.labels)


def labels_in_use(store: Store, page: Page) -> Listing[Label]:
    holders = collections.defaultdict(set)
    for number, title in store.experiment_titles().items():
        for label in title.labels:
            holders[label].add(number)
    items = [
        Label(label=store.experiment(min(own)).secrets.hide(label), experiments=len(own))
        for label, own in page.of(sorted(holders.items(), key=lambda pair: -len(pair[1])))
    ]
    return Listing(items=items, total=len(holders))


def row(store: Store, experiment_id: int) -> ExperimentRow:
    experiment = store.experiment(experiment_id)
    searcher, progress = experiment.config.searcher, progress_in_brief(store, experiment)
    return ExperimentRow(
        **summary_of(store, experiment, progress),
        searcher=searcher.name,
        is_a_search=searcher.is_a_search,
        metric=searcher.metric,
        smaller_is_better=searcher.smaller_is_better,
        trials=progress.created,
        planned_trials=progress.created + sum(progress.left_to_create()),
        first_trial_id=store.trials(experiment_id, Page(limit=1))[0].id,
        best=_best_of(store, experiment),
        actions=_actions_of(experiment),
    )


def _best_of(store: Store, experiment: ExperimentRecord) -> BestSample | None:
    sample = store.leading_sample(experiment)
    if sample.mean is None:
        return None
    return BestSample(trial_id=sample.trials[0].id, value=sample.mean, std=sample.spread)


def _actions_of(experiment: ExperimentRecord) -> list[str]:
    """Return the actions that would change something."""
    state = experiment.state
    actions: list[str] = [
        a for a in _USERS_ACTIONS if allows(experiment, a) and state_after(experiment, a) is not state
    ]
    if experiment.is_archived or state in ENDED:
        actions.append("unarchive" if experiment.is_archived else "archive")
    return [*actions, Action.DELETE] if allows(experiment, Action.DELETE) else actions
