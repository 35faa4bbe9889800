"""Writes the JSON Schemas from the models, into this folder or the one that is given: `make schemas`."""

import json
import sys
from pathlib import Path

from harness.config.sections.base import Section


def generate(folder: Path) -> None:
    # Before the sections are defined. They do without, since reading their source would slow every command.
    Section.model_config["use_attribute_docstrings"] = True
    from harness.checkpoint.format.manifest import Manifest
    from harness.config.schema import experiment_schema

    for name, schema in (("experiment", experiment_schema()), ("manifest", Manifest.model_json_schema())):
        (folder / f"{name}.schema.json").write_text(json.dumps(schema, indent=2) + "\n")


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
