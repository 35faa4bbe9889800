"""The rules for plain attributes, on objects that are built twice in this process."""

import array
import collections
import copy
import dataclasses
import enum
import gc
import itertools
import json
import logging
import multiprocessing
import pickle
import tempfile
import threading
import types
import warnings
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.tensorboard import SummaryWriter

from harness.checkpoint.errors import UntrustedAttribute, UntrustedPickle
from harness.checkpoint.format.encoding import Decoder, Encoder
from harness.checkpoint.format.lazy_tensor import Link, Loader
from harness.training.attributes import inventory, watch
from harness.training.attributes.tracker import AttributeTracker
from tests.checkpoint.test_format import EVERYTHING, exactly

pytestmark = pytest.mark.oldest_torch
CPU = torch.device("cpu")


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def track(thing, root="trial", **options):
    return AttributeTracker({root: thing}, CPU, lambda text: "s3cret" in text, **options)


def through_a_checkpoint(changes, trust_pickle=True):
    encoder = Encoder({})
    tree = json.loads(json.dumps(encoder.encode(changes, "attributes")))
    tensors = {name: tensor.clone() for name, tensor in encoder.tensors.items()}
    return Loader(CPU, {}, trust_pickle).load(Decoder(tensors).decode(tree))


def resumed(build, *steps, rebuild=None, trust_pickle=True, **options):
    """Return what a new process has, after an earlier one has taken the steps. Also return the earlier tracker."""
    earlier = track(thing := build(), **options)
    for step in steps:
        step(thing)
        earlier.look()
    changes = through_a_checkpoint(earlier.capture(thorough=True), trust_pickle)
    later = track(thing := (rebuild or build)(), **options)
    assert later.load_state_dicts(changes) + later.restore(changes) == []
    return thing, earlier


def omitted(tracker):
    return sorted(each.label for each in tracker.omissions.values())


def test_every_plain_value_comes_back_with_its_types_and_bits_and_without_pickle():
    values = copy.deepcopy(EVERYTHING) | {"long": [[0.5] * 2000, list(range(2000)), [2**70] * 2000]}
    thing, _ = resumed(Thing, lambda thing: vars(thing).update(values), trust_pickle=False)
    assert exactly(vars(thing)) == exactly(values)


@pytest.mark.parametrize(("before", "after"), [(1, 1.0), (1, True), (0.0, -0.0), (None, 0), ((), [])])
def test_a_value_that_is_equal_but_not_the_same_counts_as_changed(before, after):
    thing, _ = resumed(lambda: Thing(value=before), lambda thing: setattr(thing, "value", after))
    assert repr(thing.value) == repr(after)


def test_what_training_left_alone_takes_the_value_that_is_built_now():
    def build(decay=0.9):
        return Thing(decay=decay, steps=0, settings={"decay": decay, "steps": 0})

    def step(thing):
        thing.steps = thing.settings["steps"] = 5

    thing, _ = resumed(build, step, rebuild=lambda: build(0.5))
    assert vars(thing) == {"decay": 0.5, "steps": 5, "settings": {"decay": 0.5, "steps": 5}}


def test_deletions_and_the_order_of_keys():
    def step(thing):
        del thing.gone, thing.table["b"]
        thing.recent.move_to_end("a")

    thing, _ = resumed(lambda: Thing(gone=1, table={"a": 1, "b": 2}, recent=collections.OrderedDict(a=1, b=2)), step)
    assert (list(vars(thing)), thing.table, list(thing.recent)) == (["table", "recent"], {"a": 1}, ["b", "a"])


def test_what_shared_an_object_still_does():
    def build():
        shared, layer = [], nn.Linear(1, 1)
        return Thing(one=shared, other=Thing(shared=shared), front=torch.zeros(1), back=torch.ones(1), layer=layer)

    def step(thing):
        thing.one.append(1)
        thing.front, thing.back = thing.back, thing.front
        thing.new = thing.also_new = [2]
        thing.best = thing.layer.state_dict()
        thing.loop = [thing]
        thing.loop.append(thing.loop)

    thing, _ = resumed(build, step)
    assert (thing.one, thing.front.item(), thing.back.item()) == ([1], 1, 0)
    assert thing.one is thing.other.shared
    assert thing.new is thing.also_new
    assert thing.loop[0] is thing
    assert thing.loop[1] is thing.loop
    assert thing.best["weight"].data_ptr() == thing.layer.weight.data_ptr()


class Phase(enum.Enum):
    WARM_UP, MAIN = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Transition:
    state: torch.Tensor


def test_objects_that_training_makes_point_at_the_live_ones_and_need_trust():
    def step(thing):
        thing.optimizer = torch.optim.Adam(thing.layer.parameters())
        thing.schedule = torch.optim.lr_scheduler.StepLR(thing.optimizer, 1)
        thing.phase, thing.act, thing.last = Phase.MAIN, thing.layer.forward, Transition(torch.ones(2))

    def build():
        return Thing(layer=nn.Linear(1, 1), phase=Phase.WARM_UP)

    thing, _ = resumed(build, step)
    assert thing.optimizer.param_groups[0]["params"][0] is thing.layer.weight
    assert (thing.schedule.optimizer, thing.act.__self__) == (thing.optimizer, thing.layer)
    assert (thing.phase, thing.last.state.tolist()) == (Phase.MAIN, [1, 1])
    with pytest.raises(UntrustedPickle):
        resumed(build, step, trust_pickle=False)


def test_a_lambda_in_what_training_makes_is_found_again_in_the_code():
    def step(thing):
        start = 5
        thing.counts = collections.defaultdict(lambda: start)
        thing.lists = collections.defaultdict(lambda: [start])
        thing.counts["a"] += 1

    thing, _ = resumed(Thing, step)
    assert (thing.counts["a"], thing.counts["b"], thing.lists["c"]) == (6, 5, [5])


class Probe:
    def __call__(self, *_):
        pass


SET_UP = {
    "a hook's handle": lambda thing, folder: thing.layer.register_forward_hook(lambda *_: None),
    "a hook": lambda thing, folder: (probe := Probe(), thing.layer.register_forward_hook(probe))[0],
    "a logger": lambda thing, folder: logging.getLogger("mine"),
    "a mapped file": lambda thing, folder: np.memmap(folder / "file", mode="w+", shape=3),
    "a temporary folder": lambda thing, folder: tempfile.TemporaryDirectory(dir=folder),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("kind", SET_UP)
def test_a_handle_that_pickle_could_copy_is_left_out_all_the_same(kind, tmp_path):
    def step(thing):
        thing.handle = SET_UP[kind](thing, tmp_path)

    thing, earlier = resumed(lambda: Thing(layer=nn.Identity(), handle=None), step)
    assert thing.handle is None
    assert "Thing.handle" in omitted(earlier)


LARGE = {
    "tensor": lambda: torch.zeros(2_000_000),
    "array": lambda: np.zeros((2000, 1000)),
    "list": lambda: [[index] for index in range(100_000)],
    "dict": lambda: {index: [index] for index in range(100_000)},
}


@pytest.mark.parametrize("kind", LARGE)
def test_large_constant_data_is_neither_saved_nor_hashed_at_each_save(kind, monkeypatch):
    tracker = track(Thing(data=LARGE[kind](), teacher=nn.Linear(1000, 1000)))
    monkeypatch.setattr(watch, "_FREE_SECONDS", -1e9)
    hashed, real = [], watch.xxhash.xxh3_64_intdigest
    counting = types.SimpleNamespace(xxh3_64_intdigest=lambda raw: hashed.append(len(raw)) or real(raw))
    monkeypatch.setattr(watch, "xxhash", counting)
    assert tracker.capture() == {}
    assert 0 < sum(hashed) < 30_000


@pytest.mark.parametrize("kind", LARGE)
def test_one_changed_element_of_large_data_is_found(kind):
    def step(thing):
        if kind == "tensor":
            thing.data.data[12_345] = 7
        else:
            thing.data[1_237][0] = 7

    thing, _ = resumed(lambda: Thing(data=LARGE[kind]()), step)
    assert (thing.data[12_345] if kind == "tensor" else thing.data[1_237][0]) == 7


def test_a_write_to_a_large_tensor_is_found_without_a_thorough_look(monkeypatch):
    tracker = track(thing := Thing(data=LARGE["tensor"]()))
    monkeypatch.setattr(watch, "_FREE_SECONDS", -1e9)
    thing.data[12_345] = 7
    assert list(tracker.capture()["trial"]["contents"]) == ["trial.data"]


def test_what_training_replaces_is_freed():
    tracker = track(thing := Thing(shadow={"weight": torch.zeros(3)}))
    old = weakref.ref(thing.shadow["weight"])
    thing.shadow = {"weight": torch.ones(3)}
    tracker.look()
    tracker.release_dropped()
    gc.collect()
    assert old() is None
    assert list(tracker.capture()["trial"]["keys"]["trial"]) == ["shadow"]


def test_a_handle_and_its_flag_are_left_out_and_other_state_is_kept():
    def first(thing):
        thing.lock, thing.is_ready, thing.steps, thing.is_odd = threading.Lock(), True, 1, True
        thing.norm.is_initialized = True

    def second(thing):
        thing.is_odd, thing.is_warm = False, True

    def build():
        return Thing(lock=None, is_ready=False, steps=0, is_odd=None, is_warm=False, norm=Thing(is_initialized=False))

    thing, earlier = resumed(build, first, second)
    assert (thing.lock, thing.is_ready) == (None, False)
    assert (thing.steps, thing.is_odd, thing.is_warm, thing.norm.is_initialized) == (1, False, True, True)
    assert omitted(earlier) == ["Thing.is_ready", "Thing.lock"]


def test_a_flag_is_not_taken_for_a_guard_since_it_flips_as_a_resume_reopens_a_handle():
    earlier = track(thing := Thing(is_open=False, is_warm=False))
    thing.lock, thing.is_open = threading.Lock(), True
    earlier.look()
    later = track(thing := Thing(is_open=False, is_warm=False))
    later.set_up.load_state_dict(earlier.set_up.state_dict(earlier.is_secret))
    thing.lock, thing.is_open, thing.is_warm = threading.Lock(), True, True
    assert later.capture() == {"trial": {"keys": {"trial": {"is_warm": True}}}}


def test_the_flag_of_a_thread_that_was_built_and_started_later():
    def start(thing):
        thing.thread.start()
        thing.has_started = True

    thing, _ = resumed(lambda: Thing(thread=threading.Thread(target=int), has_started=False), start)
    assert not thing.has_started


def test_a_librarys_handle_is_left_alone(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        tracker = track(Thing(writer=writer))
        writer.add_scalar("loss", 1.0)
        writer.flush()
        assert (tracker.capture(), tracker.omissions) == ({}, {})


@pytest.mark.parametrize("is_large", [False, True])
def test_a_datasets_cache_is_saved_with_its_record_or_not_at_all(is_large):
    def build():
        return Thing(images={}, is_loaded=np.zeros(1000, bool), generator=np.random.default_rng(0), epoch=0)

    tracker = track(thing := build(), "dataset")
    thing.epoch = 3
    for index in range(1000 if is_large else 10):
        with tracker.reading_data() if index < 2 else torch.no_grad():
            thing.images[index], thing.is_loaded[index] = torch.tensor(thing.generator.random()), True
    track(later := build(), "dataset").restore(through_a_checkpoint(tracker.capture()))
    assert len(later.images) == later.is_loaded.sum() == (0 if is_large else 10)
    assert (later.epoch, later.generator.random()) == (3, thing.generator.random())
    assert omitted(tracker) == ["Thing.images", "Thing.is_loaded"] * is_large


def test_an_iterator_is_saved_if_it_can_be_and_otherwise_named_as_lost():
    def build():
        return Thing(items=iter([1, 2, 3]), endless=(each for each in itertools.count()), unused=(each for each in "a"))

    thing, earlier = resumed(build, lambda thing: (next(thing.items), next(thing.endless)))
    assert list(thing.items) == [2, 3]
    assert [(each.label, each.spoils_a_resume) for each in earlier.omissions.values()] == [("Thing.endless", True)]


@pytest.mark.parametrize("secret", ["s3cret", b"a s3cret", Path("/s3cret"), [Thing(a={"s3cret": 1})]])
def test_a_secret_is_left_out_wherever_it_lies(secret):
    def build():
        return Thing(listed=Listed(), by_url={"s3cret": Thing()}, counts={})

    def step(thing):
        thing.token, thing.steps = copy.deepcopy(secret), 1  # The parameter itself counts as built, as a global does.
        thing.listed.items.append("s3cret")
        thing.by_url["s3cret"].calls = thing.counts["s3cret"] = 1
        thing.by_url["s3cret"].lock = threading.Lock()

    thing, earlier = resumed(build, step)
    assert (hasattr(thing, "token"), thing.steps) == (False, 1)
    assert "s3cret" not in repr([earlier.capture(), earlier.set_up.state_dict(earlier.is_secret), omitted(earlier)])


def untrusting(thing):
    tracker = AttributeTracker({"trial": thing, "models/0": nn.Identity()}, CPU, bool)
    tracker.is_trusted = False
    return tracker


@pytest.mark.parametrize("value", ["../../.bashrc", "rm -r data", Path("/etc"), [b"a/b"], Link("trial.run")], ids=str)
def test_a_checkpoint_from_elsewhere_sets_no_path_command_or_function(value):
    tracker = untrusting(thing := Thing(run=print))
    with pytest.raises(UntrustedAttribute, match="--trust-pickle"):
        tracker.restore({"trial": {"keys": {"trial": {"target": value}}}})
    assert tracker.restore({"trial": {"keys": {"trial": {"phase": "warm-up", "steps": 3}}}}) == []
    assert list(vars(thing)) == ["run", "phase", "steps"]


def test_a_checkpoint_reaches_neither_another_root_nor_pickle_by_a_detour():
    tracker = untrusting(thing := Thing(raw=pickle.dumps([1])))
    assert tracker.restore({"models/0": {"keys": {"trial": {"steps": 1}}}}) == ["trial.steps"]
    assert tracker.restore({"trial": {"keys": {"trial": {"steps": Link("#0")}}, "pickle": thing}}) == ["trial.steps"]
    assert not hasattr(thing, "steps")


class Marked(torch.Tensor):
    pass


def test_unusual_values_are_saved_or_passed_over_and_never_crash():
    def build():
        with warnings.catch_warnings(action="ignore"):
            scripted = torch.jit.script(nn.Sequential(nn.Linear(1, 1)))
        odd = [weakref.proxy(Thing()), mock.Mock(spec=dict), torch.empty(2, device="meta"), nn.LazyLinear(1)]
        return Thing(
            odd=odd,
            many=odd * 600,
            scripted=scripted,
            packed=array.array("d", [0]),
            chained=collections.ChainMap({}),
            marked=torch.zeros(1).as_subclass(Marked),
            sparse=torch.eye(2).to_sparse(),
        )

    def step(thing):
        next(thing.scripted.parameters()).data.fill_(7)
        thing.packed[0] = thing.chained["a"] = 7
        thing.marked.add_(7)
        thing.sparse.mul_(7)
        thing.dead, thing.lazy = weakref.proxy(Thing()), nn.UninitializedParameter()

    thing, _ = resumed(build, step)
    found = next(thing.scripted.parameters()).item(), thing.packed[0], thing.chained["a"], thing.marked.item()
    assert (*found, thing.sparse.to_dense()[0, 0]) == (7,) * 5


@pytest.mark.parametrize("rows", [3, 5000])
def test_a_data_frame_is_saved_in_place_once_it_changes(rows):
    def build():
        frame = pd.DataFrame({"weight": np.ones(rows), "name": list(map(str, range(rows)))})
        return Thing(frame=frame, same=frame)

    tracker = track(thing := build())
    assert (thing.frame.iloc[1]["name"], thing.frame.loc[2, "weight"], tracker.capture(thorough=True)) == ("1", 1, {})

    def step(thing):
        thing.frame.loc[1, "weight"] = 0.5

    thing, _ = resumed(build, step)
    assert thing.same["weight"].tolist()[:3] == [1, 0.5, 1]


def test_state_that_hangs_on_parameters_or_lies_in_shared_memory():
    def build():
        layer = nn.Linear(1, 1)
        return Thing(layer=layer, by_id={id(layer.bias): torch.zeros(1)}, epoch=multiprocessing.Value("i", 0))

    def step(thing):
        thing.layer.weight.slow = thing.by_id[id(thing.layer.weight)] = thing.epoch.value = 7
        thing.by_id[id(thing.layer.bias)] += 7

    thing, _ = resumed(build, step)
    assert (thing.layer.weight.slow, thing.epoch.value) == (7, 7)
    assert thing.by_id == {id(thing.layer.bias): 7, id(thing.layer.weight): 7}


def test_a_late_copy_of_a_model_comes_back_with_its_hooks_and_a_librarys_closures():
    def build():
        layer = nn.Linear(1, 1)
        layer.handle = layer.register_forward_hook(lambda *_: torch.tensor(7))
        return Thing(layer=layer)

    def step(thing):
        thing.average = swa_utils.AveragedModel(thing.layer, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        thing.average.update_parameters(thing.layer)

    thing, _ = resumed(build, step)
    thing.average.update_parameters(thing.layer)
    assert (thing.average.n_averaged, thing.average(torch.ones(1))) == (2, 7)


def test_a_root_with_too_many_objects_is_named_and_hides_no_other(monkeypatch):
    monkeypatch.setattr(inventory, "_MOST_NODES", 20)
    roots = {"dataset": Thing(**{f"part{index}": Thing() for index in range(30)}), "trial": Thing()}
    tracker = AttributeTracker(roots, CPU, lambda text: False)
    roots["trial"].steps = 1
    assert (list(tracker.capture()), omitted(tracker)) == (["trial"], ["the furthest objects in dataset"])


def test_a_flag_is_no_guard_for_flipping_as_a_handle_is_replaced():
    def rotate(thing):
        thing.lock = threading.Lock()

    thing, _ = resumed(
        lambda: Thing(is_warm=False), rotate, lambda thing: (rotate(thing), setattr(thing, "is_warm", True))
    )
    assert thing.is_warm


class Cached(Thing):
    unsaved_attributes = "cache"


class MoreCached(Cached):
    unsaved_attributes = ("other",)


def test_excluded_attributes_are_neither_saved_nor_named():
    def step(thing):
        thing.cache[1], thing.other, thing.steps = 1, threading.Lock(), 1

    thing, earlier = resumed(lambda: MoreCached(cache={}), step)
    assert (vars(thing), omitted(earlier)) == ({"cache": {}, "steps": 1}, [])


class Listed:
    def __init__(self, decay=0.9):
        self.items, self.decay, self.forgotten = [], decay, []

    def state_dict(self):
        return {"items": self.items, "decay": self.decay}

    def load_state_dict(self, state):
        self.items += state["items"]
        self.decay = state["decay"]


def test_a_state_dict_that_was_never_wrapped_is_saved_once_with_what_it_leaves_out():
    def step(thing):
        thing.listed.items.append(1)
        thing.listed.forgotten.append(2)

    thing, earlier = resumed(lambda: Thing(listed=Listed()), step, rebuild=lambda: Thing(listed=Listed(0.5)))
    assert vars(thing.listed) == {"items": [1], "decay": 0.5, "forgotten": [2]}
    assert list(earlier.capture()["trial"]["contents"]) == ["trial.listed.forgotten"]


def test_what_a_hook_of_every_process_sets_is_saved_only_once_training_changes_it():
    tracker = track(thing := Thing(starts=0))
    with tracker.setting_up():
        thing.starts, thing.lock, thing.losses, thing.best = 1, threading.Lock(), [], 9.0
    assert (tracker.capture(), tracker.omissions) == ({}, {})
    thing.losses.append(1.0)
    assert tracker.capture() == {"trial": {"keys": {"trial": {"losses": [1.0]}}}}


def test_tensors_that_such_a_hook_makes_are_saved_since_they_may_come_from_the_weights():
    tracker = track(thing := Thing(layer=nn.Linear(1, 1)))
    with tracker.setting_up():
        thing.anchor, thing.same_layer = [thing.layer.weight.detach().clone()], thing.layer
    assert list(tracker.capture()["trial"]["keys"]["trial"]) == ["anchor"]


def test_changes_that_do_not_fit_other_code_are_reported_and_the_rest_is_restored():
    tracker = track(thing := Thing(items=[], table=np.zeros(2), gone=Thing()))
    thing.items.append(1)
    thing.table[0] = thing.gone.steps = thing.steps = 1
    later = Thing(items={}, table=np.zeros(3))
    assert track(later).restore(tracker.capture()) == ["trial.items", "trial.table", "trial.gone.steps"]
    assert (later.items, later.table.tolist(), later.steps) == ({}, [0, 0, 0], 1)
