"""Makes `import determined` give `harness/compat/determined`, even where the real package is installed."""

import os
from collections.abc import Mapping
from pathlib import Path

FOLDER = str(Path(__file__).with_name("compat"))


def with_determined(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with our `determined` package first on PYTHONPATH."""
    others = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", FOLDER)]
    return {**environment, "PYTHONPATH": os.pathsep.join([FOLDER, *others])}
