"""Config keys for a number of ranks on a backend, and ways to compare what different ones have learned."""

import json

import pytest
import torch

from harness.checkpoint.format.lazy_tensor import AnyTensor, leaves, loaded
from harness.checkpoint.restore.opening import open_checkpoint

TORCHS_BACKENDS = ("ddp", "zero", "fsdp")
BACKENDS = (*TORCHS_BACKENDS, "horovod", "xla")  # conftest marks the cases of those that need a library
each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_of_torchs_backends = pytest.mark.parametrize("backend", TORCHS_BACKENDS)
slow = pytest.mark.slow


def on_backends(*backends):
    """Run a test on the backends whose code differs for what it checks.

    ZeRO is DDP with a divided optimizer, so a case on ZeRO covers DDP's averaging too. Horovod replaces only the
    averaging. XLA replaces the averaging, the placing of weights and the fetching of state. FSDP differs throughout.
    """
    return pytest.mark.parametrize("backend", backends)


def paired(backends_by_case):
    """Return each case with each of its backends, which are chosen as `on_backends` describes."""
    return [(case, backend) for case, backends in backends_by_case.items() for backend in backends]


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
