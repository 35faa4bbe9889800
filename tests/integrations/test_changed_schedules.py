"""A script that goes on with another schedule follows the new one."""

import math

import pytest

from harness.service.forking.create import fork

slow = pytest.mark.slow


def rates_of(result):
    lines = (result.working_folder / "rates").read_text().splitlines()
    return {int(epoch): float(rate) for epoch, rate in map(str.split, lines)}


@pytest.mark.parametrize(
    "kind", ["named", *(pytest.param(k, marks=slow) for k in ("unnamed", "nested", "function", "Lightning"))]
)
def test_a_longer_schedule_takes_effect_at_the_saved_position(lab, kind):
    def rate(epoch):
        done = (epoch - 1) / 7 if kind == "nested" else epoch / 8
        return 0.1 * (1 - done) if kind == "function" else 0.05 * (1 + math.cos(math.pi * done))

    short = lab.run(f"python script_schedule.py {kind} 4", searcher={"max_length": None})
    longer = f"entrypoint=python script_schedule.py {kind} 8"
    forked = lab.finish(fork(lab.store, 1, 4, [longer])["experiment_id"])
    assert [rates_of(forked)[epoch] for epoch in range(2, 8)] == pytest.approx(list(map(rate, range(2, 8))))
    continued = lab.resume(short, longer)
    assert [rates_of(continued)[epoch] for epoch in range(4, 8)] == pytest.approx(list(map(rate, range(4, 8))))
    assert "The learning rate of optimizers/0 goes from [0.0] to [" in continued.log
