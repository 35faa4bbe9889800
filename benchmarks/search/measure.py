"""The digits example's adaptive search, against training each of its samples in full."""

import os
import sys
import tempfile
from pathlib import Path

from harness import client

CONFIG = Path(__file__).parents[2] / "examples/digits/adaptive.yaml"
IN_FULL = "searcher.name=random", "searcher.mode=null"  # one seed and one bracket, so the same samples


def measure(*overrides: str) -> tuple[float, int, list[object]]:
    """The best accuracy, the batches trained, and the samples."""
    experiment = client.create_experiment(CONFIG, overrides=overrides)
    if (state := experiment.wait()) != "COMPLETED":
        sys.exit(f"The search ended as {state}.")
    trials = experiment.describe()["trials"]
    best = max(trial["best_validation"]["value"] for trial in trials)
    return best, sum(trial["batches"] for trial in trials), [trial["hyperparameters"] for trial in trials]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["HARNESS_HOME"] = home
        (found, cost, samples), (best, full_cost, same_samples) = measure(), measure(*IN_FULL)
    print("| Search | Best accuracy | Batches |\n|---|---|---|")
    print(f"| Adaptive | {found:.2%} | {cost:,} ({cost / full_cost:.0%}) |")
    print(f"| All {len(samples)} in full | {best:.2%} | {full_cost:,} |")
    if samples != same_samples or found < best - 0.01 or 3 * cost > full_cost:
        sys.exit("The adaptive search should come within one point, on the same samples, for a third of the batches.")
