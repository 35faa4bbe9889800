"""Turns an exception into what the user reads and what the scheduler does next."""

import bdb
import contextlib
import importlib
import re
import resource
import traceback
from pathlib import Path

import torch

import harness
import trial_api
from harness.checkpoint.errors import CheckpointError, DamagedResumePoint
from harness.errors import HarnessError
from harness.protocol.faults import Fault
from harness.protocol.supervision.exits import USE_LESS_MEMORY, ExitWatch, tells_of_a_lost_peer
from harness.protocol.supervision.rank_folder import RankEnding
from harness.system.memory import describe_use, peak_of
from harness.text import byte_size
from trial_api import InvalidHP, TrialError

_FRAMEWORK_PATHS = (
    "<frozen ",
    contextlib.__file__,
    *(f"{Path(package.__file__ or '').parent}/" for package in (harness, trial_api, torch, importlib)),
)
_ALWAYS_REPEAT = (SyntaxError, ImportError, NameError, TrialError, CheckpointError)
# Later on, these may come from one bad read of the data.
_REPEAT_WHILE_BUILDING = (AttributeError, TypeError)
_USE_LESS_GPU_MEMORY = (
    "Lower global_batch_size and raise optimizations.aggregation_frequency, or set runtime.precision to bf16."
)


class NotFinite(HarnessError):
    """The weights are NaN or infinite, and must not be reported on or saved."""

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault


def ending_for(error: BaseException, batches: int | None, exit_watch: ExitWatch) -> RankEnding:
    """Return the ending for an exception at that position, which is None while the trial is being built."""
    if isinstance(error, InvalidHP):
        return RankEnding("invalid", str(error), users_traceback(error))
    if isinstance(error, NotFinite):
        return RankEnding("failed", str(error), fault=error.fault)
    if isinstance(error, DamagedResumePoint):
        return RankEnding("failed", str(error), fault=Fault("damage"))
    if isinstance(error, bdb.BdbQuit):
        message = "BdbQuit: breakpoint() has no terminal in an experiment."
        return RankEnding("broken", message, fault=Fault.of_exception(message, batches))
    if shortage := _memory_shortage(error, exit_watch):
        fault = Fault.of_exception("out of memory", batches)  # The figures differ from one attempt to the next.
        return RankEnding("failed", shortage, users_traceback(error), fault=fault)
    repeats = isinstance(error, _ALWAYS_REPEAT) or (batches is None and isinstance(error, _REPEAT_WHILE_BUILDING))
    if isinstance(error, HarnessError | TrialError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ") + _hint(error)
    lost_a_peer = isinstance(error, RuntimeError | HarnessError) and tells_of_a_lost_peer(message)
    return RankEnding(
        "broken" if repeats else "failed",
        message,
        users_traceback(error),
        lost_a_peer,
        fault=None if lost_a_peer else Fault.of_exception(message, batches, _causes_of(error)),
    )


def _causes_of(error: BaseException) -> str:
    """Return the kind and the text of the error and of each that led to it."""
    lines: list[str] = []
    link: traceback.TracebackException | None = traceback.TracebackException.from_exception(error, lookup_lines=False)
    while link is not None:
        lines += link.format_exception_only()
        link = link.__cause__ or link.__context__
    return "".join(lines)


def _memory_shortage(error: BaseException, exit_watch: ExitWatch) -> str | None:
    text = str(error)
    if isinstance(error, RuntimeError) and re.search(r"(CUDA|HIP)( error:)? out of memory", text):
        return f"The GPU ran out of memory{_use_of_the_gpu(text)}. {_USE_LESS_GPU_MEMORY}"
    if isinstance(error, RuntimeError) and "killed by signal: Killed" in text and exit_watch.memory_ran_out:
        subject = "Memory ran out, and the kernel killed a worker of the loader. The trial itself"
    elif isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in text):
        asked = re.search(r"allocate (\d+) bytes", text)
        subject = f"The trial ran out of memory{f' on asking for {byte_size(int(asked[1]))}' if asked else ''}. It"
    else:
        return None
    return f"{subject} had used {describe_use(peak_of(resource.getrusage(resource.RUSAGE_SELF)))}. {USE_LESS_MEMORY}"


def _use_of_the_gpu(error_text: str) -> str:
    asked = re.search(r"Tried to allocate (\S+ \w+)", error_text)
    words = f" on asking for {asked[1]}" if asked else ""
    with contextlib.suppress(RuntimeError, AssertionError):  # The GPU may be too full even for a context.
        free, total = torch.cuda.mem_get_info()
        own = byte_size(torch.cuda.memory_reserved())
        return f"{words}. {byte_size(total - free)} of its {byte_size(total)} were in use, {own} of that by this rank"
    return f"{words}: {error_text.partition(' If reserved')[0].rstrip('.')}"


def lacks_a_process_group(error: BaseException) -> bool:
    words = "Default process group has not been initialized", "environment variable RANK expected"
    return isinstance(error, ValueError | RuntimeError) and any(each in str(error) for each in words)


def _hint(error: BaseException) -> str:
    if isinstance(error, ImportError) and str(error.name).partition(".")[0] == "apex":
        return ". context.configure_apex_amp needs no Apex, so remove the import. (PyPI's apex is another project.)"
    if isinstance(error, AttributeError) and "'torch' has no attribute 'xla'" in str(error):
        return ". On XLA, use torch_xla.utils.checkpoint in place of torch.utils.checkpoint."
    if isinstance(error, AttributeError) and error.name == "_core":
        return ". For the Core API inside a trial, call determined.core.init()."
    if isinstance(error, FileNotFoundError) and str(error.filename).startswith(".."):
        return ". A trial runs in a copy of its folder, so a path that leads out of it must be absolute."
    if lacks_a_process_group(error):
        return " On one slot there is a process group only if runtime.backend is set. Set it to ddp."
    if isinstance(error, RuntimeError) and "mixed torch.Tensor and DTensor" in str(error):
        return (
            " A sharded model has its whole weights only while it is called as model(...). For another method, "
            "use torch.distributed.fsdp.register_fsdp_forward_method, or choose runtime.backend: zero."
        )
    if isinstance(error, RuntimeError) and "mark a variable ready only once" in str(error):
        return " Activation checkpointing that begins in mid-training needs use_reentrant=False."
    return ""


def users_traceback(error: BaseException) -> str:
    """Return the traceback from the trial's first frame on. Our own errors have none, unless its code met them."""
    summary = traceback.TracebackException.from_exception(error)
    theirs = [i for i, frame in enumerate(summary.stack) if not frame.filename.startswith(_FRAMEWORK_PATHS)]
    is_ours = isinstance(error, HarnessError | TrialError | InvalidHP)
    if isinstance(error, HarnessError | InvalidHP) or (is_ours and not theirs):
        # A failed save may have come on top of the trial's own exception.
        hidden = error.__context__
        return users_traceback(hidden) if hidden is not None and not error.__suppress_context__ else ""
    if theirs or isinstance(error, SyntaxError):
        del summary.stack[: theirs[0] if theirs else None]
    return "".join(summary.format())
