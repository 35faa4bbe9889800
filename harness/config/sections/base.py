"""What all sections of the experiment file have in common."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def whole_number(value: Any) -> Any:
    """Return a float such as `1e4` as an integer, and any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def section_of(raw: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a section of a config that has not been validated, or an empty dict if it is not a mapping."""
    return raw[key] if isinstance(raw.get(key), dict) else {}


LARGEST_COUNT = 2**53  # exact in JSON readers and within SQLite's integers
Count = Annotated[int, Field(ge=0, le=LARGEST_COUNT), BeforeValidator(whole_number)]
PositiveCount = Annotated[int, Field(ge=1, le=LARGEST_COUNT), BeforeValidator(whole_number)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        fields = cls.model_fields
        return {k: v for k, v in raw.items() if v is not None or k not in fields or fields[k].is_required()}
