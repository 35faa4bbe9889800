import pytest

from tests.support.layouts import moved_to, on, records_in_order, slow

READS = "rank_loaders:Reads"
SIXTY = ("shuffled", "sampler", "stream", "sized stream", "stateful stream", "batched stream")


@pytest.mark.parametrize(
    ("kind", "workers"), [("shuffled", 0), ("shuffled", 2), *(pytest.param(kind, 0, marks=slow) for kind in SIXTY[1:])]
)
def test_two_then_four_then_one_rank_skip_and_repeat_no_record(lab, kind, workers):
    hparams = {"kind": kind, "global_batch_size": 12, "loader": {"num_workers": workers}}
    result = lab.run(READS, 2, **on(2, hparams=hparams))
    result = lab.resume(result, "searcher.max_length.batches=3", *moved_to(4))
    result = lab.resume(result, "searcher.max_length.batches=10", *moved_to(1))
    records = records_in_order(result, [2, 2, 4] + [1] * 7)
    assert sorted(records[:60]) == sorted(records[60:]) == list(range(60))
    assert "not exact" not in result.log


@slow
def test_another_batch_size_on_the_same_ranks_skips_and_repeats_no_record(lab):
    result = lab.run(READS, 3, **on(2, hparams={"kind": "shuffled", "global_batch_size": 4}))
    result = lab.resume(result, "searcher.max_length.batches=9", "hyperparameters.global_batch_size=8")
    assert sorted(records_in_order(result, [2] * 9)) == list(range(60))


@slow
def test_a_stream_that_only_claims_to_shard_itself_is_told(lab):
    assert (
        "every rank got the same batch" in lab.run(READS, 1, **on(2, hparams={"kind": "stream", "declared": True})).log
    )


@slow
def test_passes_that_the_ranks_do_not_divide_run_into_each_other(lab):
    result = lab.run(READS, 4, **on(3, hparams={"kind": "odd"}))
    result = lab.resume(result, "searcher.max_length.batches=8", *moved_to(2))
    result = lab.resume(result, "searcher.max_length.batches=12", *moved_to(1))
    records = records_in_order(result, [3] * 4 + [2] * 4 + [1] * 4)
    assert records == records_in_order(lab.run(READS, 13, **on(1, hparams={"kind": "odd"})), [1] * 13)[: len(records)]
    assert len(records) > 3 * 17


@slow
@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        *((kind, 0) for kind in ("generator", "sampler", "stream", "stateful stream")),
        *((kind, 2) for kind in ("odd", "stateful stream", "sharded stream", "stream")),
    ],
)
def test_a_resume_is_exact_around_the_end_of_a_pass(lab, kind, workers):
    pauses = [1, 3, 5] if kind in ("odd", "generator") else [3, 9]
    keys = on(2, hparams={"kind": kind, "loader": {"num_workers": workers}})
    straight, paused = lab.check_exact(READS, 14, pause_at=pauses, **keys)
    assert [paused.journal("batch", rank) for rank in (0, 1)] == [straight.journal("batch", rank) for rank in (0, 1)]


@slow
@pytest.mark.parametrize(
    "hparams",
    [
        {"kind": "subset"},
        {"kind": "sampler"},
        {"kind": "sized stream"},
        {"kind": "sized sharded stream", "declared": True},
    ],
    ids=str,
)
def test_an_epoch_has_each_record_once_whoever_shards(lab, hparams):
    result = lab.run(READS, searcher={"max_length": {"epochs": 1}}, **on(2, hparams=hparams))
    assert result.trial["batches"] == 10
    assert sorted(records_in_order(result, [2] * 10)) == list(range(60))


@slow
def test_a_stream_that_shards_itself_is_left_alone_and_says_what_it_cannot_do(lab):
    result = lab.run(READS, 10, **on(2, hparams={"kind": "sharded stream"}))
    assert sorted(records_in_order(result, [2] * 10)) == list(range(60))
    moved = lab.resume(result, "searcher.max_length.batches=11", *moved_to(3))
    assert "The iterable dataset shards itself, so the data starts again" in moved.log
    failed = lab.run(READS, expect="ERROR", **on(2, hparams={"kind": "sized sharded stream"}))
    assert "disable_auto_sharding()" in failed.trial["message"]


def test_samplers_that_disagree_are_told(lab):
    assert "The ranks' samplers give different orders" in lab.run(READS, 1, **on(2, hparams={"kind": "unalike"})).log
