import argparse
import collections
import json
import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from harness.checkpoint.errors import CheckpointError, DamagedCheckpoint, UntrustedPickle
from harness.checkpoint.foreign.file_readers.torch_file import read_torch_file
from harness.checkpoint.format.lazy_tensor import Loader
from harness.checkpoint.restore.find_latest import locate
from harness.checkpoint.restore.opening import open_checkpoint
from harness.checkpoint.restore.position import known_position
from harness.checkpoint.tools.inspection import inspect
from tests.checkpoint.test_format import EVERYTHING, exactly
from tests.support.foreign_samples import sample

pytestmark = pytest.mark.oldest_torch
WEIGHTS = {"weight": torch.arange(6.0).reshape(2, 3)}


def load(tree):
    return Loader(torch.device("cpu"), {}, False).load(tree)


def copy_of(name, folder):
    return shutil.copytree(sample(name), folder / "copy")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_files_read_as_torch_reads_them(tmp_path, is_zip, protocol):
    base = torch.arange(24.0)
    state = {
        "dtypes": [t for t in EVERYTHING["tensors"] if is_zip or t.dtype not in (torch.uint32, torch.float8_e4m3fn)],
        "views": [*EVERYTHING["views"], base[4:10], base.view(4, 6)[1:, ::2], torch.empty(0, 3), torch.tensor(1.5)],
        "numpy": [
            np.array(["a", "bc"]),
            np.random.get_state(),
            np.float64(0.5),
            np.asfortranarray(np.eye(2, 3)),
            np.int64(3),
        ],
        "plain": [{1, 2}, b"", b"\xff", collections.Counter({3: 1}), collections.deque([1], 2), torch.Size([2]), 1j],
        "others": [torch.float16, torch.device("cpu"), collections.defaultdict(list, a=[1])],
    }
    extra = {"parameter": torch.nn.Parameter(base), "args": argparse.Namespace(lr=1)}
    torch.save(state | extra, tmp_path / "file", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    found = load(read_torch_file(tmp_path / "file", trust_pickle=False))
    assert (found.pop("args"), exactly(found.pop("parameter"))) == ({"lr": 1}, exactly(base))
    assert exactly(found) == exactly(state)


def test_a_file_that_was_zipped_again(tmp_path):
    torch.save(WEIGHTS, tmp_path / "stored")
    with (
        zipfile.ZipFile(tmp_path / "stored") as old,
        zipfile.ZipFile(tmp_path / "new", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert exactly(load(read_torch_file(tmp_path / "new", False))) == exactly(WEIGHTS)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["zip", "legacy", "side file", "index"])
def test_a_pickle_runs_no_code_and_is_refused_by_name(tmp_path, where):
    trap = MakesAFolder(tmp_path / "ran")
    folder = copy_of("xla-spmd-complete" if where == "index" else "det-0.19.11", tmp_path)
    if where in ("zip", "legacy"):
        state = {"models_state_dict": [WEIGHTS], "extra": trap}
        torch.save(state, folder / "state_dict.pth", _use_new_zipfile_serialization=where == "zip")
    else:
        (folder / ("3/.metadata" if where == "index" else "trial_state.pkl")).write_bytes(pickle.dumps(trap))
    with pytest.raises(UntrustedPickle, match=r"posix\.mkdir.*--trust-pickle"):
        open_checkpoint(locate(folder)[0])
    assert not (tmp_path / "ran").exists()


def test_trust_loads_what_the_allow_list_refuses(tmp_path):
    torch.save(torch.nn.Linear(2, 1), tmp_path / "whole.pt")
    with pytest.raises(UntrustedPickle, match="Linear"):
        open_checkpoint(tmp_path / "whole.pt")
    assert list(open_checkpoint(tmp_path / "whole.pt", trust_pickle=True).parts["models/0"]) == ["weight", "bias"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([1, 2], "holds a list, not a dict"),
        (torch.ones(1), "holds a Tensor, not a dict"),
        ({}, "holds no model's weights"),
        ({"epoch": 1}, "holds no model's weights, only: epoch"),
        ({"model_state_dict": WEIGHTS, "models_state_dict": [WEIGHTS]}, "both model_state_dict and models_state_dict"),
        ({"models_state_dict": [WEIGHTS], "optimizers_state_dict": [5]}, "holds a int as optimizers/0"),
    ],
)
def test_state_that_is_none(tmp_path, state, message):
    torch.save(state, tmp_path / "state_dict.pth")
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


def test_determineds_files_are_taken_in_order(tmp_path):
    names = ["state_dict.pth", "determined/state_dict.pth", "pedl/state_dict.pth", "checkpoint.pt"]
    for name in reversed(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save({"model_state_dict": {name: torch.ones(1)}}, tmp_path / name)
        assert list(open_checkpoint(tmp_path).parts["models/0"]) == [name]


def test_the_tutorials_dict_is_not_taken_for_determineds(tmp_path):
    torch.save(
        {"model_state_dict": WEIGHTS, "scheduler_state_dict": {"last_epoch": 9}, "step": 9}, tmp_path / "checkpoint.pt"
    )
    saved = open_checkpoint(tmp_path)
    assert (saved.layout, list(saved.parts), known_position(saved).count) == (
        "torch.save",
        ["models/0", "lr_schedulers/0"],
        9,
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_nested_distributed_checkpoint(tmp_path):
    optimizer = {"state": {}, "param_groups": [{"lr": 0.1, "params": ["weight"]}]}
    dcp.save(
        {"app": {"model": WEIGHTS, "optim": optimizer}, "train_state": {"step": torch.tensor(7)}},
        checkpoint_id=tmp_path,
    )
    saved = open_checkpoint(tmp_path)
    assert exactly(load(saved.parts["models/0"])) == exactly(WEIGHTS)
    assert (saved.parts["optimizers/0"], known_position(saved).count) == (optimizer, 7)


def test_a_state_dict_with_a_counter_added(tmp_path):
    weights = {"fc.weight": torch.ones(1), "random_features.weight": torch.ones(1)}
    torch.save({**weights, "step": 4, "rng": torch.get_rng_state()}, tmp_path / "file.pt")
    saved = open_checkpoint(tmp_path / "file.pt")
    assert (list(saved.parts["models/0"]), known_position(saved).count) == (list(weights), 4)


@pytest.mark.parametrize(
    ("scheduler", "slots", "batches"),
    [({"last_epoch": 2}, {}, None), ({"last_epoch": 2, "num_bad_epochs": 0}, {"step": 10}, 10)],
)
def test_a_scheduler_may_have_counted_epochs(tmp_path, scheduler, slots, batches):
    optimizer = {"state": {0: slots}, "param_groups": [{"params": [0]}]}
    torch.save({"model": WEIGHTS, "optimizer": optimizer, "scheduler": scheduler}, tmp_path / "file.pt")
    assert inspect(open_checkpoint(tmp_path / "file.pt"))["batches"] == batches


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_with_an_entry_for_each_object_names_those_that_it_leaves(tmp_path):
    dcp.save({"model": WEIGHTS}, checkpoint_id=tmp_path / "model")
    dcp.save({"optim": {"param_groups": [{"params": ["weight"]}]}}, checkpoint_id=tmp_path / "optim")
    for name in ("lr_scheduler.pt", "training_state.pt"):
        torch.save({"last_epoch": 2}, tmp_path / name)
    saved = open_checkpoint(locate(tmp_path)[0])
    assert list(saved.parts) == ["models/0", "optimizers/0", "lr_schedulers/0"]
    assert saved.notes == ["These files are not used: training_state.pt."]


@pytest.mark.parametrize(
    ("counters", "batches"),
    [
        ({"step": 3}, None),
        ({"iter_num": 9}, 10),  # counted from 0
        ({"iter_num": 11}, 11),  # a scaler skipped one
        ({"iter": 10, "steps": 1000}, 10),
        ({"iteration": 2, "global_step": 10}, 10),
        ({"hps": {"steps": 14}, "best": {"step": 4}}, 10),
    ],
)
def test_a_counter_of_unknown_meaning_needs_the_optimizer_to_agree(tmp_path, counters, batches):
    optimizer = {"state": {0: {"step": 10}}, "param_groups": [{"params": [0]}]}
    torch.save({"model": WEIGHTS, "optimizer": optimizer, **counters}, tmp_path / "file.pt")
    assert inspect(open_checkpoint(tmp_path / "file.pt"))["batches"] == batches


def test_entries_that_only_look_like_state_are_left_alone(tmp_path):
    others = {
        "config": {"last_epoch": -1},
        "random_ops": list("abcde"),
        "rng_state": [None],
        "torch": torch.__version__,
    }
    generators = {"loader_rng": torch.zeros(9, dtype=torch.uint8), "torch_rng": torch.get_rng_state()}
    torch.save({"model": WEIGHTS, **others, **generators}, tmp_path / "file.pt")
    parts = load(open_checkpoint(tmp_path / "file.pt").parts)
    assert (list(parts), len(parts["extras"])) == (["models/0", "rng", "extras"], 5)
    assert torch.equal(parts["rng"]["cpu_rng_state"], generators["torch_rng"])


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_safetensors_with_an_index(tmp_path, stem):
    files = {name: f"{stem}-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", start=1)}
    for name, file in files.items():
        safetensors.torch.save_file({name: torch.ones(2)}, tmp_path / file)
    index = tmp_path / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert [list(open_checkpoint(locate(path)[0]).parts["models/0"]) for path in (tmp_path, index)] == [["a", "b"]] * 2
    (tmp_path / files["b"]).unlink()
    with pytest.raises(DamagedCheckpoint, match=r"00002-of-00002\.safetensors is missing"):
        open_checkpoint(tmp_path)
    index.unlink()
    with pytest.raises(DamagedCheckpoint, match="not the one index"):
        open_checkpoint(locate(tmp_path)[0])


@pytest.mark.parametrize("is_zip", [True, False])
def test_sizes_are_checked_before_memory_is_allocated(tmp_path, is_zip):
    path = tmp_path / "file.pt"
    torch.save({"w": torch.zeros(70_001, dtype=torch.uint8)}, path, _use_new_zipfile_serialization=is_zip)
    honest, huge = b"J" + (70_001).to_bytes(4, "little"), b"\x8a\x06" + (1 << 45).to_bytes(6, "little")
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in entries.items():
                archive.writestr(name, content.replace(honest, huge))
    else:
        path.write_bytes(path.read_bytes().replace(honest, huge))
    with pytest.raises(DamagedCheckpoint, match="claims 35,184,372,088,832 bytes that are not there"):
        open_checkpoint(path)


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(doubled(60)), "repeats itself without bound"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "claims 2147483647 objects"),
        (b"\x80\x04\x8e" + (1 << 50).to_bytes(8, "little"), "only 0 remain"),
        (b"\x80\x02ccollections\nOrderedDict\n}b.", "alter a function"),
    ],
    ids=["shared references", "memo", "bytes", "function"],
)
def test_a_small_pickle_cannot_ask_for_much(tmp_path, content, message):
    folder = copy_of("det-0.19.11", tmp_path)
    (folder / "workload_sequencer.pkl").write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match=message):
        open_checkpoint(folder)


