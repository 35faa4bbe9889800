"""Writes the JSON Schemas from the models, into this folder or the one that is given: `make schemas`."""

import json
import sys
from pathlib import Path
from typing import Any

from harness.checkpoint.format.manifest import Manifest
from harness.checkpoint.format.rank_index import RankIndex
from harness.config.sections.base import Section


def experiment_schema() -> dict[str, Any]:
    # This must be set before the sections are defined. Commands leave it off, since it reads the models' source.
    Section.model_config["use_attribute_docstrings"] = True
    from harness.config.experiment import ExperimentConfig
    from harness.config.sections.hyperparameters import KINDS

    schema = ExperimentConfig.model_json_schema()
    definitions = schema["$defs"]
    definitions["Length"] |= {"minProperties": 1, "maxProperties": 1}
    definitions |= {kind.__name__: kind.model_json_schema() for kind in KINDS.values()}
    any_hyperparameter = {"$ref": "#/$defs/Hyperparameter"}
    definitions["Hyperparameter"] = {
        "anyOf": [
            {"type": ["string", "number", "boolean", "array", "null"]},
            *({"$ref": f"#/$defs/{kind.__name__}"} for kind in KINDS.values()),
            {"type": "object", "not": {"required": ["type"]}, "additionalProperties": any_hyperparameter},
        ]
    }
    schema["properties"]["hyperparameters"]["additionalProperties"] = any_hyperparameter
    return schema


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    schemas = {
        "experiment": experiment_schema(),
        "manifest": Manifest.model_json_schema(),
        "rank-index": RankIndex.model_json_schema(),
    }
    for name, schema in schemas.items():
        (folder / f"{name}.schema.json").write_text(json.dumps(schema, indent=2) + "\n")
