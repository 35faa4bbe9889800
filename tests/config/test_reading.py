import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.config.loading import load_config
from harness.config.problems import ConfigError
from harness.config.yaml.reader import read_yaml

CLEAN = """\
name: café
entrypoint: model_def:Trial
hyperparameters:
  lr: 1e-4
searcher:
  name: single
  metric: loss
  max_length:
    batches: 10
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "const.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


def problems(load, content, *overrides):
    with pytest.raises(ConfigError) as caught:
        load(content, *overrides)
    return [(problem.place.line, problem.key, problem.message) for problem in caught.value.problems]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN + "\x1a",
        ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-be"),
        CLEAN.replace(" ", "\u00a0"),
        f"%YAML 1.2\n---\n{CLEAN}...\n",
        f"---\n{CLEAN}---\n",
        CLEAN.rstrip(),
        CLEAN + "data:\nmax_restarts: null\n",
        CLEAN.replace("batches: 10", "batches: 1e1"),
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize("text", [CLEAN, CLEAN.replace("é", "e")], ids=["accented", "ascii"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
def test_other_encodings_are_refused_with_the_fix(load, text, encoding):
    with pytest.raises(ConfigError, match=r"const\.yaml.*(null bytes|not valid UTF-8).* Save .* as UTF-8\.$"):
        load(text.encode(encoding))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-4", 1e-4), ("1E3", 1000.0), (".5", 0.5), ("0.", 0.0), ("-.inf", -math.inf), ("!!float 1", 1.0)],
        *[("010", 10), ("0o10", 8), ("0x10", 16), ("+1", 1), ("10_000", 10000)],
        *[("no", "no"), ("on", "on"), ("None", "None"), ("12:30", "12:30"), ("2024-01-02", "2024-01-02")],
        *[("True", True), ("~", None), ("'1e-4'", "1e-4"), ("!!str 1", "1"), ("9" * 5000, "9" * 5000)],
    ],
    ids=lambda case: str(case)[:12],
)
def test_scalars_follow_yaml_1_2(text, value):
    read = read_yaml(f"key: {text}", "file").value["key"]
    assert (type(read), read) == (type(value), value)


def test_anchors_and_merges():
    document = read_yaml("a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc:\n  x: 0\n  <<: [*a, *b]\nd: *a\n0: key", "file")
    assert document.value["c"] == {"x": 0, "y": 2, "z": 4}
    assert document.value["d"] == document.value["a"]
    assert document.value["d"] is not document.value["a"]
    assert (document.value["0"], document.problems) == ("key", [])


def test_an_anchor_may_be_defined_again_and_a_mistake_under_one_is_reported_once():
    document = read_yaml("a: &a 1\nb: &a {x: 1, x: 2}\nc:\n- *a\n", "file")
    assert document.value == {"a": 1, "b": {"x": 1}, "c": [{"x": 1}]}
    assert [problem.key for problem in document.problems] == ["b.x"]
    assert document.location_of(("c", 0)).line == 4


def test_defaults_are_determineds(load):
    config = load(CLEAN).as_dict()
    assert {key: config[key] for key in ("scheduling_unit", "max_restarts", "checkpoint_policy")} == {
        "scheduling_unit": 100,
        "max_restarts": 5,
        "checkpoint_policy": "best",
    }
    assert config["min_validation_period"] == config["min_checkpoint_period"] == {"batches": 0}
    storage = config["checkpoint_storage"]
    assert (storage["save_trial_latest"], storage["save_trial_best"], storage["save_experiment_best"]) == (1, 1, 0)


def test_every_problem_comes_at_once_with_its_line_and_key(load):
    found = problems(
        load,
        """\
entrypoint: model_def.py:Trial
hyperparameters:
  global_batch_size: 0
  lr: {type: dobule}
  depth: {type: int, minval: 5, maxval: 1}
  width: {type: categorical, val: [1]}
searcher:
  name: single
  metrc: loss
  smaller_is_better: no
max_length: {batches: 1}
max_restarts: 1
max_restarts: 2
min_validation_period: 50
checkpoint_policy: bets
environment:
  environment_variables:
    - A=1
    - B
