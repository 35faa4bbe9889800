"""A trial with its latest reports, and with its failure taken apart into the cause and the remedies."""

import re

from typing_extensions import TypedDict

from harness.policy.advice import continue_with_code
from harness.records import State
from harness.service.queries import metrics, trials
from harness.service.queries.views import Report, TrialView
from harness.store.store import Store

_REMEDY = re.compile(r"^(To [^:\n]+): (harness .+)$", re.MULTILINE)


class Remedy(TypedDict):
    purpose: str
    command: str


class Failure(TypedDict):
    cause: str
    remedies: list[Remedy]


class TrialOverview(TrialView):
    ranks: int
    latest_reports: list[Report]  # one of each group
    failure: Failure | None


def overview(store: Store, trial_id: int) -> TrialOverview:
    view, experiment = trials.describe(store, trial_id), store.experiment_of(trial_id)
    latest = filter(None, (store.last_report(trial_id, group) for group in store.metric_groups(trial_id)))
    failure = None
    if view["state"] == State.ERROR:
        message = view["message"] or "It left no message."
        remedies = [Remedy(purpose=purpose, command=command) for purpose, command in _REMEDY.findall(message)]
        if "harness experiment continue" not in message:
            command = continue_with_code(experiment.id, experiment.code_path)
            remedies.append(Remedy(purpose="To try again with mended code", command=command))
        failure = Failure(cause=_REMEDY.sub("", message).strip(), remedies=remedies)
    return TrialOverview(
        **view,
        ranks=experiment.config.resources.ranks,
        latest_reports=[metrics.as_shown(row, experiment.secrets) for row in latest],
        failure=failure,
    )
