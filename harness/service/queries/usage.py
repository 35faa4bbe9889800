"""Queries about how fast trials train, and what they use."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from harness.protocol.side_files.usage import Usage, read_lines, usage_of, weighted_mean
from harness.records import AttemptRecord, TrialRecord
from harness.service.queries.views import AttemptView, UsageSample, UsageView
from harness.store.store import Store


def of_attempt(store: Store, attempt: AttemptRecord) -> Usage:
    return usage_of(store.folder_of(attempt)) if attempt.is_running else attempt.usage or Usage()


def attempt_view(trial: TrialRecord, attempt: AttemptRecord, usage: Usage) -> AttemptView:
    return AttemptView(
        number=attempt.number,
        outcome=attempt.outcome,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        code_version=attempt.code_version,
        hosts=usage.hosts,
        devices=usage.devices or (["CPU"] if usage.hosts else []),
        usage=view_of(trial, [usage]),
    )


def view_of(trial: TrialRecord, usages: Sequence[Usage]) -> UsageView:
    """Sum up attempts. Batches that a restart has trained again count again, as their time does."""
    seconds, batches = sum(each.seconds for each in usages), sum(each.batches for each in usages)
    rate, batch_size = batches / seconds if batches and seconds else None, trial.hparams.get("global_batch_size")
    waits = [each.data_seconds for each in usages if each.data_seconds is not None]
    return UsageView(
        seconds=seconds or None,
        batches_per_second=rate,
        records_per_second=rate * batch_size if rate and isinstance(batch_size, int) else None,
        data_wait=min(sum(waits) / seconds, 1) if waits and rate else None,
        cpu_cores=weighted_mean((each.cpu_cores, each.seconds or 1) for each in usages),
        peak_memory=max(filter(None, (each.peak_memory for each in usages)), default=None),
        gpu_percent=weighted_mean((each.gpu_percent, each.seconds or 1) for each in usages),
        peak_gpu_memory=max(filter(None, (each.peak_gpu_memory for each in usages)), default=None),
    )


def seconds_left(trial: TrialRecord, batches: int, running: Usage) -> float | None:
    """Return how long a running trial needs for its remaining batches, at its recent pace."""
    rate = running.recent_batches_per_second
    return max(trial.total_batches - batches, 0) / rate if rate and trial.total_batches else None


def samples(store: Store, trial_id: int) -> list[UsageSample]:
    """Return all of a trial's samples, oldest first."""
    attempts = store.attempts(store.trial(trial_id).id)
    return sorted((sample for each in attempts for sample in _samples_of(store, each)), key=lambda each: each["time"])


def _samples_of(store: Store, attempt: AttemptRecord) -> Iterator[UsageSample]:
    folder = store.folder_of(attempt)
    blank: Any = dict.fromkeys(UsageSample.__annotations__) | {"attempt": attempt.number}
    for before, line in itertools.pairwise(read_lines(folder.pace)):
        if (seconds := line["time"] - before["time"]) > 0:
            wait = line["data_seconds"] and min((line["data_seconds"] - before["data_seconds"]) / seconds, 1)
            rate = (line["batches"] - before["batches"]) / seconds
            yield blank | {
                "time": line["time"],
                "batches": line["batches"],
                "batches_per_second": rate,
                "data_wait": wait,
            }
    for lines in map(read_lines, folder.resource_samples()):
        host = next((line["host"] for line in lines if "host" in line), None)
        sampled = [line for line in lines if "cpu_seconds" in line]
        for before, line in itertools.pairwise([{"age": 0, "cpu_seconds": 0}, *sampled]):
            cores = max(line["cpu_seconds"] - before["cpu_seconds"], 0) / max(line["age"] - before["age"], line["gap"])
            as_sampled = {key: line[key] for key in ("time", "memory", "gpu_percent", "gpu_memory")}
            yield blank | as_sampled | {"host": host, "cpu_cores": cores}
