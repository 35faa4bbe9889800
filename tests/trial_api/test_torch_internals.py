"""A private name that torch has renamed stops a trial, and never changes what it computes."""

import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.lab import copy_trials_named_in
from tests.support.paths import ROOT
from trial_api import TrialError, _torch_internals
from trial_api._optimizers import has_step_hooks

pytestmark = pytest.mark.oldest_torch


def raises_for(name):
    return pytest.raises(TrialError, match=rf"torch {re.escape(torch.__version__)} has no \S*{name}, a private name")


def test_a_trial_fails_at_its_start_and_is_not_restarted(lab):
    source = "import torch\nfrom contract import OneWeight\ndel torch.nn.Module._save_to_state_dict\n"
    lab.write("renamed.py", source)
    copy_trials_named_in("contract", lab.code)
    failed = lab.run("renamed:OneWeight", max_restarts=3, expect="ERROR")
    assert f"torch {torch.__version__} has no Module._save_to_state_dict" in failed.trial["message"]
    assert (failed.trial["attempts"], failed.trial["batches"]) == (1, 0)


def test_a_missing_function_fails_on_import(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_norm")
    with raises_for("_foreach_norm"):
        runpy.run_path(_torch_internals.__file__)


def test_a_missing_attribute_is_not_created_by_replacing_it():
    with raises_for("_flat_weight_refs"):
        _torch_internals.rnn_weight_references.replace(torch.nn.Module(), [])


def test_the_check_draws_no_random_number_and_imports_nothing():
    script = """
import sys, torch
from trial_api._torch_internals import check_torch
modules, state = set(sys.modules), torch.get_rng_state()
check_torch()
assert set(sys.modules) == modules and torch.equal(torch.get_rng_state(), state)
assert "torch.distributed.fsdp" not in modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["unsharded_param", "unsharded_accumulated_grad", "sharded_param"])
def test_a_renamed_part_of_fsdps_record_is_not_taken_for_no_gradient(name):
    members = dict.fromkeys({"unsharded_param", "unsharded_accumulated_grad", "sharded_param"} - {name})
    group = SimpleNamespace(fsdp_params=[type("FSDPParam", (), members)()], _post_forward_indices=[])
    module = SimpleNamespace(_get_fsdp_state=lambda: SimpleNamespace(_fsdp_param_groups=[group]))
    with raises_for(rf"\.{name}"):
        _torch_internals.check_fsdp(module)


def test_only_an_optimizer_that_torch_initialized_has_step_hooks():
    assert has_step_hooks(torch.optim.SGD([torch.zeros(1)]))
    assert not has_step_hooks(object.__new__(torch.optim.SGD))
    assert not has_step_hooks(SimpleNamespace(param_groups=[]))
