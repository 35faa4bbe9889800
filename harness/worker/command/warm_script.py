"""Runs a script in a fork of a process that has already made its opening imports, as `python SCRIPT` would run it."""

import builtins
import contextlib
import importlib.machinery
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

_POLL_SECONDS = 0.005


@dataclass
class _Imports:
    """What is known of the imports that this process has made for a script."""

    can_be_forked: bool = False
    output: bytes = b""  # such as a library's warnings, which belong in the script's log


_imports = _Imports()


def import_for_a_script(statements: Sequence[str], import_the_rest: Callable[[], object]) -> None:
    """Run a script's opening imports, and note whether a fork of this process could stand in for a new one."""
    with contextlib.suppress(Exception):  # The script starts cold, and shows the error itself.
        importlib.import_module("harness.integrations.imports").import_what_draws()  # as a new Python does, by name
        before: list[object] = [random.getstate()]
        with _capturing_output():
            import numpy.random

            before.append(_state_of_numpy(numpy.random))
            import torch

            before.append(torch.get_rng_state().tolist())
            for statement in statements:
                exec(statement, {})
        import_the_rest()
        # A new process is seeded as it imports each generator, so a later import's draws would be missing in a fork.
        after = [random.getstate(), _state_of_numpy(numpy.random), torch.get_rng_state().tolist()]
        _imports.can_be_forked = before == after and threading.active_count() == 1


def _state_of_numpy(module: types.ModuleType) -> object:
    _, key, *rest = module.get_state()
    return key.tolist(), rest


@contextlib.contextmanager
def _capturing_output() -> Iterator[None]:
    originals = {standard: os.dup(standard) for standard in (1, 2)}
    with tempfile.TemporaryFile() as file:
        for standard in originals:
            os.dup2(file.fileno(), standard)
        try:
            yield
        finally:
            for standard, original in originals.items():
                os.dup2(original, standard)
                os.close(original)
        file.seek(0)
        _imports.output = file.read()


def is_warm() -> bool:
    return _imports.can_be_forked


class ForkedScript:
    """A running script, with as much of `subprocess.Popen` as it takes to wait for it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("python", timeout)
            time.sleep(_POLL_SECONDS)
        return code


def fork_script(words: Sequence[str], folder: Path, variables: Mapping[str, str]) -> ForkedScript | None:
    """Start `python [-u] SCRIPT ...` in that folder. Return None if the script would notice that it is a fork."""
    arguments = list(words[2:] if words[1] == "-u" else words[1:])
    script = folder / arguments[0]
    if not script.is_file() or _is_shadowed(script.resolve().parent, folder):
        return None
    if not (pid := os.fork()):
        try:
            os.chdir(folder)
            os.environ.update(variables)
            sys.argv, sys.orig_argv = arguments, [sys.executable, *words[1:]]
            sys.path.insert(0, str(script.resolve().parent))
            _run_as_main(script)
        except Exception:  # It must not reach the worker's own handlers, further up this process's stack.
            try:
                traceback.print_exc()
            finally:
                sys.exit(1)
    return ForkedScript(pid)


def _is_shadowed(scripts_folder: Path, working_folder: Path) -> bool:
    """Return whether a new process would have found a file of the user's in place of one that this has loaded."""
    modules = (*scripts_folder.glob("*.py"), *(each.parent for each in scripts_folder.glob("*/__init__.py")))
    has_settings = "matplotlib" in sys.modules and (working_folder / "matplotlibrc").exists()
    return has_settings or any(module.stem in sys.modules for module in modules)


def _run_as_main(script: Path) -> NoReturn:
    """Run the script, and leave by SystemExit, so that Python ends this process as it ends any other."""
    with contextlib.suppress(OSError):  # It is for `top`, since a fork has the warm process's command line.
        Path("/proc/self/comm").write_text(script.name)
        os.write(2, _imports.output)
    for logger in map(logging.getLogger, ("harness", "trial_api")):  # The worker has set them up for itself.
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The scheduler may have been started to ignore them.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tempfile.tempdir = None  # The script may yet set TMPDIR.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", str(script))
    vars(main).update(
        __file__=str(script), __cached__=None, __loader__=loader, __builtins__=builtins, __annotations__={}
    )
    try:
        importlib.import_module("harness.compat.sitecustomize").prepare()  # as a new Python does, by name
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this function's own
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    sys.exit()
