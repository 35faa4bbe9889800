"""The warm process, which has made a trial's slow imports and forks workers.

It runs no op and touches no device. Each request is an attempt's variables, with the descriptor of its lock. The
answers are `["started", FOLDER, PID]`, and at the end `["used", FOLDER, BYTES]` and `["exited", FOLDER, CODE]`.
Whatever goes unanswered is started cold.
"""

import contextlib
import importlib
import json
import os
import re
import select
import signal
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from harness.config.experiment import ExperimentConfig
from harness.executors.local.warm_requests import FOR_A_CLASS, LONGEST_MESSAGE
from harness.protocol.attempt_folder import ATTEMPT_VARIABLE, AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.protocol.worker_variables import worker_command
from harness.system.garbage import importing_for_good, skip_finalizers_at_exit
from harness.system.memory import peak_of
from harness.worker import entry
from harness.worker.command import warm_script

# torch imports these when an optimizer, deterministic kernels, a writer or a profiled region is first used.
_IMPORTED_ON_FIRST_USE = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.utils.tensorboard",
    "torch.profiler._cupti_monitor",
)
# Each library, with the module of ours that a script which has imported it is likely to need.
_FOR_SCRIPTS = {
    "torch": "harness.integrations.loop.in_an_experiment",
    "transformers.trainer": "harness.integrations.trainers.transformers.training",
    "lightning.pytorch": "harness.integrations.trainers.lightning.fitting",
    "pytorch_lightning": "harness.integrations.trainers.lightning.fitting",
}
_SETS_A_VARIABLE = re.compile(rb"\b(environ|putenv)\b")
_OF_TORCH = re.compile(rb"\b(TORCH|TRITON|INDUCTOR|AOT_|TF_)[A-Z_]")


def serve(channel: socket.socket) -> tuple[dict[str, str], int] | None:
    """Fork a worker for each request. Return its variables and its lock in the worker, and None in this process."""
    installed = _times_of(_sources())
    woken, waker = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    children: dict[int, str] = {}
    takes_more = not _has_opened_a_gpu()
    while takes_more or children:
        ready = select.select([channel.fileno(), woken], [], [])[0]
        if woken in ready:
            os.read(woken, 1 << 16)
        _reap(children, channel)
        if channel.fileno() not in ready:
            continue
        try:
            raw, descriptors, _, _ = socket.recv_fds(channel, LONGEST_MESSAGE, 1)
        except ConnectionError:
            raw = b""
        if not raw:
            break
        variables, (lock,) = json.loads(raw), descriptors
        if not (takes_more := takes_more and not _has_changed(installed)):
            os.close(lock)
            _answer(channel, "refused", variables[ATTEMPT_VARIABLE], 0)
        elif pid := os.fork():
            os.close(lock)
            children[pid] = variables[ATTEMPT_VARIABLE]
        else:
            os.setsid()
            # The worker announces itself before the trial can have any effect.
            _answer(channel, "started", variables[ATTEMPT_VARIABLE], os.getpid())
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for descriptor in (woken, waker, channel.detach()):
                os.close(descriptor)
            return variables, lock
    return None


def _reap(children: dict[int, str], channel: socket.socket) -> None:
    while children and (ended := os.wait4(-1, os.WNOHANG))[0]:
        if ended[0] in children:
            _answer(channel, "used", children[ended[0]], peak_of(ended[2]))
            _answer(channel, "exited", children.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))


def _preload(kind: str, *imports: str) -> set[str]:
    """Import what workers need, and return the modules that a cold one would import only after the trial's own."""
    with importing_for_good():
        ExperimentConfig.model_rebuild()  # Building the validators here saves each worker from doing so.
        if kind == FOR_A_CLASS:
            importlib.import_module("harness.worker.class_runner")
            as_if_cold = set(sys.modules)
            _import_all([*_IMPORTED_ON_FIRST_USE, *imports])
            skip_finalizers_at_exit()  # Each worker would otherwise unregister torch's operators, one by one.
            return sys.modules.keys() - as_if_cold
        if imports:
            warm_script.import_for_a_script(imports, _import_what_scripts_use)
        return set()


def _import_what_scripts_use() -> None:
    ours = [module for library, module in _FOR_SCRIPTS.items() if library in sys.modules]
    _import_all([*_IMPORTED_ON_FIRST_USE, *ours])


def _import_all(names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _would_notice(folder: AttemptFolder, early: set[str]) -> bool:
    """Return whether the trial's code sets one of torch's variables, or has a module named like one in `early`."""
    spec = AttemptSpec.read(folder.spec)
    code = spec.snapshot or spec.code
    sources = [Path(parent, name) for parent, _, names in os.walk(code) for name in names if name.endswith(".py")]
    if any(source.relative_to(code).parts[0].removesuffix(".py") in early for source in sources):
        return True
    with contextlib.suppress(OSError):
        return any(_SETS_A_VARIABLE.search(text) and _OF_TORCH.search(text) for text in map(Path.read_bytes, sources))
    return False


def _sources() -> list[str]:
    """Return what `pip install` or an edit of a library changes, after which the loaded modules are out of date."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    return [each for each in (*files, *(entry for entry in sys.path if entry.endswith("-packages"))) if each]


def _times_of(paths: Iterable[str]) -> dict[str, int]:
    times = {}
    for path in paths:
        with contextlib.suppress(OSError):
            times[path] = os.stat(path).st_mtime_ns  # noqa: PTH116 (there are thousands, and pathlib is slower)
    return times


def _has_changed(times: dict[str, int]) -> bool:
    """Return whether any of those files has another time by now.

    One that is gone does not count: torch 2.9 generates a module in a temporary folder, which the first worker to exit
    removes. `pip uninstall` still shows, in the time of site-packages.
    """
    return not _times_of(times).items() <= times.items()


def _has_opened_a_gpu() -> bool:
    """Return whether an import has opened a GPU, since CUDA does not survive a fork."""
    opened = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in opened)


def _answer(channel: socket.socket, *message: object) -> None:
    with contextlib.suppress(OSError):  # the scheduler has died, and the next will adopt the worker
        channel.send(json.dumps(message).encode())


def _become_a_worker(variables: dict[str, str]) -> AttemptFolder:
    """Make this fork look as if it had been started cold with those variables."""
    folder = AttemptFolder(Path(variables[ATTEMPT_VARIABLE]))
    with folder.log.open("ab") as log:
        for standard in (1, 2):
            os.dup2(log.fileno(), standard)
    os.environ.update(variables)
    os.chdir(folder.path)
    importlib.invalidate_caches()
    if "torch" in sys.modules:  # An unseeded draw still has to differ between runs, so that `harness check` sees it.
        importlib.import_module("numpy.random").seed()
        sys.modules["torch"].default_generator.seed()
    return folder


if __name__ == "__main__":
    imported_early = _preload(*sys.argv[2:])
    if forked := serve(socket.socket(fileno=int(sys.argv[1]))):
        attempt, held = _become_a_worker(forked[0]), forked[1]
        if "torch" in sys.modules and _would_notice(attempt, imported_early):
            os.set_inheritable(held, True)
            os.execv(sys.executable, worker_command(sys.executable, attempt, held))
        entry.main(attempt, held)
    os._exit(0)  # there is nothing to tidy, and unloading torch takes a second
