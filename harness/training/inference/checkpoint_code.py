"""Imports a checkpoint's code, apart from the caller's own."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


@contextlib.contextmanager
def importing_from(folder: Path, for_later_imports: bool = True) -> Iterator[None]:
    """Import from `folder` in isolation: two checkpoints, or the caller, may each have a `model_def`."""
    provided = {path.stem for path in folder.glob("*.py")}
    packages = [entry for entry in folder.iterdir() if not entry.is_symlink() and any(entry.glob("*.py"))]
    # A folder without __init__.py never shadows an installed package, so that package stays loaded.
    provided |= {p.name for p in packages if (p / "__init__.py").exists() or _is_no_installed_package(p.name)}
    provided -= {"harness", "trial_api", "determined", "__main__"}

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in provided}

    callers = take_out()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if for_later_imports:  # such as those inside the trial's methods
            sys.path.append(str(folder))
        take_out()
        sys.modules.update(callers)


def _is_no_installed_package(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is None or spec.origin is None
