"""What differs between two experiments."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from harness.config.problems import dotted
from harness.config.sections.hyperparameters import ranges
from harness.protocol.events import POSITION_KEYS
from harness.records import ExperimentRecord
from harness.service.queries import provenance
from harness.service.queries.views import Change, ExperimentDiff, FileChange
from harness.snapshots.code_archive import text_for_sharing
from harness.store.store import Store
from harness.text import are_alike


def diff(store: Store, a: int, b: int) -> ExperimentDiff:
    pair = store.experiment(a), store.experiment(b)

    def shown(value: Any) -> Any:  # One's secret may be a plain value in the other.
        return pair[0].secrets.hidden_in(pair[1].secrets.hidden_in(value))

    configs = [shown(each.config.as_shown()) for each in pair]
    is_drawn = any(ranges(each.config.hyperparameters) for each in pair)  # Otherwise the config shows them.
    origins = [provenance.of_code(store, each, each.code_version) for each in pair]
    packages = [{"python": each["python"], **each["packages"]} for each in origins if each]
    return ExperimentDiff(
        a=a,
        b=b,
        config=[*_changes(*configs), *_changed_secrets(*pair, shown=configs)],
        git=list(_changes(*(dict((each["git"] if each else None) or {}) for each in origins))),
        code=changed_files(store, pair, (pair[0].code_version, pair[1].code_version)),
        packages=list(_changes(*packages)) if len(packages) == len(pair) else None,
        results=list(_changes(*(shown(_results_of(store, each, is_drawn)) for each in pair))),
    )


def _changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[Change]:
    one, other = dict(leaves(a)), dict(leaves(b))
    for name in {**one, **other}:
        if not are_alike(one.get(name), other.get(name)):
            yield Change(name=name, a=one.get(name), b=other.get(name))


def leaves(section: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield dotted((*path, key)), value


def _changed_secrets(a: ExperimentRecord, b: ExperimentRecord, shown: list[dict[str, Any]]) -> Iterator[Change]:
    """Yield the keys that differ only in what is hidden, such as a variable's value, or they would pass for equal."""
    one, other = (dict(leaves(each)) for each in shown)
    for change in _changes(a.config.as_dict(), b.config.as_dict()):
        if (name := change["name"]) in one and are_alike(one[name], other.get(name)):
            yield Change(name=name, a=one[name], b=other[name])


def changed_files(
    store: Store, pair: tuple[ExperimentRecord, ExperimentRecord], versions: tuple[int, int]
) -> list[FileChange]:
    """Return how the second's code differs from the first's, in those versions."""
    a, b = pair
    snapshots = store.home.snapshot_of(a, versions[0]), store.home.snapshot_of(b, versions[1])
    old, new = (each.digests() for each in snapshots)
    changes = []
    for name in sorted(name for name in old | new if old.get(name) != new.get(name)):
        before = text_for_sharing(snapshots[0], a.config, name) if name in old else ""
        after = text_for_sharing(snapshots[1], b.config, name) if name in new else ""
        patch = None
        if before is not None and after is not None:
            names = f"{a.id}/{name}", f"{b.id}/{name}"
            lines = difflib.unified_diff(before.splitlines(), after.splitlines(), *names, lineterm="")
            patch = a.secrets.hide(b.secrets.hide("\n".join(lines))) or None
        is_in_both = name in old and name in new
        changes.append(
            FileChange(
                name=name, change="changed" if is_in_both else "added" if name in new else "removed", patch=patch
            )
        )
    return changes


def _results_of(store: Store, experiment: ExperimentRecord, with_hyperparameters: bool) -> dict[str, Any]:
    """Return the best sample's result, and the last metrics of its best trial."""
    searcher, trials = experiment.config.searcher, store.trials(experiment.id)
    best = store.ranked_samples(trials, searcher)[0]
    trial = best.trials[0]
    results: dict[str, Any] = {"state": experiment.state, "trials": len(trials), "batches": trial.batches}
    results["best"] = {searcher.metric: best.mean, "std": best.spread}
    results["hyperparameters"] = trial.hparams if with_hyperparameters else {}
    for group in store.metric_groups(trial.id):
        if report := store.last_report(trial.id, group):
            last = {k: v for k, v in report.metrics.items() if k not in POSITION_KEYS}
            results |= experiment.secrets.hidden_in_metrics({f"last_{group}": last})
    return results
