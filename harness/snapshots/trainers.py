"""Tells from a command's sources whether it may train through a loop that the harness attaches to."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness.snapshots.mentions import imports_in, text_of

# Each library, with a word that a script which trains through it has.
_WORDS = {
    "transformers": "Trainer",
    "trl": "Trainer",
    "sentence_transformers": "Trainer",
    "lightning": "Trainer|LightningCLI",
    "pytorch_lightning": "Trainer|LightningCLI",
    "harness": "Loop",
}


def may_attach(sources: Iterable[Path], entrypoint: str | Sequence[str]) -> bool:
    """Look at the code folder's sources, and at any script that the entrypoint names by its absolute path."""
    words = entrypoint.split() if isinstance(entrypoint, str) else entrypoint
    named = (Path(word) for word in words if word.startswith("/") and word.endswith(".py"))
    texts = (text_of(file) for file in itertools.chain(named, sources) if file.is_file())
    return any(re.search(_WORDS[name], text) for text in texts for name in imports_in(text) & _WORDS.keys())
