"""Finds the imports that a script opens with, which a warm process can make on its behalf."""

import ast
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.protocol.spec import AttemptSpec
from harness.system.libraries import BUILT_ON_TORCH

# Importing these does the same in any folder and for any trial, and leaves nothing that a fork would lose.
_LIBRARIES = {*BUILT_ON_TORCH, "numpy", "scipy", "pandas", "sklearn", "matplotlib", "datasets", "PIL", "tqdm", "yaml"}
_WITHOUT_EFFECT = {*sys.stdlib_module_names, "harness", "trial_api", "determined"}
_MORE_THAN_ONE_COMMAND = re.compile(r"[;&|<>()`]|(?<!\\)\n")


def opening_imports(spec: AttemptSpec, environment: Mapping[str, str]) -> list[str]:
    """Return the statements for the warm process of a command. There are none unless they bring in torch."""
    search_path = map(Path, environment["PYTHONPATH"].split(os.pathsep))
    if spec.snapshot is None or any(not each.is_absolute() or each.is_relative_to(spec.code) for each in search_path):
        return []
    try:
        script = _script_of(spec.config.entrypoint)
        found = list(_imports_of_libraries(ast.parse((spec.snapshot / script).read_bytes()))) if script else []
    except (OSError, SyntaxError, ValueError, RecursionError):  # The shell or Python will say what is wrong.
        return []
    return [statement for _, statement in found] if any(name in BUILT_ON_TORCH for name, _ in found) else []


def _script_of(entrypoint: str | list[str]) -> str | None:
    """Return the script of an entrypoint that does nothing but run it."""
    if isinstance(entrypoint, str) and _MORE_THAN_ONE_COMMAND.search(entrypoint.strip()):
        return None
    match shlex.split(entrypoint) if isinstance(entrypoint, str) else entrypoint:
        case ["python" | "python3", "-u", script, *_] | ["python" | "python3", script, *_]:
            return script if re.fullmatch(r"[\w./][\w./-]*\.py", script) else None
    return None


def _imports_of_libraries(module: ast.Module) -> Iterator[tuple[str, str]]:
    """Yield each library with its statement, up to the first line that could change what a later import does."""
    for node in module.body[ast.get_docstring(module) is not None :]:
        match node:
            case ast.Import(names):
                imports = [(each.name, f"import {each.name}") for each in names]
            case ast.ImportFrom(str(source), names, 0):
                imports = [(source, f"from {source} import {', '.join(each.name for each in names)}")]
            case _:
                return
        for name, statement in imports:
            if (package := name.partition(".")[0]) in _LIBRARIES:
                yield package, statement
            elif package not in _WITHOUT_EFFECT:
                return
