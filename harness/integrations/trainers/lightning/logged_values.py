"""What `self.log` has gathered in the epoch so far. Without it, a resumed epoch's means would be of a part."""

import dataclasses
import sys
from typing import Any

import torch

from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part

_OF_THE_CONNECTOR = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_OF_A_VALUE = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count")


class LoggedValues(Part):
    per_rank = is_bookkeeping = True

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results

    def capture(self) -> dict[str, Any]:
        connector = vars(self._trainer._logger_connector)
        results = {key: self._describe(result) for key, result in self._results.items()}
        return {"connector": {name: connector[name] for name in _OF_THE_CONNECTOR}, "results": results}

    def _describe(self, result: Any) -> dict[str, Any]:
        meta, values = result.meta, {name: vars(result)[name] for name in _OF_A_VALUE if name in vars(result)}
        settings = {
            field.name: getattr(meta, field.name) for field in dataclasses.fields(meta) if field.name != "_sync"
        }
        if not result.is_tensor:  # It is one of the module's torchmetrics, whose state is among its attributes.
            modules = self._trainer.lightning_module.named_modules()
            values["value"] = next((name for name, module in modules if module is result.value), None)
        return {
            "meta": settings | {"reduce_fx": meta.reduce_fx.__name__},
            "sync": {"_should": meta.sync.should, "_op": meta.sync.op, "rank_zero_only": meta.sync.rank_zero_only},
            "is_tensor": result.is_tensor,
            "values": values,
        }

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        def apply() -> None:
            vars(self._trainer._logger_connector).update(saved["connector"])
            self._results.clear()
            for key, each in saved["results"].items():
                if each["is_tensor"] or each["values"]["value"] is not None:
                    self._results[key] = self._rebuild(each)

        return apply

    def _rebuild(self, saved: dict[str, Any]) -> Any:
        library, values = sys.modules[type(self._results).__module__], saved["values"]
        meta = library._Metadata(**saved["meta"] | {"reduce_fx": getattr(torch, saved["meta"]["reduce_fx"])})
        meta.sync = library._Sync(fn=self._trainer.strategy.reduce, **saved["sync"])
        result = library._ResultMetric(meta, saved["is_tensor"])
        if not saved["is_tensor"]:
            values["value"] = self._trainer.lightning_module.get_submodule(values["value"])
        vars(result).update(values)
        return result
