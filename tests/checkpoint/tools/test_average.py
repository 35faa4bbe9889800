import weakref

import pytest
import safetensors.torch
import torch

from harness.checkpoint.foreign.companions import companions_of
from harness.checkpoint.format.lazy_tensor import StoredTensor
from harness.checkpoint.restore.opening import open_checkpoint
from harness.errors import InputError
from harness.service.shipping.exporting import average


def saved(folder, *states):
    for index, state in enumerate(states):
        torch.save({"model": state, "step": index}, folder / f"{index}.pt")
    return [str(folder / f"{index}.pt") for index in range(len(states))]


def test_weights_are_averaged_without_rounding_on_the_way_and_counts_are_the_last_ones(tmp_path):
    states = [
        {"module.a.weight": torch.tensor([value], dtype=torch.bfloat16), "module.a.count": torch.tensor([count])}
        for count, value in enumerate([256.0, 1, 1, 1, 1])  # In bfloat16, 256 + 1 is 256.
    ]
    average(saved(tmp_path, *states), str(tmp_path / "mean.safetensors"))
    mean = safetensors.torch.load_file(tmp_path / "mean.safetensors")
    assert {name: (each.item(), each.dtype) for name, each in mean.items()} == {
        "a.weight": (52, torch.bfloat16),
        "a.count": (4, torch.int64),
    }


@pytest.mark.parametrize("name", ["avg.safetensors", "ema.pt"])
def test_the_result_is_no_part_of_a_checkpoint_beside_it(tmp_path, name):
    (tmp_path / "old").mkdir()
    average(saved(tmp_path / "old", *[{"a.weight": torch.rand(3)}] * 2), str(tmp_path / name))
    torch.save({"model": {"a.weight": torch.rand(3)}}, tmp_path / "last.pt")
    torch.save(torch.optim.SGD([torch.zeros(3)]).state_dict(), tmp_path / "optimizer.pt")
    beside = {each: companions_of(open_checkpoint(tmp_path / each), False, []) for each in ("last.pt", name)}
    assert {each: [one.name for one in found] for each, found in beside.items()} == {"last.pt": ["optimizer"], name: []}
    assert list(open_checkpoint(tmp_path / name).parts) == ["models/0"]


def test_one_tensor_is_in_memory_at_a_time(tmp_path, monkeypatch):
    paths = saved(tmp_path, *({f"{name}.weight": torch.rand(3) for name in "abc"} for _ in range(4)))
    alive, most, read = weakref.WeakValueDictionary(), [], StoredTensor.read

    def noting(stored):
        alive[id(stored)] = tensor = read(stored)
        most.append(len(alive))
        return tensor

    monkeypatch.setattr(StoredTensor, "read", noting)
    average(paths, str(tmp_path / "mean.safetensors"))
    assert len(most) >= 12
    assert max(most) == 1


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"a.weight": torch.zeros(1)}, r"models/0/a.weight is \[2\] in .*0.pt and \[1\] in .*1.pt"),
        ({"b.weight": torch.zeros(2)}, r"models/0/b.weight is missing in .*0.pt"),
    ],
)
def test_checkpoints_of_other_architectures_are_refused(tmp_path, other, said):
    with pytest.raises(InputError, match=said):
        average(saved(tmp_path, {"a.weight": torch.zeros(2)}, other), str(tmp_path / "mean.pt"))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0.pt", "1.pt"]


def test_a_forgotten_destination_overwrites_no_checkpoint(tmp_path):
    *paths, last = saved(tmp_path, *[{"a.weight": torch.zeros(2)}] * 3)
    with pytest.raises(InputError, match="already exists"):
        average(paths, last)
