"""Acts on a script's imports: attaches to its trainer, and seeds what it may leave unseeded.

Every Python process of a trial's command imports this as it starts, so it imports next to nothing itself.
"""

import contextlib
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

# Each library's module that defines its trainer, and ours that attaches to it.
_TRAINERS = {
    "transformers.trainer": "harness.integrations.trainers.transformers.hooks",
    "lightning.pytorch": "harness.integrations.trainers.lightning.hooks",
    "pytorch_lightning": "harness.integrations.trainers.lightning.hooks",
}


class _AfterImport:
    """A finder that finds nothing itself, and has a function called once a module has been executed."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], object]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        finders: list[Any] = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        spec: ModuleSpec | None = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, type):
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module, name)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], name: str, module: ModuleType) -> None:
        execute(module)
        if module.__name__ == name and name in self._actions:  # A loader of an archive serves other modules too.
            self._actions.pop(name)(module)


def watch(is_a_launcher: bool) -> None:
    if is_a_launcher:
        sys.excepthook = functools.partial(_show_unless_paused, sys.excepthook)
        return
    actions: dict[str, Callable[[ModuleType], object]] = dict.fromkeys(_TRAINERS, _attach)
    if os.environ.get("HARNESS_SEED"):
        import_what_draws()
        actions |= {"random": _seed_python, "numpy.random": _seed_numpy, "torch": _seed_torch}
    for name in actions.keys() & sys.modules.keys():
        actions.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(actions))


def import_what_draws() -> None:
    """Import rich, which draws from `random` as Lightning imports it. Then no trainer's import moves the generators."""
    with contextlib.suppress(ImportError):
        importlib.import_module("rich.style")


def _attach(module: ModuleType) -> None:
    importlib.import_module(_TRAINERS[module.__name__]).install(module)


def _seed_python(random: ModuleType) -> None:
    random.seed(_seed_of_this_process())


def _seed_numpy(random: ModuleType) -> None:
    random.seed(_seed_of_this_process() % 2**32)
    importlib.import_module("harness.training.data.system_seeds").note_system_seeds()


def _seed_torch(torch: ModuleType) -> None:
    torch.manual_seed(_seed_of_this_process())


@functools.cache
def _seed_of_this_process() -> int:
    """Return a seed that differs between processes, as the system's would, and is the same in every attempt.

    A resumed script has to draw the same split of its data, and the same frozen weights.
    """
    from harness.seeds import derive_seed

    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or "0"
    words = itertools.takewhile(lambda word: word != "-c", sys.orig_argv[1:])
    program = next((word for word in words if not word.startswith("-")), "").rpartition("/")[2]
    for turn in itertools.count():
        try:
            os.mkdir(f"{os.environ['HARNESS_ATTEMPT']}/seeded-{derive_seed(rank, program, turn):x}")  # noqa: PTH102
        except FileExistsError:
            continue
        except OSError:  # The script will meet the disk's trouble where it can be explained.
            pass
        break
    return derive_seed(os.environ["HARNESS_SEED"], rank, program, turn)


def _show_unless_paused(
    show: Callable[..., object], kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    """A launcher takes a rank's exit for a pause to be a failure, and raises. Its traceback would only alarm."""
    from harness.protocol.attempt_folder import AttemptFolder, Mark

    folder = AttemptFolder.of_this_process()
    if folder is None or not (folder.was_done(Mark.LEAVES) or folder.stop_is_requested()):
        show(kind, error, frames)
