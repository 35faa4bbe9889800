"""A checkpoint of any ranks and backend resumes on any other."""

import pytest

from tests.support.foreign_samples import assert_restored, hparams_for, sample
from tests.support.lab import resume_from, warm_start
from tests.support.layouts import (
    assert_close,
    assert_same_bits,
    moved_to,
    on,
    on_backends,
    paired,
    records_in_order,
    slow,
)

# Each layout is saved from and restored to. Whole, divided and sharded state each become the other two kinds.
WITHIN_TORCH = [
    ((1, None), (2, "ddp")),
    ((1, None), (2, "fsdp")),
    ((2, "ddp"), (3, "zero")),
    ((3, "zero"), (1, None)),
    ((3, "zero"), (3, "fsdp")),
    ((2, "fsdp"), (3, "zero")),
    ((2, "fsdp"), (3, "fsdp")),
    ((3, "fsdp"), (2, "fsdp")),
    ((3, "fsdp"), (1, None)),
]
ACROSS_LIBRARIES = [((2, "horovod"), (3, "ddp")), ((2, "horovod"), (1, "horovod")), ((2, "xla"), (1, None))]
PAIRS = [*WITHIN_TORCH, *ACROSS_LIBRARIES, *(pair[::-1] for pair in ACROSS_LIBRARIES)]


@slow
@pytest.mark.parametrize(("saver", "loader"), PAIRS, ids=str)
def test_one_layout_resumes_another(lab, reference, saver, loader):
    adam = {"optimizer": ["Adam", {}]}
    first = lab.run("ranks:Calm", 5, **on(*saver, adam))
    # With nothing left to train, it saves what it has loaded.
    assert_same_bits(lab.run("ranks:Calm", 5, start=resume_from(first.final), **on(*loader, adam)).final, first.final)

    moved = lab.resume(first, "searcher.max_length.batches=12", *moved_to(*loader))
    straight = reference("ranks:Calm", **on(1, hparams=adam))
    assert records_in_order(moved, [saver[0]] * 5 + [loader[0]] * 7) == records_in_order(straight, [1] * 12)
    assert_close(moved, straight, tolerance=1e-4)
    assert dict(moved.history()) == pytest.approx(dict(straight.history()), abs=1e-5)


@pytest.mark.oldest_torch
def test_the_report_says_what_could_not_carry_over(lab):
    first = lab.run("ranks:Everything", 6, **on(2, "fsdp"))
    grown = lab.resume(first, "searcher.max_length.batches=9", *moved_to(3, "zero"))
    for notice in (
        "The number of ranks was 2 and is now 3",
        "The backend was fsdp and is now zero",
        "The random generators of rank 2 were not saved, and are newly seeded",
        "Rank 0's state of objects/average, callbacks/epochs, callbacks/tally is copied to rank 2",
    ):
        assert grown.log.count(notice) == 1
    assert len({tuple(grown.journal("batch", rank)[-1][2]) for rank in range(3)}) == 3
    shrunk = lab.resume(grown, "searcher.max_length.batches=12", *moved_to(1))
    assert "The saved random generators of ranks 1 to 2 are not used" in shrunk.log
    assert "The state that ranks 1 to 2 had in buffers/0, callbacks/tally, reducers/0 is not used" in shrunk.log
    assert "starting afresh" not in shrunk.log
    assert "so unused" not in shrunk.log


@slow
@pytest.mark.parametrize(
    ("saver", "loader"),
    [((2, "fsdp"), (3, "ddp")), ((3, "zero"), (2, "fsdp")), ((2, "fsdp"), (1, None)), ((2, "ddp"), (2, "fsdp"))],
    ids=str,
)
def test_gradients_between_two_steps_carry_over(lab, reference, saver, loader):
    keys = {"optimizations": {"aggregation_frequency": 4}}
    moved = lab.resume(
        lab.run("ranks:Calm", 6, **on(*saver), **keys), "searcher.max_length.batches=12", *moved_to(*loader)
    )
    assert_close(moved, reference("ranks:Calm", **on(1), **keys))


@slow
@on_backends("zero", "fsdp", "xla")
def test_a_warm_start_from_other_ranks_counts_from_zero(lab, reference, backend):
    source = reference("ranks:Calm", 5, **on(3, "fsdp")).final
    one, two = (lab.run("ranks:Calm", 4, start=warm_start(source), **on(n, backend)) for n in (1, 2))
    assert_close(two, one)


@slow
@pytest.mark.parametrize(
    ("name", "backend"),
    paired(
        {
            "accelerate-fsdp1-sharded2": ("ddp", "fsdp"),
            "accelerate-fsdp2-sharded2": ("zero", "fsdp", "xla"),
            "xla-spmd-partial-optimizer": ("zero", "fsdp", "xla"),
            "ignite-zero-rank1": ("zero", "fsdp"),
            "det-0.38.1-ddp2": ("ddp", "horovod"),
            "det-0.12.3": ("zero", "fsdp"),
        }
    ),
)
def test_other_tools_checkpoints_arrive_bit_for_bit_on_two_ranks(lab, name, backend):
    result = lab.run("samples:Sample", 18, start=resume_from(sample(name)), **on(2, backend, hparams_for(name)))
    starts = [result.journal("start", rank)[0] for rank in (0, 1)]
    if backend == "zero":  # each has its share
        shares = [start["optimizers"][0] for start in starts]
        starts[0]["optimizers"] = [{key: slots for share in shares for key, slots in share.items()}]
        assert sum(map(len, shares)) == len(starts[0]["optimizers"][0])
    assert_restored(name, starts[0], result.journal("batch"))
    assert starts[1]["models"] == starts[0]["models"]
