"""Turns an exception into what the user reads and what the scheduler does next."""

import contextlib
import importlib
import traceback
from pathlib import Path

import torch

import harness
import trial_api
from harness.checkpoint.errors import CheckpointError
from harness.errors import HarnessError
from harness.protocol.exits import tells_of_a_lost_peer
from harness.protocol.rank_folder import RankEnding
from trial_api import InvalidHP, TrialError

_FRAMEWORK_PATHS = (
    "<frozen ",
    contextlib.__file__,
    *(f"{Path(package.__file__ or '').parent}/" for package in (harness, trial_api, torch, importlib)),
)
_ALWAYS_REPEAT = (SyntaxError, ImportError, NameError, TrialError, CheckpointError)
# Later on, these may come from one bad read of the data.
_REPEAT_WHILE_BUILDING = (AttributeError, TypeError)


def ending_for(error: BaseException, has_started: bool) -> RankEnding:
    if isinstance(error, InvalidHP):
        return RankEnding("invalid", str(error), users_traceback(error))
    repeats = isinstance(error, _ALWAYS_REPEAT) or (not has_started and isinstance(error, _REPEAT_WHILE_BUILDING))
    if isinstance(error, HarnessError | TrialError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}".removesuffix(": ") + _hint(error)
    lost_a_peer = isinstance(error, RuntimeError | HarnessError) and tells_of_a_lost_peer(message)
    return RankEnding("broken" if repeats else "failed", message, users_traceback(error), lost_a_peer)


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
