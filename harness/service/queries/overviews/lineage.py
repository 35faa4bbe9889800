"""The family of a trial: those that it descends from, and all that were forked or started from any of them."""

from collections.abc import Iterator

from typing_extensions import TypedDict

from harness.records import Page, TrialRecord
from harness.service.queries import provenance
from harness.service.queries.lists.leaderboard import TrialRow, trial_row
from harness.service.queries.views import Listing, SourceView
from harness.store.store import Store


class Relative(TypedDict):
    trial: TrialRow
    name: str | None
    depth: int
    source: SourceView | None


def ancestors_of(store: Store, trial: TrialRecord) -> Iterator[TrialRecord]:
    """Yield its parent, then that one's parent, as far as they still exist."""
    while trial.parent_id is not None and (parent := store.find_trial(trial.parent_id)):
        yield (trial := parent)


def family(store: Store, trial_id: int, page: Page) -> Listing[Relative]:
    """Return the tree from its root, with each trial followed by its descendants."""
    with store.snapshot():
        trial = store.trial(trial_id)
        members, unvisited = [], [([trial, *ancestors_of(store, trial)][-1], 0)]
        while unvisited:
            members.append(member := unvisited.pop())
            unvisited += [(child, member[1] + 1) for child in reversed(store.children_of(member[0].id))]
        return Listing(items=[_relative(store, *member) for member in page.of(members)], total=len(members))


def _relative(store: Store, trial: TrialRecord, depth: int) -> Relative:
    experiment = store.experiment(trial.experiment_id)
    return Relative(
        trial=trial_row(store, experiment, trial),
        name=experiment.secrets.hidden_in(experiment.config.name),
        depth=depth,
        source=provenance.source_of(experiment, trial),
    )
