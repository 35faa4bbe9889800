"""`determined.transformers.DetCallback`. It holds the script's choices, and others do the work."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from harness.integrations.core.context import Context
from harness.integrations.trainers.transformers import output_dir
from harness.integrations.trainers.transformers.hooks import install
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec


class DetCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches to its trainer, although the script has opened the Core API, and whatever `runtime.attach` says.

    A release of transformers that is too old for that reports and saves through the Core API.
    """

    asks_to_attach = True
    unsaved_attributes = ("core_context", "user_data")
    current_op = None  # Scripts only pass it on to `dsat_reporting_context`.

    def __init__(
        self,
        core_context: Context,
        args: object,
        filter_metrics: Sequence[str] | None = None,
        user_data: Mapping[str, Any] | None = None,
        *,
        tokenizer: object = None,
    ) -> None:
        """Keep the script's choices of what to report and to save.

        If `filter_metrics` is given, a metric is reported only if it is the searcher's or its name has one of those
        words. `user_data` is written to each checkpoint as `my_data.json`.
        """
        self.core_context = core_context
        self.filter_metrics = list(filter_metrics or [""])
        self.user_data = user_data
        if (folder := AttemptFolder.of_this_process()) is not None:
            spec = AttemptSpec.read(folder.spec)
            self.filter_metrics += [spec.config.searcher.metric, spec.config.searcher.unit]
            if hasattr(args, "output_dir"):  # The script goes on to look there for a checkpoint.
                output_dir.keep_out_of_tmp(args, spec)
                output_dir.keep_apart(args, spec)
        install(sys.modules[Trainer.__module__])

    def filtered(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in logs.items() if any(word in name for word in self.filter_metrics)}

    def write_user_data(self, checkpoint: Path) -> None:
        if self.user_data is not None:
            (checkpoint / "my_data.json").write_text(json.dumps(self.user_data, default=str))
