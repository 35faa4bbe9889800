"""Where an experiment's code and a trial came from, and where that ran, as rows of a table."""

from typing import Any

from harness.service.queries.views import GitView, ProvenanceView, SourceView, TrialView
from harness.text import abbreviate

_SHOWN_PACKAGES = ("torch", "transformers", "lightning", "peft", "accelerate", "trial-harness")


def git_text(git: GitView | None) -> str | None:
    if git is None:
        return None
    branch = f" on {git['branch']}" if git["branch"] else ""
    return f"{git['commit']}{branch}{', with uncommitted changes' * git['dirty']}"


def provenance_rows(provenance: ProvenanceView | None) -> list[tuple[str, Any]]:
    if provenance is None:
        return []
    packages = provenance["packages"]
    versions = [f"Python {provenance['python']}", *(f"{n} {packages[n]}" for n in _SHOWN_PACKAGES if n in packages)]
    return [
        ("Commit", git_text(provenance["git"])),
        ("Command", provenance["command"]),
        ("Packages", f"{', '.join(versions)}; --json has all {len(packages)}"),
    ]


def origin_rows(trial: TrialView) -> list[tuple[str, Any]]:
    rows = [("Started from", _source_text(trial["source"]))] if trial["source"] else []
    places = [
        f"{abbreviate(each['hosts'])}: {abbreviate(each['devices'], 8)}"
        for each in trial["attempt_history"]
        if each["hosts"]
    ]
    return [*rows, ("Ran on", "; ".join(dict.fromkeys(places)))] if places else rows


def _source_text(source: SourceView) -> str:
    if source["kind"] == "fork":
        return f"a fork of trial {source['trial_id']} at batch {source['at_batch']}"
    whose = f" of trial {source['trial_id']}" if source["trial_id"] else ""
    return f"{source['checkpoint']} (a {source['kind'].replace('_', ' ')}{whose})"
