from .. import _absent
from . import client
from .client import Checkpoint, Determined, Experiment, OrderBy, Trial, TrialOrderBy, TrialSortBy
from .client import Experiment as ExperimentReference
from .client import Trial as TrialReference

__all__ = [
    "Checkpoint",
    "Determined",
    "Experiment",
    "ExperimentReference",
    "OrderBy",
    "Trial",
    "TrialOrderBy",
    "TrialReference",
    "TrialSortBy",
    "client",
]
__getattr__ = _absent.in_module(__name__)
