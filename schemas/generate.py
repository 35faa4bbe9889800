"""Writes the JSON Schemas in this folder from the models: `make schemas`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint.manifest import Manifest
from harness.config.schema import experiment_schema

SCHEMAS: dict[str, Callable[[], dict[str, Any]]] = {
    "experiment.schema.json": experiment_schema,
    "manifest.schema.json": Manifest.model_json_schema,
}

if __name__ == "__main__":
    for name, build in SCHEMAS.items():
        Path(__file__).with_name(name).write_text(json.dumps(build(), indent=2) + "\n")
