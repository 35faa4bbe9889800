"""Whether an optional library is installed. It is not imported, which would take seconds."""

import importlib.util
import sys

from harness.errors import InputError

BUILT_ON_TORCH = {
    *("torch", "torchvision", "torchaudio", "torchmetrics", "timm"),
    *("transformers", "accelerate", "peft", "lightning", "pytorch_lightning"),
}


def check_installed(name: str, user: str) -> None:
    if importlib.util.find_spec(name) is None:
        fix = f"Install it with: pip install {name}"
        raise InputError(f"{user} needs {name}, which {sys.executable} does not have. {fix}")
