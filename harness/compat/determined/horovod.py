"""Provides `hvd`, which imports Horovod only when it is used, so that importing the name never fails."""

import importlib
from typing import Any


class _Horovod:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "require_horovod_type":
            return lambda *_: None
        try:
            return getattr(importlib.import_module("horovod.torch"), name)
        except ModuleNotFoundError:
            fix = "Use context.distributed, or run `harness install horovod` and set runtime.backend: horovod."
            raise ImportError(f"hvd.{name} needs Horovod, which is not installed. {fix}") from None


hvd = _Horovod()
