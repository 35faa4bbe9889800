"""What an `entrypoint` asks for: a trial class or a command, perhaps under one of Determined's launchers."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

_CLASS = r"\w+(\.\w+)*:\w+"
_LAUNCHERS = "determined.launch."
ABSENT_LAUNCHERS = {
    "deepspeed": "For sharded training, use a PyTorchTrial with runtime.backend: zero or fsdp.",
    "tensorflow": "Trials here are PyTorch's. A loop of your own can use determined.core.",
}


@dataclass(frozen=True)
class Entrypoint:
    trial_class: str | None  # None for a command
    launcher: str | None = None
    only_on_several_slots: bool = False  # --autohorovod

    @property
    def is_a_command(self) -> bool:
        return self.trial_class is None


def _names_a_class(text: str) -> bool:
    return re.fullmatch(_CLASS, text) is not None


def check_entrypoint(entrypoint: object) -> object:
    if isinstance(entrypoint, list) and not all(isinstance(word, str) for word in entrypoint):
        raise ValueError("a command's words are text. Put its numbers in quotes, and each {{name}} too.")
    text = "".join(entrypoint) if isinstance(entrypoint, str | list) else ""
    if not text.strip() or "\0" in text:
        raise ValueError("expected module:Class or a command, as in model_def:MyTrial or python3 train.py.")
    if isinstance(entrypoint, str) and re.fullmatch(r"[^\s:]*:\s*\S*\s*", text):
        if _names_a_class(text) and ".py:" not in text:
            return text
        module, _, name = text.partition(":")
        guess = module.removesuffix(".py").replace("/", ".").strip(".") + ":" + name.strip()
        example = guess if _names_a_class(guess) else "model_def:MyTrial"
        raise ValueError(f"expected module:Class, got {entrypoint!r}. Write it like {example}.")
    return entrypoint


def parse_entrypoint(entrypoint: str | Sequence[str]) -> Entrypoint:
    """Parse an entrypoint. A launcher with only `--trial` counts as a class, whose ranks the worker starts itself."""
    words = _words(entrypoint)
    if len(words) == 1 and _names_a_class(words[0]):
        return Entrypoint(words[0])
    match words:
        case ["python" | "python3", "-m", module, *arguments] if module.startswith(_LAUNCHERS):
            rest = [word for word in arguments if word not in ("--", "--autohorovod")]
            trial = re.fullmatch(rf"--trial[ =]({_CLASS})", " ".join(rest))
            return Entrypoint(trial and trial[1], module.removeprefix(_LAUNCHERS), "--autohorovod" in arguments)
    return Entrypoint(None)


def title_of(entrypoint: str | Sequence[str]) -> str:
    """Return the name of the trial class or script, as the title of an experiment that has no name."""
    if trial_class := parse_entrypoint(entrypoint).trial_class:
        return trial_class.partition(":")[2]
    words = _words(entrypoint) or ["command"]
    return next((word for word in words if word.endswith((".py", ".sh"))), words[0])


def _words(entrypoint: str | Sequence[str]) -> list[str]:
    try:
        return shlex.split(entrypoint) if isinstance(entrypoint, str) else list(entrypoint)
    except ValueError:  # the shell will say what is wrong with it
        return []
