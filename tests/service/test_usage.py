import contextlib
import json
import socket
import time
from datetime import datetime

import pynvml
import pytest

from harness.executors.devices.meter import GpuMeter
from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.side_files.usage import Usage, usage_of
from harness.service.queries import experiments, metrics, usage
from tests.support import nvml
from tests.support.lab import Result

SLOW_DATA = """
import time
from noisy import Noisy, Records
from trial_api import DataLoader

class Slow(Records):
    def __getitem__(self, index):
        time.sleep(0.005)
        return super().__getitem__(index)

class Trial(Noisy):
    def before_model(self):
        self.ballast = b"x" * 2**26

    def build_training_data_loader(self):
        return DataLoader(Slow(40), 4)
"""


def test_the_samples_of_several_tasks_add_up_and_a_torn_line_is_passed_over(tmp_path):
    def write(file, *lines):
        file.write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"time": 9')

    def sample(age, gap, seconds, memory, busy=None):
        return {
            "age": age,
            "gap": gap,
            "cpu_seconds": seconds,
            "memory": memory,
            "gpu_percent": busy,
            "gpu_memory": busy,
        }

    folder = AttemptFolder(tmp_path)
    paces = [(10, 100, 0), *((20 + step, 300 + 5 * step, 1 + step / 9) for step in range(10))]
    write(folder.pace, *({"time": t, "batches": b, "data_seconds": d} for t, b, d in paces))
    write(folder.resources(0), {"host": "a", "devices": ["GPU 0"]}, sample(1, 1, 2, 7, 20), sample(4, 3, 8, 5, 60))
    write(folder.resources(1), {"host": "b", "devices": []}, sample(4, 4, 2, 3))
    assert usage_of(folder) == Usage(["a", "b"], ["GPU 0"], 19, 245, 2, 5, 2.5, 10, 50, 60)


def test_a_trial_is_sampled_unasked_and_its_history_has_none_of_it(lab):
    lab.write("slow_data.py", SLOW_DATA)
    began, experiment_id = time.time(), lab.submit("slow_data:Trial", 40, data={"hold_at": 5})

    def running():
        trial = Result(lab, experiment_id).trial
        return trial["seconds_left"] and trial["usage"]["peak_memory"] and trial

    assert lab.until(running)["seconds_left"] > 0 < experiments.summary(lab.store, experiment_id)["seconds_left"]
    lab.release(experiment_id)
    trial = lab.finish(experiment_id).trial
    sums, (attempt,) = trial["usage"], trial["attempt_history"]
    assert (attempt["hosts"], attempt["devices"], trial["seconds_left"]) == ([socket.gethostname()], ["CPU"], None)
    assert sums["records_per_second"] == pytest.approx(4 * 40 / sums["seconds"])
    assert 40 * 4 * 0.005 <= sums["data_wait"] * sums["seconds"] < sums["seconds"] - 0.2 < time.time() - began
    assert sums["peak_memory"] > 2**26
    assert sums["cpu_cores"] > 0
    assert all(began < report["time"] < time.time() for report in metrics.reports(lab.store, [1]))
    assert trial["metrics"]["training"][0].keys() == {"batches", "metrics"}
    samples = usage.samples(lab.store, 1)
    assert [each["batches"] for each in samples if each["batches"]][-1] == 40
    assert max(each["memory"] or 0 for each in samples) == sums["peak_memory"]


def test_gpus_are_read_by_number_or_uuid_and_an_unknown_one_is_passed_over(tmp_path, monkeypatch):
    cards = [
        {"uuid": f"GPU-{name}", "name": "H100", "busy": busy, "used": 1000 - busy}
        for name, busy in zip("abc", (10, 0, 50), strict=True)
    ]
    (tmp_path / "gpus.json").write_text(json.dumps({"cards": cards}))
    monkeypatch.setenv("STAND_IN_GPUS", str(tmp_path / "gpus.json"))
    monkeypatch.setattr(pynvml, "nvmlLib", nvml.Library())
    with contextlib.closing(GpuMeter(["0", "GPU-c"])) as meter:
        assert (meter.models, meter.read()) == (["H100", "H100"], (30, 990))
    with contextlib.closing(GpuMeter(["GPU-d"])) as meter:
        assert (meter.models, meter.read()) == ([], (None, None))


REPORTS_QUICKLY = """
import os, time, harness
from pathlib import Path
for step in range(1, 101):
    harness.report(loss=1, step=step)
time.sleep(1)
while os.environ["DET_TRIAL_ID"] != "1" and not Path("../../released").exists():
    time.sleep(0.02)
"""


def test_a_short_script_has_its_whole_speed_and_a_search_of_such_has_a_time_left(lab):
    lab.write("train.py", REPORTS_QUICKLY)
    lab.submit("python train.py", searcher={"name": "random", "max_trials": 4, "max_concurrent_trials": 1})
    lab.until(lambda: lab.store.find_trial(2) and lab.store.attempts(2))
    (first,) = lab.store.attempts(1)
    seconds = (datetime.fromisoformat(first.ended_at) - datetime.fromisoformat(first.started_at)).total_seconds()
    assert (first.usage.batches, 0 < first.usage.seconds < seconds) == (99, True)
    assert experiments.summary(lab.store, 1)["seconds_left"] == pytest.approx(2.5 * seconds, abs=0.01)
