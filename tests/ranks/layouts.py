"""Config keys for a number of ranks on a backend, and ways to compare what different ones have learned."""

import json

import pytest
import torch

from harness.checkpoint.deferred import AnyTensor, leaves, loaded
from harness.checkpoint.opening import open_checkpoint

TORCHS_BACKENDS = ("ddp", "zero", "fsdp")
BACKENDS = (*TORCHS_BACKENDS, "horovod", "xla")  # conftest marks the cases of those that need a library
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_of_torchs_backends = pytest.mark.parametrize("backend", TORCHS_BACKENDS)
all_but_xla = pytest.mark.parametrize("backend", [*TORCHS_BACKENDS, "horovod"])  # which compiles in every process
slow = pytest.mark.ranks


def on(ranks, backend=None, hparams=None, **runtime):
    """Under FSDP every linear layer is a block, since these models are too small for the default."""
    blocks = {"fsdp_blocks": ["Linear"]} if backend == "fsdp" else {}
    return {
        "resources": {"slots_per_trial": ranks},
        "runtime": {"backend": backend, "hang_timeout_seconds": 60, **blocks, **runtime},
        "hparams": {"global_batch_size": 6} | (hparams or {}),
    }


def moved_to(ranks, backend=None):
    return f"resources.slots_per_trial={ranks}", f"runtime={json.dumps(on(ranks, backend)['runtime'])}"


def whole_tensors(checkpoint, kinds=("models", "optimizers", "loose_parameters")):
    parts = {name: part for name, part in open_checkpoint(checkpoint).parts.items() if name.startswith(kinds)}
    return {path: loaded(leaf) for path, leaf in leaves(parts) if isinstance(leaf, AnyTensor)}


def assert_same_bits(one, other):
    torch.testing.assert_close(whole_tensors(one), whole_tensors(other), rtol=0, atol=0)


def assert_close(result, other, tolerance=1e-5):
    torch.testing.assert_close(whole_tensors(result.final), whole_tensors(other.final), rtol=tolerance, atol=tolerance)


def records_in_order(result, ranks_by_batch):
    """The indices that were trained on, batch by batch and within one rank by rank."""
    notes = [{batch: indices for batch, indices, _ in result.journal("batch", rank)} for rank in range(4)]
    return [i for batch, ranks in enumerate(ranks_by_batch) for rank in range(ranks) for i in notes[rank][batch]]
