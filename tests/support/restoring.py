"""Restores another tool's checkpoint into live objects, in this process."""

import functools

import torch

from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.leftovers import Leftovers
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.restore.pairing import under_live_names
from harness.checkpoint.state.models import ModelWeights
from harness.checkpoint.state.names import named_parameters
from harness.checkpoint.state.optimizers import OptimizerState
from harness.checkpoint.state.state_map import StateMap


def restore(path, model, optimizer=None, parts=None, attributes=None):
    """Return the report, with the checkpoint's notes among what was adapted."""
    own = {"models/0": ModelWeights(model)}
    if optimizer is not None:
        own["optimizers/0"] = OptimizerState(optimizer, functools.partial(named_parameters, [model], [optimizer]))
    state, saved = StateMap(own | (parts or {}), {}), open_checkpoint(locate(path)[0])
    leftovers = Leftovers(saved, state, attributes or {}, is_exact=False, is_a_warm_start=False)
    leftovers.look_beside(trust_pickle=False)
    matched = leftovers.share_out(under_live_names(saved, state, attributes or {}), dict)
    leftovers.raise_refusals(is_a_new_trial=True)
    plan = state.match(matched, Loader(torch.device("cpu"), {}, False), saved.path, False)
    plan.apply()
    plan.report.adapted += saved.notes
    return plan.report
