"""A script that goes on with another schedule follows the new one."""

import copy
import math
import threading

import pytest
import torch
from torch.optim import lr_scheduler

from harness.service.forking.create import fork
from harness.training.settings.schedules import ScheduledOptimizer

slow = pytest.mark.slow
LOCK = threading.Lock()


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


class WarmUp(lr_scheduler.LRScheduler):
    """Stops counting once it hands over to the scheduler inside it, and holds what cannot be copied."""

    def __init__(self, optimizer, after):
        self.after, self.lock = after, LOCK
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        return self.after.step() if self.last_epoch == 3 else super().step()


def wrapped(optimizer, length):
    warm_up = WarmUp(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, length))
    return {"outer": warm_up}, lambda _: warm_up.step()


def one_after_the_other(optimizer, length):
    first = lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1))
    second = lr_scheduler.MultiStepLR(optimizer, [2, length])
    return {"first": first, "second": second}, lambda step: (first if step < 4 else second).step()


@pytest.mark.parametrize(("build", "length"), [(wrapped, 40), (one_after_the_other, 20), (one_after_the_other, 40)])
def test_a_warm_up_that_the_script_steps_in_its_own_way_goes_on_as_if_built_so(build, length):
    def trained(rate, length, steps):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], rate)
        schedulers, step = build(optimizer, length)
        settings = ScheduledOptimizer("optimizers/0", optimizer, schedulers, [])
        optimizer.step()
        for number in range(steps):
            step(number)
        return optimizer, schedulers, step, settings

    old, old_schedulers, _, old_settings = trained(0.1, 20, 10)
    new, schedulers, step, settings = trained(0.2, length, 0)
    new.load_state_dict(old.state_dict())
    for name, each in old_schedulers.items():
        schedulers[name].load_state_dict(copy.deepcopy(each.state_dict(), {id(old): new, id(LOCK): LOCK}))
    list(settings.reconcile(settings.load_record(old_settings.state_dict()), lambda _: None, may_differ=True))
    for number in range(10, 14):
        step(number)
    assert new.param_groups[0]["lr"] == pytest.approx(trained(0.2, length, 14)[0].param_groups[0]["lr"])
