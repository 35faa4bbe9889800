"""The installed `harness` command, with a home of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.lab import copy_trials, make_config, wait_for

HARNESS = Path(sys.executable).with_name("harness")


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


class Command:
    def __init__(self, folder):
        self.folder = folder
        self.prefix = []  # of every command line
        self.home = folder / "command-home"
        self.code = copy_trials(folder / "project")
        self.environment = os.environ | {
            "HARNESS_HOME": str(self.home),
            "HARNESS_SLOTS": "2",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }

    def config(self, *args, file="const.yaml", **keys):
        (self.code / file).write_text(json.dumps(make_config(*args, **keys)))
        return self.code / file

    def start(self, *arguments, **options):
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [*self.prefix, HARNESS, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, cwd=self.folder, **(defaults | options))

    def __call__(self, *arguments, expect=0):
        process = self.start(*arguments)
        output = process.communicate()[0]
        assert process.returncode == expect, output
        return output

    def json(self, *arguments, expect=0):
        return json.loads(self(*arguments, "--json", expect=expect), parse_constant=_refuse_constant)

    def trial(self, trial_id=1):
        return self.json("trial", "describe", trial_id)

    def experiment_folder(self, experiment_id=1):
        return self.home / "experiments" / str(experiment_id)

    def working_folder(self, experiment_id=1, trial_id=1):
        return self.experiment_folder(experiment_id) / f"trial-{trial_id}" / "work"

    def wait_until_held(self, experiment_id=1):
        """Wait until one of its trials has reached its `hold_at` batch."""
        wait_for((self.experiment_folder(experiment_id) / "held").exists)

    def release(self, experiment_id=1):
        (self.experiment_folder(experiment_id) / "released").touch()

    def processes(self, module=""):
        """Those that this test started, known by the home that they inherited."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("HARNESS_HOME") == str(self.home)
                if ours and (not module or module in process.cmdline()):
                    found.append(process)
        return found

    def workers(self):
        """With their ranks and loader workers."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] if process.name().startswith("trial-") else []
        return found

    def kill_everything(self, but=None):
        """As a power cut would: nothing gets to react to the death of anything else."""
        while processes := [each for each in self.processes() if each.pid != but]:
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        action(process)
            time.sleep(0.05)
