"""What a search will run, and what that will cost."""

import math
from typing import TypedDict

from harness.config.experiment import ExperimentConfig
from harness.config.sections.brackets import divisor_of
from harness.errors import InputError
from harness.policy.search.methods import method_of


class PlanRow(TypedDict):
    bracket: int
    trials: int  # This many trials end at this length.
    length: int
    batches: int | None


class SearchPlan(TypedDict):
    searcher: str
    unit: str
    trials: int
    plan: list[PlanRow]
    total: int
    total_batches: int | None
    total_in_full: int


def preview(config: ExperimentConfig, epoch_length: int | None) -> SearchPlan:
    """Return the plan, assuming each rung promotes exactly its share. An asynchronous search promotes a few more."""
    searcher, divisor = config.searcher, divisor_of(config.searcher)
    unit = searcher.unit
    if searcher.extent is None:
        raise InputError("The config gives no length, so only its command knows the cost. Add searcher.max_length.")
    size = config.hyperparameters.get("global_batch_size")
    size = size.get("val") if isinstance(size, dict) else size
    batch_size = int(size) if isinstance(size, int | float) else None
    if epoch_length is None and batch_size and config.records_per_epoch:
        epoch_length = math.ceil(config.records_per_epoch / batch_size)

    def in_batches(amount: int) -> int | None:
        length = searcher.as_length(amount)
        return length.in_batches(batch_size, epoch_length) if length else None

    rows: list[PlanRow] = []
    for index, bracket in enumerate(method_of(config).brackets):
        arriving = bracket.samples
        for rung in bracket.rungs:
            passing = 0 if rung == bracket.rungs[-1] else max(math.floor(arriving / divisor), 1)
            if arriving > passing:
                trials = (arriving - passing) * searcher.repeats
                rows.append(PlanRow(bracket=index, trials=trials, length=rung, batches=in_batches(rung)))
            arriving = passing
    trials, longest = sum(row["trials"] for row in rows), searcher.extent
    is_known = all(row["batches"] for row in rows)
    return {
        "searcher": searcher.name,
        "unit": unit,
        "trials": trials,
        "plan": rows,
        "total": sum(row["trials"] * row["length"] for row in rows),
        "total_batches": sum(row["trials"] * (row["batches"] or 0) for row in rows) if is_known else None,
        "total_in_full": trials * longest,
    }
