"""A config that is shown without its secrets, edited, and read back."""

import pytest

from harness.config.loading import config_from, load_config, override_config
from harness.errors import InputError
from harness.service.steering.edited_config import edit_of, editable
from tests.service.test_leaks import SECRET, WITH_SECRETS
from tests.support.lab import make_config
from tests.support.paths import ROOT

STORAGE = {"type": "s3", "bucket": "b", "access_key": "hush-key-1", "secret_key": "hush-key-2"}
CONFIG = config_from(make_config(**WITH_SECRETS, checkpoint_storage=STORAGE, notify={"webhook": "https://host/hush-7"}))


def edited(old, new):
    assert old in editable(CONFIG)
    return override_config(CONFIG, edit_of(CONFIG, editable(CONFIG).replace(old, new)).overrides)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_a_config_that_is_left_as_it_was_shown_changes_nothing(path):
    config = load_config(path)
    assert edit_of(config, editable(config)).overrides == []


def test_secrets_are_hidden_and_survive_edits_beside_them():
    assert SECRET not in editable(CONFIG).lower()
    assert edit_of(CONFIG, editable(CONFIG).replace("\n", "\r\n")).overrides == []
    for old, new, override in [
        ("global_batch_size: 4", "global_batch_size: 8", "hyperparameters.global_batch_size=8"),
        ("bucket: b", "bucket: c", "checkpoint_storage.bucket=c"),
        ("scheduling_unit: 4\n", "", "scheduling_unit=100"),
    ]:
        assert edited(old, new) == override_config(CONFIG, [override])
    variables = edited("- HF_TOKEN=********", "- NEW=1").environment.variables(on_gpu=False)
    assert variables == {"NEW": "1", "ANY_NAME": "a-hush-of-mine", "OTHER": "sk-Hush-hush"}
    assert "mirror" not in edited("  mirror: https://host/file?token=********\n", "").hyperparameters


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@host/db", "@other/db", r"data has an edited value with \*+ in it"),
        ("scheduling_unit: 4", "scheduling_unit: [", r"config:\d+: "),
        ("scheduling_unit", "sheduling_unit", r"config:\d+: sheduling_unit: .*scheduling_unit"),
        ("bucket: b", "bucket: [b]", r"config:\d+: checkpoint_storage.bucket"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_without_a_secret(old, new, message):
    with pytest.raises(InputError, match=message) as refusal:
        edited(old, new)
    assert SECRET not in str(refusal.value).lower()


def test_an_edit_that_would_turn_a_secret_into_plain_text_is_refused():
    config = override_config(CONFIG, ["data.copy=hush-1"])
    with pytest.raises(InputError, match="data holds a secret that would be shown"):
        edit_of(config, editable(config).replace("HF_TOKEN=********", "HF_TOKEN=a-new-one"))
