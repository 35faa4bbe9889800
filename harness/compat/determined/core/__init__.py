"""The names of `determined.core`."""

# ruff: noqa: F401 (every import is one of the module's names)
# mypy: implicit-reexport
from harness.integrations.core.checkpoint import CheckpointContext, DownloadMode
from harness.integrations.core.context import Context, ProfilerContext, TensorboardMode, init
from harness.integrations.core.distributed import DistributedContext, DummyDistributedContext
from harness.integrations.core.preempt import PreemptContext, PreemptMode
from harness.integrations.core.searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
from harness.integrations.core.train import EarlyExitReason, TrainContext

from .. import _absent

__getattr__ = _absent.in_module(__name__)