def test_a_flipped_bit_in_a_zips_tensor_is_found(tmp_path):
    torch.save(WEIGHTS, path := tmp_path / "file.pt")
    path.write_bytes(path.read_bytes().replace(WEIGHTS["weight"].numpy().tobytes(), bytes(24)))
    with pytest.raises(DamagedCheckpoint, match="does not match its checksum"):
        open_checkpoint(path).verify()


FUZZED = [
    ("det-0.13.8", "state_dict.pth"),
    ("det-0.19.11", "state_dict.pth"),
    ("det-0.19.11", "workload_sequencer.pkl"),
    ("accelerate-unsharded", "model.safetensors"),
    ("fsdp-2023-pytorch_model_0", "optimizer_0/.metadata"),
    ("fsdp-2023-pytorch_model_0", "trainer_state.json"),
    ("xla-spmd-partial-optimizer", "3/.metadata"),
    ("xla-spmd-partial-optimizer", "3/__0_0.distcp"),
]


@pytest.mark.parametrize(("name", "file"), FUZZED)
def test_fuzzed_files_open_or_give_one_clear_error(tmp_path, name, file):
    folder = copy_of(name, tmp_path)
    original, chance, refused = (folder / file).read_bytes(), random.Random(0), 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 150))):
        content = bytearray(original)
        at = chance.randrange(len(content))
        replacement = chance.choice([b"", b"\xff" * 4, chance.randbytes(1), bytes([content[at] ^ 1]), None])
        content[at : None if replacement is None else at + max(len(replacement), 1)] = replacement or b""
        (folder / file).write_bytes(content)
        try:
            inspect(open_checkpoint(locate(folder)[0]))
        except CheckpointError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused
