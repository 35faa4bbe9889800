import json

import pytest
import yaml

from harness.config.loading import config_from, load_config, override_config, upgraded_values
from harness.config.problems import ConfigError
from harness.config.yaml.reader import read_yaml
from harness.config.yaml.writer import write_yaml
from tests.support.paths import ROOT

PUBLISHED = sorted((ROOT.parent / "shared/determined/configs").glob("*.yaml"))
SINGLE = {"name": "single", "metric": "loss"}
BASE = {"entrypoint": "model_def:Trial", "searcher": SINGLE | {"max_length": {"batches": 1}}}


def read(overrides=(), **keys):
    notices = []
    return config_from(BASE | keys, overrides, notices.append), notices


def errors(**keys):
    with pytest.raises(ConfigError) as caught:
        read(**keys)
    return [(problem.key, problem.message) for problem in caught.value.problems]


@pytest.mark.skipif(not PUBLISHED, reason="Determined's configs are not beside this clone")
def test_every_published_config_keeps_its_numbers_through_an_upgrade(tmp_path):
    assert len(PUBLISHED) == 130
    for path in PUBLISHED:
        config, old = load_config(path), yaml.safe_load(path.read_text())
        step, searcher = old.get("batches_per_step", 100), old["searcher"]
        length = {"batches": searcher["max_steps"] * step} if "max_steps" in searcher else searcher.get("max_length")
        period = old.get("min_validation_period", 0)
        shown = config.as_shown()
        assert shown["searcher"]["max_length"] == length, path
        assert shown["min_validation_period"] == ({"batches": period * step} if type(period) is int else period), path
        assert config.searcher.max_trials == searcher.get("max_trials"), path
        assert config.name == old.get("name", old.get("description")), path
        (today := tmp_path / "today.yaml").write_text(write_yaml(upgraded_values(path, (), lambda _: None)))
        notices = []
        assert load_config(today, (), notices.append).as_shown() == shown, path
        assert all("launcher" in notice for notice in notices), path


def test_steps_become_batches():
    old = {"name": "adaptive_simple", "metric": "loss", "max_steps": 9, "max_trials": 16}
    config, notices = read(searcher=old, batches_per_step=20, min_validation_period=3, description="old")
    assert (config.searcher.name, config.searcher.length.batches) == ("adaptive_asha", 180)
    assert (config.scheduling_unit, config.min_validation_period.batches, config.name, notices) == (20, 60, "old", [])
    config, _ = read(["searcher.max_length.batches=7"], searcher=old, min_checkpoint_period=2)
    assert (config.searcher.length.batches, config.min_checkpoint_period.batches) == (7, 200)


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"searcher": {"name": "adaptive", "step_budget": 5}}, "searcher.name", "adaptive_asha"),
        ({"searcher": {"name": "sync_halving", "budget": {"batches": 5}}}, "searcher.name", "async_halving"),
        ({"searcher": {"name": "pbt", "population_size": 5}}, "searcher.name", "tpe"),
        ({"searcher": {"name": "custom", "unit": "batches"}}, "searcher.name", "harness.client"),
        ({"checkpoint_storage": {"type": "hdfs", "hdfs_url": "x"}}, "checkpoint_storage.type", "shared_fs"),
        ({"searcher": SINGLE | {"max_steps": "many"}}, "searcher.max_steps", "whole number"),
        ({"searcher": BASE["searcher"] | {"max_steps": 2}}, "searcher.max_steps", "Keep one"),
        ({"batches_per_step": 0}, "scheduling_unit", "at least 1"),
        ({"searcher": SINGLE | {"max_length": 5}}, "searcher.max_length", "{batches: 5}"),
        ({"entrypoint": ["python3", "train.py", 3]}, "entrypoint", "quotes"),
        ({"entrypoint": " "}, "entrypoint", "or a command"),
        ({"entrypoint": "src/model_def:Trial"}, "entrypoint", "like src.model_def:Trial"),
        ({"ignored": {}}, "ignored", "unknown key"),
    ],
)
def test_one_mistake_gets_one_error(keys, key, words):
    ((found, message),) = errors(**keys)
    assert found == key
    assert words in message


def test_container_keys_get_one_notice_and_mounted_paths_are_mapped():
    mounts = [{"host_path": "/host/sets", "container_path": "/data"}, {"host_path": None, "container_path": "/other"}]
    data = {"train": "/data/train/", "beside": "/database", "lost": ["/other/x"]}
    environment = {"image": {"gpu": "x"}, "registry_auth": {"password": "hunter2"}}
    config, notices = read(
        bind_mounts=mounts, data=data, environment=environment, resources={"shm_size": 1}, debug=False
    )
    assert config.data == {"train": "/host/sets/train/", "beside": "/database", "lost": ["/other/x"]}
    assert notices[0].endswith("bind_mounts, environment.image, environment.registry_auth, resources.shm_size.")
    assert ["data.train" in notices[1], "data.lost[0]" in notices[2], len(notices)] == [True, True, 3]
    seen = override_config(config, ["max_restarts=1"]).as_trials_see_it()
    assert seen["bind_mounts"][0]["container_path"] == "/host/sets"
    assert "hunter2" not in json.dumps(config.as_dict())


@pytest.mark.parametrize(
    ("entrypoint", "trial_class", "launcher"),
    [
        ("a.b:C", "a.b:C", None),
        ("python3 -m determined.launch.torch_distributed --trial a:C", "a:C", "torch_distributed"),
        (["python", "-m", "determined.launch.horovod", "--autohorovod", "--trial=a:C"], "a:C", "horovod"),
        ("python3 -m determined.launch.torch_distributed --trial a:C && echo", None, "torch_distributed"),
        ("python3 train.py --url http://x", None, None),
        ("./run.sh", None, None),
    ],
)
def test_entrypoints(entrypoint, trial_class, launcher):
    entry = read(entrypoint=entrypoint)[0].entry
    assert (entry.trial_class, entry.launcher) == (trial_class, launcher)


def test_written_yaml_reads_back_in_both_versions():
    values = {"a": ["1e-4", 1e-4, "no", "010", "0o7", 10**20, "", "null", None, "x\ny", "2024-01-02"], "<<": {"1": 2}}
    assert read_yaml(write_yaml(values), "").value == yaml.safe_load(write_yaml(values)) == values
