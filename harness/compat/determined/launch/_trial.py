"""Runs one rank of a launcher's `--trial`, when the launcher is only a part of the entrypoint."""

import sys

from harness.integrations.cluster_info import get_cluster_info
from harness.integrations.trainer import Trainer
from harness.integrations.trainer_context import init
from harness.training.live_trial import import_trial_class

if __name__ == "__main__":
    info, name = get_cluster_info(), sys.argv.pop()
    assert info is not None
    with init(aggregation_frequency=info.trial._config["optimizations"]["aggregation_frequency"]) as context:
        Trainer(import_trial_class(name)(context), context).fit()
