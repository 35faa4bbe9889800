from harness.scripts.core.checkpoint import CheckpointContext, DownloadMode
from harness.scripts.core.context import Context, ProfilerContext, TensorboardMode, init
from harness.scripts.core.distributed import DistributedContext, DummyDistributedContext
from harness.scripts.core.preempt import PreemptContext, PreemptMode
from harness.scripts.core.searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
from harness.scripts.core.train import EarlyExitReason, TrainContext

from .. import _absent

__all__ = [
    "CheckpointContext",
    "Context",
    "DistributedContext",
    "DownloadMode",
    "DummyDistributedContext",
    "EarlyExitReason",
    "PreemptContext",
    "PreemptMode",
    "ProfilerContext",
    "SearcherContext",
    "SearcherMode",
    "SearcherOperation",
    "TensorboardMode",
    "TrainContext",
    "Unit",
    "init",
]
__getattr__ = _absent.in_module(__name__)
