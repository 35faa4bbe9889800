"""Trains three experiments under seeded random faults, and compares them with calm runs: `measure.py FAULTS [SEED]`.

No command is given between the submission and the end. It mounts two small disks, so run it under `unshare -rm`.
"""

import collections
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from harness.checkpoint.format.rank_index import read_whole_manifest

HARNESS = Path(sys.executable).with_name("harness")
SECONDS_BETWEEN_FAULTS = 0.5, 2.5
SECONDS_OF_OUTAGE = 1.0, 8.0
SECONDS_PER_BATCH = 0.15
GRID = [0.001, 0.002, 0.004, 0.008, 0.016, 0.032]
KILLS = {"worker killed": 50, "scheduler killed": 12, "scheduler and worker killed": 5, "keeper killed": 5}
OUTAGES = {"home full": 4, "home absent": 2, "storage full": 2, "storage read-only": 2, "storage absent": 2}


class Site:
    """A home and a storage, each on a disk of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.disks = {name: folder / name for name in ("home", "storage")}
        self.slow_while = folder / "faults-are-coming"
        settings = {"HARNESS_SLOTS": "4", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        self._variables = os.environ | settings | {"HARNESS_HOME": str(self.disks["home"])}
        for disk in self.disks.values():
            disk.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True)

    def harness(self, *arguments: object) -> str:
        return subprocess.check_output([HARNESS, *map(str, arguments)], env=self._variables, text=True)

    def submit(self, batches: int) -> None:
        storage = {"checkpoint_storage": {"type": "shared_fs", "host_path": str(self.disks["storage"])}}
        grid = {"hyperparameters": {"global_batch_size": 8, "lr": {"type": "categorical", "vals": GRID}}}
        for searcher, length, keys in (
            ("single", batches, {}),
            ("single", batches, {"resources": {"slots_per_trial": 2}, **storage}),
            ("grid", batches // len(GRID), grid | storage),
        ):
            config = {
                "entrypoint": "model_def:Soaked",
                "hyperparameters": {"global_batch_size": 8, "lr": 0.01},
                "data": {"slow_while": str(self.slow_while), "seconds": SECONDS_PER_BATCH},
                "searcher": {"name": searcher, "metric": "loss", "max_length": {"batches": length}},
                "min_validation_period": {"batches": 50},
                "reproducibility": {"experiment_seed": 1},
            }
            (file := self.folder / "config.json").write_text(json.dumps(config | keys))
            self.harness("experiment", "create", file, Path(__file__).parent)

    def processes(self) -> dict[str, list[psutil.Process]]:
        """Return the live processes that this site's commands have started, by their kind."""
        found = collections.defaultdict(list)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HARNESS_HOME") == self._variables["HARNESS_HOME"]:
                    words = process.cmdline()
                    kind = (
                        "scheduler" if "harness.scheduler" in words else "keeper" if "harness-keeper" in words else ""
                    )
                    found["worker" if process.name().startswith("trial-") else kind].append(process)
        return found

    def wait_until_idle(self) -> None:
        while self.processes():
            time.sleep(0.5)

    def trials(self) -> list[dict[str, Any]]:
        experiments = json.loads(self.harness("experiment", "describe", "1,2,3", "--metrics", "--json"))
        return [trial for experiment in experiments for trial in experiment["trials"]]

    def close(self) -> None:
        for process in (each for kind in ("keeper", "scheduler", "worker", "") for each in self.processes()[kind]):
            with contextlib.suppress(psutil.Error):
                process.kill()
        for disk in self.disks.values():
            subprocess.run(["umount", "--lazy", disk], check=True)


def result_of(trial: dict[str, Any]) -> dict[str, object]:
    """Return all that has to be the same. Checksums stand for the tensors of the last checkpoint and the best."""
    result = {key: trial[key] for key in ("state", "message", "batches", "hyperparameters", "metrics")}
    for key in ("latest_checkpoint", "best_checkpoint"):
        if trial[key] is not None:
            tensors = read_whole_manifest(Path(trial[key]["path"])).tensors
            result[key] = {name: [chunk.xxh3 for chunk in tensor.chunks] for name, tensor in tensors.items()}
    return result


