"""How a program times something, and hands the result to its part of the benchmark."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def note(name: str, value: Any) -> None:
    """Add a value to the working folder's notes, on rank 0."""
    if os.environ.get("RANK", "0") == "0":
        with Path("notes.jsonl").open("a") as file:
            file.write(json.dumps([name, value]) + "\n")


def timed(function: Callable[..., object], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began