checkpoint_storage: {type: shared_fs}
""",
    )
    expected = [
        (1, "entrypoint", "Write it like model_def:Trial"),
        (3, "hyperparameters.global_batch_size", "at least 1, got 0"),
        (4, "hyperparameters.lr.type", "Did you mean `double`?"),
        (5, "hyperparameters.depth", "minval 5 is above maxval 1"),
        (6, "hyperparameters.width.val", "Did you mean `vals`?"),
        (9, "searcher.metrc", "Did you mean `metric`?"),
        (10, "searcher.smaller_is_better", 'expected true or false, got "no"'),
        (11, "max_length", "It belongs at `searcher.max_length`"),
        (13, "max_restarts", "duplicate key, first given on line 12"),
        (14, "min_validation_period", "{batches: 50}"),
        (15, "checkpoint_policy", "Did you mean `best`?"),
        (19, "environment.environment_variables[1]", "expected NAME=value"),
        (20, "checkpoint_storage", "needs host_path"),
    ]
    assert [problem[:2] for problem in found] == [problem[:2] for problem in expected]
    for (*_, message), (*_, fragment) in zip(found, expected, strict=True):
        assert fragment in message


@pytest.mark.parametrize(
    ("content", "line", "fragment"),
    [
        ("", 1, "expected a mapping"),
        ("- a", 1, "expected a mapping"),
        (f"```yaml\n{CLEAN}```", 1, "Markdown fence"),
        (CLEAN + "max_restarts: '3'", 10, "Remove the quotes"),
        (CLEAN.replace("  lr", "\tlr"), 4, "Indent with spaces"),
        (CLEAN + 'description: "C:\\Users"\n', 10, "single quotes"),
        (CLEAN.encode("cp1252"), 1, "Save the file as UTF-8"),
        ((CLEAN.replace("é", "e") + "# é").encode("latin-1"), 10, "byte 0xe9 is not valid UTF-8"),
        (CLEAN.encode("utf-16") + b"x", 10, "is not valid UTF-16"),
        (b"\x89PNG\r\n\x1a\n\0", 1, "Save the file as UTF-8"),
        (CLEAN + "data: {a: \x07}", 10, "control character"),
        ((CLEAN + "data: {a: \x07}").encode("utf-16"), 10, "control character"),
        (CLEAN + "---\nname: b", 10, "second document"),
        (CLEAN + "data: &a {b: *a}", 10, "no finished &a"),
        (CLEAN + "data: {a: !!python/name:os.system ''}", 10, "Remove the tag"),
        (CLEAN + "data: {{ template }}", 10, "a key must be text"),
        (CLEAN + "data: {<<: 1}", 10, "merges only mappings"),
        (CLEAN.replace("batches: 10", "records: 10"), 9, "needs `hyperparameters.global_batch_size`"),
        (CLEAN + "    epochs: 1", 8, "got batches and epochs"),
        (CLEAN.replace("batches: 10", "batches: 0"), 8, "at least 1"),
        (CLEAN.replace("batches: 10", "batches: 1e30"), 9, "at most"),
        (CLEAN.replace("  metric: loss\n", ""), 5, "is required"),
        (CLEAN + "checkpoint_storage: {save_on_rank: 1}", 10, "there is no rank 1"),
        (CLEAN.replace("1e-4", "{type: log, base: 10, minval: 1, maxval: 1000}"), 4, "bounds are exponents"),
    ],
)
def test_one_mistake_gets_one_message(load, content, line, fragment):
    ((found_line, _, message),) = problems(load, content)
    assert found_line == line
    assert fragment in message


def alias_bomb(first, template):
    return "\n".join([f"l0: &l0 {first}", *(f"l{n}: &l{n} {template.format(f'*l{n - 1}')}" for n in range(1, 60))])


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("#" * 2_000_000, "1 MiB"),
        ("data: " + "[" * 500_000, "32 levels"),
        (alias_bomb("[x]", "[{0}]"), "32 levels"),
        (alias_bomb("[x]", "[{0}, {0}, {0}]"), "100,000 values"),
        (alias_bomb("{a: 1}", "{{<<: [{0}, {0}]}}"), "100,000 values"),
        (alias_bomb("x" * 500_000, "[{0}, {0}]"), "4 MiB"),
    ],
    ids=["oversized", "nested", "nested by aliases", "aliases", "merges", "long text"],
)
def test_limits(load, content, limit):
    ((*_, message),) = problems(load, content)
    assert limit in message


def test_overrides(load):
    config = load(CLEAN, "hyperparameters.lr=3e-4", "data.a.b=[1, no]", "searcher.max_length.epochs=2", "name=a=b")
    assert (config.hyperparameters, config.data, config.name) == ({"lr": 3e-4}, {"a": {"b": [1, "no"]}}, "a=b")
    assert config.searcher.max_length.model_dump() == {"epochs": 2}


def test_a_bad_override_is_blamed_on_itself(load):
    with pytest.raises(ConfigError) as caught:
        load(CLEAN, "max_restart=1", "nonsense", "name.inner=1", "data.a=[")
    sources = {problem.place.source for problem in caught.value.problems}
    assert sources == {"--config max_restart=1", "--config nonsense", "--config name.inner=1", "--config data.a=["}


PIECES = [*"[]{}:,-&*!|>'\"#?\t\n ", "<<", "&a", "*a", "type", "int", "1", ".nan", "null", "searcher", "records", "\\"]


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 8), st.sampled_from(PIECES)), max_size=4))
def test_any_edit_gives_a_config_or_a_located_problem(tmp_path_factory, edits):
    text = CLEAN
    for at, removed, piece in edits:
        text = text[:at] + piece + text[at + removed :]
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(text)
    try:
        assert load_config(path).searcher.name == "single"
    except ConfigError as error:
        assert all(1 <= problem.place.line <= text.count("\n") + 1 for problem in error.problems)
