import functools
import types

import pytest
import torch
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from harness.training.backends.support.sharded_modules import is_fsdp_forward_method


class Generator(FSDPModule, torch.nn.Module):
    def __new__(cls):
        return object.__new__(cls)

    def generate(self):
        pass


@pytest.mark.oldest_torch
def test_a_registered_forward_method_is_told_from_any_other_wrapper():
    module = Generator()
    assert not is_fsdp_forward_method(module.generate)
    assert not is_fsdp_forward_method(types.MethodType(functools.wraps(module.generate)(lambda self: None), module))
    assert not is_fsdp_forward_method(None)
    register_fsdp_forward_method(module, "generate")
    assert is_fsdp_forward_method(module.generate)
