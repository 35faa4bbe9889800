"""The errors for those of Determined's names that have nothing behind them here."""

import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from harness.config.sections.entrypoint import ABSENT_LAUNCHERS

_OWN_LOOP = "Write a PyTorchTrial, or keep your own loop and use determined.core."
_INSTEAD = {
    r"keras|estimator|tensorpack|tensorflow": f"Keras and TensorFlow are not supported. {_OWN_LOOP}",
    r"deepspeed|dsat": f"DeepSpeed is not supported. {ABSENT_LAUNCHERS['deepspeed']}",
    r"lightning": "A script with Lightning's own Trainer needs no adapter. Submit it as it is.",
    r"pytorch\.experimental": "There is no batch inference. Use load_trial_from_checkpoint_path in a script.",
    r"(\b|_)models?(\b|_)|\.Model": "There is no model registry. Use get_checkpoint with a checkpoint's uuid.",
    r"(?i)user|whoami|workspace|project|oauth|pool": "There is one user and one home. Use labels to group experiments.",
    r"core_v2|unmanaged": "Unmanaged trials are not supported. Submit the script with `harness run`.",
    r"searcher": "Custom searchers are gone. Use tpe or adaptive_asha, or create experiments with harness.client.",
    r"test_one_batch": "Use `harness experiment create --test`, or Trainer.fit(test_mode=True).",
}


def _message(name: str) -> tuple[str, bool]:
    instead = next((text for pattern, text in _INSTEAD.items() if re.search(pattern, name)), None)
    fallback = "docs/reference/determined.md lists the names that it has."
    return f"trial-harness does not provide {name}. {instead or fallback}", instead is not None


def error_for(owner: str, name: str) -> Exception:
    """Return the error for an absent name. A known one gets an ImportError, whose message `from ... import` keeps."""
    message, is_known = _message(f"{owner}.{name}")
    return ImportError(message) if is_known and not name.startswith("_") else AttributeError(message)


def in_module(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for the module that explains each absent name."""

    def refuse(name: str) -> NoReturn:
        raise error_for(module, name)

    return refuse


class _LastFinder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name.startswith("determined."):
            raise ImportError(_message(name)[0], name=name)


sys.meta_path.append(_LastFinder)
