"""Compares a replay with what the trial recorded: its reports, its failure, and a checkpoint at the replay's end."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.checkpoint.format.rank_index import read_whole_manifest
from harness.checkpoint.stores.remote import is_url
from harness.protocol.events import BY_SCRIPT, Ended, Event, MetricsReported, Started
from harness.records import CheckpointRecord
from harness.service.queries.health import CheckpointHealth
from harness.service.replay.plan import Plan
from harness.store.home import Home
from harness.store.store import Store
from harness.text import abbreviate, are_alike, one_line


@dataclass(frozen=True)
class Verdict:
    same: list[str]  # what was compared and found the same
    differences: list[str]
    failure: str | None  # the exception that ended the replay
    was_cut_short: bool  # by the user


def checkpoint_to_compare(store: Store, plan: Plan) -> CheckpointRecord | None:
    saved = (each for each in store.checkpoints(plan.trial.id) if each.batches == plan.until)
    at_hand = (each for each in saved if each.reason != BY_SCRIPT and not is_url(each.storage))
    return next(iter(CheckpointHealth(store).intact(at_hand)), None)


def judge(
    store: Store, plan: Plan, events: Sequence[Event], progress: int | None, saved: Path | None, scratch: Home
) -> Verdict:
    ended = next(event for event in reversed(events) if isinstance(event, Ended))
    message = (ended.message or "").replace(str(scratch.root), str(store.home.root))
    has_quit = "BdbQuit" in message
    has_failed = ended.has_failed and not has_quit
    was_cut_short = has_quit or (
        ended.outcome == "paused" and (progress or 0) < min(plan.until, plan.trial.total_batches or 0)
    )
    same, differences = _compare_reports(store, plan, events)
    if saved and not (has_failed or was_cut_short) and (recorded := checkpoint_to_compare(store, plan)):
        if names := _differing_tensors(store.path_of(recorded), saved):
            differences.append(f"The checkpoint at batch {plan.until} differs in {abbreviate(names)}.")
        else:
            same.append(f"the weights and the optimizer's state at batch {plan.until}, bit for bit")
    if has_failed and plan.failure and _is_the_same(dataclasses.replace(ended, message=message), plan.failure):
        same.append("the failure")
    elif has_failed:
        recorded_end = f"failed with: {plan.failure.message}" if plan.failure else "did not fail there."
        differences.append(f"The replay has failed as above, and the trial {recorded_end}")
    elif plan.failure and not was_cut_short:
        differences.append(f"The trial's failure has not come back: {plan.failure.message}")
    secrets = plan.experiment.secrets
    failure = secrets.hide_in_output(message) if has_failed else None
    return Verdict(same, list(map(secrets.hide_in_output, differences)), failure, was_cut_short)


def _is_the_same(one: Ended, other: Ended) -> bool:
    """Compare two failures. An exception may quote a path, and a death its use of memory after the first sentence."""
    if one.fault and other.fault:
        return one.fault == other.fault or (one.fault.batch, one.message) == (other.fault.batch, other.message)
    return (one.message or "").partition(". ")[0] == (other.message or "").partition(". ")[0]


def _compare_reports(store: Store, plan: Plan, events: Sequence[Event]) -> tuple[list[str], list[str]]:
    replayed: list[MetricsReported] = []
    for event in events:
        if isinstance(event, Started):
            replayed = [each for each in replayed if each.number < event.reports]
        elif isinstance(event, MetricsReported):
            replayed.append(event)
    recorded = {(each.kind, each.batches): each.metrics for each in store.reports([plan.trial.id], None)}
    pairs = [(each, recorded[each.group, each.batches]) for each in replayed if (each.group, each.batches) in recorded]
    for report, before in pairs:
        for name in before | report.metrics:
            if not are_alike(was := before.get(name), now := report.metrics.get(name)):
                place = f"{report.group} at batch {report.batches}"
                return [], [f"The first report to differ is {place}: {one_line(name)} was {was!r}, and is {now!r}."]
    return [f"{len(pairs)} report{'s' * (len(pairs) > 1)} of metrics"] if pairs else [], []


def _differing_tensors(*folders: Path) -> list[str]:
    manifests = map(read_whole_manifest, folders)
    one, other = ({n: [c.xxh3 for c in tensor.chunks] for n, tensor in each.tensors.items()} for each in manifests)
    learned = (name for name in one | other if name.startswith(("models/", "optimizers/", "loose_parameters")))
    return [name for name in learned if one.get(name) != other.get(name)]
