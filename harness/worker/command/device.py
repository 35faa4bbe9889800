"""Names a command's device, and keeps a script from falling back to the CPU when torch cannot use its GPU."""

import contextlib
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor

from harness.protocol.attempt_folder import AttemptFolder
from harness.protocol.spec import AttemptSpec
from harness.protocol.supervision.rank_folder import RankEnding
from harness.protocol.worker_variables import torch_lacks_the_gpu
from harness.snapshots.mentions import imports_in, text_of
from harness.system.libraries import BUILT_ON_TORCH

# These programs come from the experiment's own Python environment. Any other may bring a torch of its own.
_OF_THIS_PYTHON = re.compile(r"(^|[\s;&|(])(python3?|torchrun|accelerate|deepspeed)\s")
_OF_ANOTHER = re.compile(r"\b(activate|run|exec)\s.*\bpython")


def check_device(folder: AttemptFolder, spec: AttemptSpec) -> RankEnding | None:
    """Note the device in the log. Return the attempt's ending if its script would miss its GPU."""
    if not spec.on_gpu:
        folder.note("Running on the CPU.")
        return None
    if _uses_this_torch(spec):
        # A fork tries it, since the script may be forked from this process, and CUDA does not survive that.
        with contextlib.suppress(Exception), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            if fault := fork.submit(_fault_with_the_gpu).result():
                return RankEnding("broken", fault)
    folder.note(f"Running on GPU {os.environ.get('CUDA_VISIBLE_DEVICES', 0)}.")
    return None


def _fault_with_the_gpu() -> str | None:
    import torch

    try:
        torch.zeros(1, device="cuda").add(1).item()
    except Exception as error:
        return torch_lacks_the_gpu(torch.__version__, str(error).strip().splitlines()[0])
    return None


def _uses_this_torch(spec: AttemptSpec) -> bool:
    entrypoint = spec.config.entrypoint
    line = entrypoint if isinstance(entrypoint, str) else " ".join(entrypoint)
    if spec.snapshot is None or not _OF_THIS_PYTHON.search(line) or _OF_ANOTHER.search(line):
        return False
    sources = (file for file in spec.snapshot.rglob("*.py") if file.is_file())
    return any(not BUILT_ON_TORCH.isdisjoint(imports_in(text_of(file))) for file in sources)
