"""Saves and resumes on more ranks than could be started, with the benchmark's threads standing in for them."""

import collections
import importlib
import threading

import pytest

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint
from harness.checkpoint.format.integrity import fault_in
from harness.checkpoint.format.rank_index import read_whole_manifest, writer_of
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.stores.file_access import FileAccess
from tests.support.paths import ROOT

RANKS, TENSORS, ROWS = 24, 5, 48


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    return importlib.import_module("programs.many_ranks")


@pytest.fixture
def saved(simulation, tmp_path):
    simulation.on_each_rank(RANKS, lambda ranks: simulation.save(ranks, tmp_path, TENSORS, ROWS))
    return tmp_path / simulation.UUID


def reads_of_a_resume(simulation, saved, size, monkeypatch):
    """Return how often each rank has read each stretch of each file."""
    reads, own, read_into = collections.defaultdict(collections.Counter), threading.local(), FileAccess.read_into

    def noting(self, path, start, space):
        reads[own.rank][path.name, start] += 1
        read_into(self, path, start, space)

    def resume(ranks):
        own.rank = ranks.rank
        simulation.resume(ranks, saved.parent, ROWS)

    monkeypatch.setattr(FileAccess, "read_into", noting)
    simulation.on_each_rank(size, resume)
    return reads


def test_a_rank_reads_its_own_shards_once_and_no_other_ranks_index(simulation, saved, monkeypatch):
    reads = reads_of_a_resume(simulation, saved, RANKS, monkeypatch)
    for rank in range(1, RANKS):
        files = {file for file, _ in reads[rank]}
        assert files == {"manifest.json", "rank-0.json", f"rank-{rank}.json", f"rank-{rank}.safetensors"}
        of_tensors = [count for (file, _), count in reads[rank].items() if file.endswith(".safetensors")]
        assert of_tensors == [1] * (TENSORS + 2), "the header, the shards and the rank's own tensor"


@pytest.mark.parametrize("size", [1, 5, 12, 48, 60])
def test_any_number_of_ranks_reads_its_shards_and_together_they_verify_all(simulation, saved, monkeypatch, size):
    reads = reads_of_a_resume(simulation, saved, size, monkeypatch)
    chunks = [chunk for tensor in read_whole_manifest(saved).tensors.values() for chunk in tensor.chunks]
    assert len(chunks) == RANKS * (TENSORS + 1)
    assert all((chunk.file, chunk.start) in reads[writer_of(chunk.file) % size] for chunk in chunks)
    most_indexes = max(sum(file.endswith(".json") for file, _ in each) for each in reads.values())
    assert most_indexes <= 3 * RANKS // size + 5


def test_the_manifest_lists_no_shard(saved):
    assert b'"xxh3"' not in (saved / "manifest.json").read_bytes()


@pytest.mark.parametrize("file", ["rank-7.json", "rank-7.safetensors"])
def test_damage_to_any_ranks_file_is_found(saved, file):
    content = bytearray((saved / file).read_bytes())
    content[-20] ^= 1
    (saved / file).write_bytes(content)
    assert fault_in(saved) == f"{saved / file} does not match its checksum"
    with pytest.raises(DamagedCheckpoint, match=f"{file} does not match its checksum"):
        open_checkpoint(saved).verify()


def test_shards_that_leave_a_gap_are_not_saved(simulation, tmp_path):
    def save(ranks):
        simulation.save(ranks, tmp_path, TENSORS - (ranks.rank == 2), ROWS)

    with pytest.raises(CheckpointError, match=f"weights/{TENSORS - 1} cannot be saved: the ranks' shards do not"):
        simulation.on_each_rank(3, save)
    assert not list(tmp_path.iterdir())


def test_ranks_in_parallel_meshes_may_write_the_same_shards(simulation, tmp_path, monkeypatch):
    sharded, mesh = simulation._sharded, collections.namedtuple("Mesh", "rank size")
    monkeypatch.setattr(simulation, "_sharded", lambda ranks, *rest: sharded(mesh(ranks.rank % 2, 2), *rest))
    simulation.on_each_rank(4, lambda ranks: simulation.save(ranks, tmp_path, 1, ROWS))
    folder = tmp_path / simulation.UUID
    assert len(read_whole_manifest(folder).tensors["weights/0"].chunks) == 2
    assert open_checkpoint(folder).parts["weights"]["0"].read().flatten().tolist() == list(range(ROWS * 8))
