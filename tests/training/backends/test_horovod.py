"""What only Horovod has. The tests in `tests/ranks` run on it as well."""

import json
import re

import pytest

from tests.support.layouts import assert_close, on

pytestmark = pytest.mark.horovod


def traced(lab, trial, batches, **optimizations):
    """The result, and the type and shape of each gradient that Horovod's own timeline shows it summing."""
    timeline = lab.folder / f"timeline-{len(list(lab.folder.glob('timeline-*')))}.json"
    environment = {"environment_variables": [f"HOROVOD_TIMELINE={timeline}"]}
    result = lab.run(trial, batches, optimizations=optimizations, environment=environment, **on(2, "horovod"))
    text = timeline.read_text()
    sent = re.findall(r'"dtype": "(float\d+)", "shape": "(\[[\d, ]*\])"', text)
    return result, [(dtype, json.loads(shape)) for dtype, shape in sent], text


@pytest.mark.parametrize(("compresses", "dtype"), [(False, "float32"), (True, "float16")])
def test_gradients_travel_only_for_a_step_and_as_fp16_if_compressed(lab, compresses, dtype):
    optimizations = {"aggregation_frequency": 3, "gradient_compression": compresses}
    result, sent, _ = traced(lab, "ranks:Calm", 9, **optimizations)
    assert [kind for kind, shape in sent if shape == [5, 5]] == [dtype] * 3
    assert_close(result, lab.run("ranks:Calm", 9, optimizations=optimizations, **on(2, "ddp")), tolerance=2e-3)


def test_wrap_optimizer_overrides_the_config_for_its_own_gradients(lab):
    result, sent, _ = traced(lab, "libraries:Overrides", 4, aggregation_frequency=2)
    assert [kind for kind, shape in sent if shape == [4, 1]] == ["float16"] * 2
    assert [kind for kind, shape in sent if shape == [5, 5]] == ["float32"] * 4
    alone = lab.run("libraries:Overrides", 4, optimizations={"aggregation_frequency": 2}, **on(1))
    assert_close(result, alone, tolerance=2e-3)


def test_backward_passes_per_step_may_span_batches(lab):
    trial = "libraries:AccumulatesByItself"
    result, sent, _ = traced(lab, trial, 12)
    assert sum(shape == [5, 5] for _, shape in sent) == 4
    assert_close(result, lab.run(trial, **on(1)))
    lab.run(trial, data={"pause_at": [3]}, **on(2, "horovod")).assert_equals(result)


@pytest.mark.parametrize(
    ("settings", "fuses"),
    [
        ({}, True),
        ({"tensor_fusion_threshold": 0, "tensor_fusion_cycle_time": 3}, False),
        ({"auto_tune_tensor_fusion": True}, True),
    ],
)
def test_the_fusion_settings_reach_horovod(lab, settings, fuses):
    result, _, timeline = traced(lab, "ranks:Calm", 4, **settings)
    assert ("MEMCPY_IN_FUSION_BUFFER" in timeline) == fuses
    assert_close(result, lab.run("ranks:Calm", 4, **on(2, "ddp")))


def test_a_model_in_several_messages_resumes_exactly_on_three_ranks(lab):
    keys = on(3, "horovod", {"width": 600}) | {"optimizations": {"tensor_fusion_threshold": 1}}
    lab.check_exact("ranks:Everything", pause_at=[2, 7], **keys)


@pytest.mark.parametrize(("trial", "tolerance"), [("ComesByTwice", 1e-5), ("OwnScaler", 1e-5), ("InBf16", 3e-2)])
def test_what_horovods_own_optimizer_cannot_do(lab, trial, tolerance):
    keys = {"optimizations": {"tensor_fusion_threshold": 0}}
    two, _ = lab.check_exact(f"libraries:{trial}", pause_at=[4], **on(2, "horovod"), **keys)
    assert_close(two, lab.run(f"libraries:{trial}", **on(1)), tolerance)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trial_may_call_horovod_itself(lab, ranks):
    result = lab.run("libraries:CallsHorovod", 1, **on(ranks, "horovod"))
    assert result.journal("horovod", ranks - 1) == [[ranks - 1, ranks, (ranks - 1) / 2]]