@contextlib.contextmanager
def outage(disk: Path, kind: str) -> Iterator[None]:
    if kind == "full":
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
        yield
        (disk / "filler").unlink()
    elif kind == "absent":  # What is left is an empty folder that can be written, as after a failed mount.
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk], check=True)
        yield
        subprocess.run(["umount", "--lazy", disk], check=True)
    else:
        while subprocess.run(["mount", "-o", "remount,ro", disk], capture_output=True, check=False).returncode:
            time.sleep(0.01)  # A file is open for writing.
        yield
        subprocess.run(["mount", "-o", "remount,rw", disk], check=True)


def kill(site: Site, fault: str, chance: random.Random) -> bool:
    """Return whether there was such a process. The scheduler and its keeper are never both taken at once."""
    found = site.processes()
    kinds = [kind for kind in ("scheduler", "keeper", "worker") if kind in fault]
    needed = kinds if kinds == ["worker"] else [*kinds, "scheduler", "keeper"]
    if not all(found[kind] for kind in needed):
        return False
    for kind in kinds:
        with contextlib.suppress(psutil.NoSuchProcess):
            chance.choice(found[kind]).kill()
    return True


def inject(site: Site, count: int, chance: random.Random) -> collections.Counter[str]:
    """Make that many faults, every kind first. Kills go on during an outage."""
    made, weights = collections.Counter[str](), KILLS | OUTAGES
    owed, outage_ends_at = chance.sample(list(weights), len(weights)), None
    with contextlib.ExitStack() as current_outage:
        while made.total() < count and site.processes():
            time.sleep(chance.uniform(*SECONDS_BETWEEN_FAULTS))
            if outage_ends_at is not None and time.monotonic() > outage_ends_at:
                current_outage.close()
                outage_ends_at = None
            (fault,) = chance.sample(owed, 1) if owed else chance.choices(list(weights), list(weights.values()))
            if fault in OUTAGES and outage_ends_at is None:
                disk, kind = fault.split()
                current_outage.enter_context(outage(site.disks[disk], kind))
                outage_ends_at = time.monotonic() + chance.uniform(*SECONDS_OF_OUTAGE)
            elif fault in OUTAGES or not kill(site, fault, chance):
                continue
            made[fault] += 1
            owed = [each for each in owed if each != fault]
            print(f"{time.strftime('%X')} {made.total()}: {fault}", file=sys.stderr)
        time.sleep(max((outage_ends_at or 0) - time.monotonic(), 0))
    return made


def main(count: int, seed: int = 0) -> None:
    batches = round((count + 20) * sum(SECONDS_BETWEEN_FAULTS) / 2 / SECONDS_PER_BATCH)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as sites:
        calm, soaked = (
            sites.enter_context(contextlib.closing(Site(Path(folder, name)))) for name in ("calm", "soaked")
        )
        soaked.slow_while.touch()
        soaked.submit(batches)
        made = inject(soaked, count, random.Random(seed))
        soaked.slow_while.unlink()
        calm.submit(batches)
        for site in (soaked, calm):
            site.wait_until_idle()
        trials, expected = soaked.trials(), list(map(result_of, calm.trials()))
        is_exact = list(map(result_of, trials)) == expected and {each["state"] for each in trials} == {"COMPLETED"}
        totals = {key: sum(trial[key] for trial in trials) for key in ("batches", "attempts", "restarts")}
        print(json.dumps({"exact": is_exact, "faults": dict(made.most_common()), "trials": len(trials), **totals}))
        if not is_exact:
            kept = tempfile.mkdtemp(prefix="soak-")
            subprocess.run(["cp", "-r", soaked.folder, calm.folder, kept], check=False)
            sys.exit(f"The runs differ. Both homes are kept in {kept}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
