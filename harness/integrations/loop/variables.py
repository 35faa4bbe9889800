"""The script's own variables, such as a count of steps or the best loss so far, as the attributes of one object."""

import ctypes
import inspect
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from harness.integrations.attachment.script_objects import is_machinery
from harness.integrations.loop.source import assigned_globals, place_of
from harness.training.attributes.inventory import SCRIPTS_VARIABLES
from harness.training.attributes.kinds import EXCLUSIONS, Kind, is_of_the_runtime, is_own, kind_of

# An epoch's code makes these again before it comes to its batches.
_REBUILT = (DataLoader, Dataset, Sampler, enumerate, ModuleType, type)
_LOCALS_ARE_A_COPY = sys.version_info < (3, 13)


def script_frames() -> list[FrameType]:
    """Return the running frames of the user's own code, outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        if module is not None and is_own(module):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def locals_of(frame: FrameType) -> dict[str, Any]:
    found = dict(own := frame.f_locals)
    if _LOCALS_ARE_A_COPY and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        own.clear()  # The frame's copy would keep a step's tensors alive through the next.
    return found


def _assign(frame: FrameType, values: dict[str, Any]) -> None:
    frame.f_locals.update(values)
    if _LOCALS_ARE_A_COPY:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


class _Namespace:
    """A frame's variables, or those that a module's functions assign when the module's own frame has ended."""

    def __init__(self, frame: FrameType, is_the_modules: bool) -> None:
        self._frame, self._is_the_modules = frame, is_the_modules
        is_global = is_the_modules or frame.f_code.co_name == "<module>"
        self.prefix = f"{frame.f_globals['__name__']}." if is_global else f"{frame.f_code.co_qualname}."
        self.values = dict(frame.f_globals) if is_the_modules else locals_of(frame)

    def live_names(self) -> set[str]:
        if self._is_the_modules:
            names = assigned_globals(self._frame.f_code.co_filename)
        elif (place := place_of(self._frame)) is not None:
            names = place.live_names
        else:
            names = {name for name, value in self.values.items() if kind_of(value) is Kind.ATOM}
        excluded = self._frame.f_globals.get(EXCLUSIONS, ())
        return names - set([excluded] if isinstance(excluded, str) else excluded)

    def assign(self, values: dict[str, Any]) -> None:
        if self._is_the_modules:
            self._frame.f_globals.update(values)
        else:
            _assign(self._frame, values)


def _namespaces() -> Iterator[_Namespace]:
    frames = script_frames()
    seen = {frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>"}
    for frame in frames:
        yield _Namespace(frame, is_the_modules=False)
        if frame.f_globals["__name__"] not in seen:
            seen.add(frame.f_globals["__name__"])
            yield _Namespace(frame, is_the_modules=True)


class Variables:
    """Mirrors the variables of the running frames in `mirror`, where the tracker of attributes sees them."""

    def __init__(self) -> None:
        self.mirror: Any = type(SCRIPTS_VARIABLES, (), {"__module__": "__main__"})()
        self.modules = [sys.modules[frame.f_globals["__name__"]] for frame in script_frames()]
        self._built = {
            namespace.prefix + name: value
            for namespace in _namespaces()
            for name, value in namespace.values.items()
            if not name.startswith("__") and not isinstance(value, ModuleType)
        }
        self.reset()

    def built_values(self) -> list[Any]:
        return list(self._built.values())

    def reset(self) -> None:
        """Put the mirror as it was at first, so that it keeps nothing alive that the script has dropped since."""
        vars(self.mirror).clear()
        vars(self.mirror).update(self._built)

    def read(self) -> None:
        """Bring the variables that the script will read again into the mirror."""
        self.reset()
        for namespace in _namespaces():
            for name in sorted(namespace.live_names() & namespace.values.keys()):
                if not _is_rebuilt(value := namespace.values[name]):
                    vars(self.mirror)[namespace.prefix + name] = _detached(value)

    def write(self) -> None:
        """Give the script the mirror's values, once a restore has changed those."""
        mirrored = vars(self.mirror)
        for namespace in _namespaces():
            restored = {}
            for name in (name for name in namespace.live_names() if namespace.prefix + name in mirrored):
                key = namespace.prefix + name
                # A value that is as built was not saved, and yet the repeated start of the epoch may have changed it.
                is_as_built = key in self._built and mirrored[key] is self._built[key]
                if not is_as_built or kind_of(mirrored[key]) is kind_of(namespace.values.get(name)) is Kind.ATOM:
                    restored[name] = mirrored[key]
            namespace.assign(restored)


def _is_rebuilt(value: object) -> bool:
    is_code = kind_of(value) is Kind.FUNCTION or inspect.ismethod(value)
    return is_code or issubclass(type(value), _REBUILT) or is_machinery(value) or is_of_the_runtime(type(value))


def _detached(value: Any) -> Any:
    """Return the value without its graph, as a recurrent layer's state is once the next step has detached it."""
    if type(value) is tuple and any(isinstance(each, torch.Tensor) and each.grad_fn for each in value):
        return tuple(map(_detached, value))
    return value.detach() if isinstance(value, torch.Tensor) and value.grad_fn is not None else value
