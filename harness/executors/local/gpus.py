"""Finds this machine's GPUs, and keeps two users of it off the same one."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from harness.errors import InputError
from harness.policy.slots import gpus_of
from harness.protocol.worker_variables import ASK_FOR_THE_CPU
from harness.records import Launch
from harness.text import one_line

SECONDS_BETWEEN_LOOKS = 2
_SECONDS_TO_ANSWER = 30


def _ask_nvidia_smi(variables: Mapping[str, str], *arguments: str) -> list[str]:
    """Return the lines of its answer. Raise FileNotFoundError if it is not installed, and InputError if it fails."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments],
            env=variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
            check=False,
        )
    except subprocess.TimeoutExpired:
        fault = f"does not answer within {_SECONDS_TO_ANSWER} seconds"
    else:
        if done.returncode == 0:
            return done.stdout.splitlines()
        said = (done.stdout + done.stderr).strip().partition("\n")[0].rstrip(".")
        fault = f"fails with code {done.returncode}: {one_line(said)}"
    raise InputError(f"nvidia-smi {fault}. Mend the driver, which often takes only a reboot. {ASK_FOR_THE_CPU}")


def _uuids(variables: Mapping[str, str]) -> list[str]:
    """Return what identifies each of the machine's GPUs to all its users, in nvidia-smi's order."""
    try:
        lines = [line for line in _ask_nvidia_smi(variables, "-L") if line.startswith("GPU ")]
    except FileNotFoundError:
        lines = ["" for _ in Path("/dev").glob("nvidia[0-9]*")]
    return [next(iter(re.findall(r"UUID: ([\w-]+)", line)), str(index)) for index, line in enumerate(lines)]


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them. It may raise InputError."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(len(_uuids(os.environ)))]
    devices = [device for device in map(str.strip, chosen.split(",")) if device not in ("", "-1")]
    return devices if devices and _uuids(os.environ) else []


def seeing_only(gpus: list[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for a trial on those GPUs. Unless the user chose them, their numbers are nvidia-smi's."""
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus and "CUDA_VISIBLE_DEVICES" not in variables else {}
    return {**variables, **order, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def describe_busy(holders: Mapping[str, str], way: str = "set runtime.share_gpus to true") -> str:
    held = ", ".join(f"GPU {one_line(device)} is busy with {holder}" for device, holder in holders.items())
    return f"{held}. To use a busy GPU all the same, {way}."


class GpuClaims:
    """A GPU is busy if the driver lists a process on it, or if another home has claimed it for one that is starting.

    A claim is a name in Linux's abstract socket namespace, which all users share and which ends with its process.
    """

    def __init__(self) -> None:
        self._claims: dict[str, socket.socket] = {}
        self._uuids: list[str] | None = None
        self._processes: dict[str, str] = {}
        self._next_look = 0.0

    def claim(self, launch: Launch, ours: Container[str] = ()) -> dict[str, str]:
        """Claim the launch's GPUs, except those that are ours already. Return what holds each that is busy."""
        busy = {}
        for device in dict.fromkeys(gpus_of(launch.slots)):
            if device in ours:
                continue
            if process := self._process_on(uuid := self._uuid_of(launch, device), launch):
                busy[device] = f"process {process}"
            elif not self._take(uuid):
                busy[device] = "another home's trial"
        return busy

    def keep_only(self, in_use: Iterable[tuple[Launch, str]]) -> None:
        """Give up the other claims, and take those of trials that an earlier scheduler started."""
        uuids = {self._uuid_of(launch, device) for launch, device in in_use}
        for uuid in self._claims.keys() - uuids:
            self._claims.pop(uuid).close()
        for uuid in uuids:
            self._take(uuid)

    def _uuid_of(self, launch: Launch, device: str) -> str:
        if self._uuids is None:
            try:
                self._uuids = _uuids(launch.environment)
            except InputError:  # The trial finds the driver broken too, and says so.
                self._uuids = []
        by_index = self._uuids[int(device) : int(device) + 1] if device.isdecimal() else []
        return next(iter(by_index or [uuid for uuid in self._uuids if uuid.startswith(device)]), device)

    def _process_on(self, uuid: str, launch: Launch) -> str | None:
        if time.monotonic() >= self._next_look:
            try:
                lines = _ask_nvidia_smi(
                    launch.environment, "--query-compute-apps=gpu_uuid,pid", "--format=csv,noheader"
                )
            except (FileNotFoundError, InputError):
                lines = []
            self._processes = {gpu: one_line(pid.strip()) for gpu, _, pid in (line.partition(",") for line in lines)}
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        return self._processes.get(uuid)

    def _take(self, uuid: str) -> bool:
        if uuid not in self._claims:
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0trial-harness/{uuid[:80]}")
            except OSError:
                claim.close()
                return False
            self._claims[uuid] = claim
        return True
