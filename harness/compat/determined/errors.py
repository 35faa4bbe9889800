# ruff: noqa: F401 (every import is one of the module's names)
# mypy: implicit-reexport
from harness.checkpoint.errors import CheckpointError as InvalidCheckpointException
from harness.checkpoint.errors import CheckpointNotFound
from harness.errors import HarnessError as InternalException
from harness.errors import InputError as InvalidConfigurationException
from trial_api import TrialError as InvalidExperimentException

from . import _absent

__getattr__ = _absent.in_module(__name__)
