"""The experiment file's JSON Schema, for editors."""

from typing import Any

from harness.config.experiment import ExperimentConfig
from harness.config.sections.hyperparameters import KINDS


def experiment_schema() -> dict[str, Any]:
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
