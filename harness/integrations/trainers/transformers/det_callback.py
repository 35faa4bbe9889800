"""`determined.transformers.DetCallback`. The attachment does its work, so it only holds the script's choices."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import Trainer, TrainerCallback

from harness.integrations.trainers.transformers.hooks import install


class DetCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches to its trainer, although the script has opened the Core API, and whatever `runtime.attach` says."""

    asks_to_attach = True
    unsaved_attributes = ("core_context", "user_data")

    def __init__(
        self,
        core_context: object,
        args: object,
        filter_metrics: Sequence[str] | None = None,
        user_data: Mapping[str, Any] | None = None,
        *,
        tokenizer: object = None,
    ) -> None:
        """Keep the script's choices of what to report and to save.

        If `filter_metrics` is given, a metric is reported only if its name has one of those words. `user_data` is
        written to each checkpoint as `my_data.json`.
        """
        self.core_context = core_context
        self.filter_metrics = filter_metrics
        self.user_data = user_data
        install(sys.modules[Trainer.__module__])

    def filtered(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        wanted = self.filter_metrics or [""]
        return {name: value for name, value in logs.items() if any(word in name for word in wanted)}
