"""`{{name}}` in an entrypoint."""

import subprocess

import pytest

from harness.config.loading import config_for, config_from
from harness.config.placeholders import fill_line, fill_words, searched_but_not_passed
from harness.config.problems import ConfigError

RANGE = {"type": "double", "minval": 0, "maxval": 1}


@pytest.mark.parametrize("value", ["a b; echo $HOME", "", 'it\'s "so"', "*", "`id`\n$(id)\\", "{{other}}", "-n", "ü"])
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_value_stays_one_word_in_any_quotes(value, shell):
    line = fill_line(
        r"""printf '%s\0' {{x}} a={{x}} "b's {{ x }}" 'c"{{x}}' "$(printf %s. {{x}})" """, {"x": value, "other": 1}
    )
    words = subprocess.check_output([shell, "-c", line], text=True).split("\0")[:-1]
    assert words == [value, f"a={value}", f"b's {value}", f'c"{value}', f"{value}."]


def test_what_is_not_text_is_written_as_json():
    hparams = {"lr": 3e-4, "on": True, "none": None, "model": {"sizes": [1, 2], "name": "a"}}
    words = ["{{lr}}", "{{on}}", "{{none}}", "{{model.sizes}}", "{{model}}", "{{.Id}}"]
    assert fill_words(words, hparams) == ["0.0003", "true", "null", "[1,2]", '{"sizes":[1,2],"name":"a"}', "{{.Id}}"]


def config(entrypoint, **hyperparameters):
    searcher = {"name": "single", "metric": "loss"}
    return config_from({"entrypoint": entrypoint, "hyperparameters": hyperparameters, "searcher": searcher})


def test_a_name_must_have_a_value_in_every_trial():
    optimizer = {"type": "categorical", "vals": [{"name": "sgd", "momentum": 0.9}, {"name": "adam"}]}
    assert config("train {{optimizer.name}} {{model}} {{model.lr}}", optimizer=optimizer, model={"lr": RANGE})
    for entrypoint, message in [
        ("train {{optimizer.momentum}}", r"\{\{optimizer.momentum\}\} is not in `hyperparameters`"),
        (["train", "{{model.rl}}"], r"Did you mean \{\{model.lr\}\}"),
        ("train {{text}}", "may hold a NUL"),
    ]:
        with pytest.raises(ConfigError, match=message):
            config(entrypoint, optimizer=optimizer, model={"lr": RANGE}, text="a\0b")


def test_a_range_is_passed_by_its_name_or_by_that_of_its_section():
    hyperparameters = {"lr": RANGE, "lr2": RANGE, "model": {"depth": RANGE}, "seed": 1}
    assert searched_but_not_passed("train {{lr}} {{model}}", hyperparameters) == ["lr2"]


@pytest.mark.parametrize(
    ("command", "slots"),
    [
        ("torchrun --standalone --nproc-per-node 2 train.py", 2),
        ("accelerate launch --num_processes=3 train.py", 3),
        ("torchrun train.py --num_processes 8 --x", 1),
        ("python train.py --num_processes 8 --x", 1),
    ],
)
def test_a_command_with_no_config_has_a_slot_for_each_rank(command, slots):
    assert config_for(command.split(), [], print).resources.slots_per_trial == slots
