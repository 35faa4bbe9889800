"""Checks a document against the models, and words every finding for the person who wrote it."""

import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from harness.config.experiment import ExperimentConfig
from harness.config.placeholders import check_placeholders
from harness.config.problems import ConfigError, Finding, KeyPath, dotted, shortened
from harness.config.searcher_checks import check_searcher
from harness.config.secrets import SECRET_KEYS, may_hold_a_secret
from harness.config.sections.base import section_of, whole_number
from harness.config.sections.entrypoint import check_entrypoint, parse_entrypoint
from harness.config.sections.hyperparameters import KINDS, leaves
from harness.config.sections.length import LENGTH_PATHS, Length
from harness.config.yaml.reader import Document
from harness.config.yaml.scalars import plain_scalar
from harness.errors import nearest
from harness.text import HIDDEN

_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text",
    "string_too_short": "text that is not empty",
    "list_type": "a list",
    "too_short": "at least one item",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "literal_error": "{expected}",
}
_EXAMPLES = {
    "entrypoint": "entrypoint: model_def:MyTrial",
    "searcher": "searcher: {name: single, metric: loss, max_length: {batches: 1000}}",
    "searcher.name": "name: single",
    "searcher.metric": "metric: validation_loss",
}
_MOVED_TO_OPTIMIZATIONS = ("aggregation_frequency", "gradient_compression", "grad_updates_size_file")


def validate(document: Document) -> ExperimentConfig:
    """Return the config, or raise a ConfigError that lists everything that is wrong."""
    raw = document.value
    if not isinstance(raw, dict):
        document.add_problem((), f"expected a mapping with `entrypoint` and `searcher`, got {_format_value(raw)}.")
        raise ConfigError(document.problems)
    findings = [*_check(ExperimentConfig, raw, ()), *_check_hyperparameters(raw)]
    if "ignored" in raw:  # a field of the model, but no key of the file
        findings.append((("ignored",), _unknown_key(ExperimentConfig, ("ignored",), None)))
    findings += [*_check_batch_size(raw), *_check_against_slots(raw)]
    if _is_a_command(raw):
        findings += check_placeholders(raw["entrypoint"], section_of(raw, "hyperparameters"))
    # A searcher's key is not also missing if a hint already gives it as the right spelling of another.
    hints = " ".join(message for _, message in findings if message.startswith("unknown key"))
    of_searcher = check_searcher(raw, _is_a_command(raw))
    findings += [(path, message) for path, message in of_searcher if f"{path[-1]}`" not in hints]
    for path, message in findings:
        document.add_problem(path, message)
    if document.problems:
        raise ConfigError(document.problems)
    return ExperimentConfig.model_validate(raw | {"ignored": document.ignored})


def _is_a_command(raw: dict[str, Any]) -> bool:
    try:
        check_entrypoint(raw.get("entrypoint"))
    except ValueError:
        return False
    return parse_entrypoint(raw["entrypoint"]).is_a_command


def _check(model: type[BaseModel], raw: Any, prefix: KeyPath) -> Iterator[Finding]:
    try:
        model.model_validate(raw)
        return
    except ValidationError as error:
        details = [(_path_of(detail), detail) for detail in error.errors()]
    meant = {path: _meant_key(model, path) for path, detail in details if detail["type"] == "extra_forbidden"}
    for path, detail in details:
        key, colon, _ = str(path[-1] if path else "").partition(":")
        if path in meant and colon and (may_hold_a_secret(f"{key}:") or key in _keys_at(model, path[:-1])):
            yield (*prefix, *path[:-1]), f"`{key}:` needs a space after its colon."
        elif path in meant and "environment_variables" in path and "=" in str(path[-1]):
            yield (*prefix, *path[:-1]), "expected a list of NAME=value, as in [NCCL_DEBUG=INFO]."
        elif path in meant and len(path) == 1 and path[0] in section_of(raw, "hyperparameters"):
            yield (*prefix, *path), f"unknown key. Did you mean `hyperparameters.{shortened(key)}`?"
        elif path in meant:
            yield (*prefix, *path), _unknown_key(model, path, meant[path])
        elif detail["type"] != "value_error" and (expected := _form_of_a_secret(path)):
            yield (*prefix, *path), expected
        elif detail["type"] != "missing":
            yield (*prefix, *path), _wrong_value(detail, _section_at(model, path))
        elif path not in meant.values():  # a misspelt key is one mistake, not two
            example = _EXAMPLES.get(dotted((*prefix, *path)))
            yield (*prefix, *path), f"is required. Add it{f', as in `{example}`' if example else ''}."


def _form_of_a_secret(path: KeyPath) -> str | None:
    """Return what is expected at a key whose value may be a secret, and so must not be quoted."""
    if path == ("notify",):
        return "expected `webhook: ADDRESS` or `command: LINE` under it."
    if path in (("notify", "webhook"), ("notify", "command")) or (path and path[-1] in SECRET_KEYS):
        return "expected text. Put it in quotes."
    return "expected a list of NAME=value, as in [NCCL_DEBUG=INFO]." if "environment_variables" in path else None


def _path_of(detail: ErrorDetails) -> KeyPath:
    return tuple(step for step in detail["loc"] if step not in ("<list>", "<mapping>", "<number>"))


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _section_at(model: type[BaseModel] | None, path: KeyPath) -> type[BaseModel] | None:
    for step in path:
        field = model.model_fields.get(str(step)) if model else None
        model = _section_in(field.annotation) if field else None
    return model


def _keys_at(model: type[BaseModel], path: KeyPath) -> list[str]:
    section = _section_at(model, path)
    return [key for key in section.model_fields if key != "ignored"] if section else []


def _all_keys(model: type[BaseModel], path: KeyPath = ()) -> Iterator[KeyPath]:
    for key in _keys_at(model, path):
        yield (*path, key)
        yield from _all_keys(model, (*path, key))


def _meant_key(model: type[BaseModel], path: KeyPath) -> KeyPath | None:
    """Return the same key in its right section, or else a similar key in this one."""
    elsewhere = [known for known in _all_keys(model) if known[-1] == path[-1]]
    if len(elsewhere) == 1:
        return elsewhere[0]
    similar = nearest(str(path[-1]), _keys_at(model, path[:-1]))
    return (*path[:-1], similar) if similar else None


def _unknown_key(model: type[BaseModel], path: KeyPath, meant: KeyPath | None) -> str:
    if meant and meant[:-1] != path[:-1]:
        return f"unknown key here. It belongs at `{dotted(meant)}`; check the indentation."
    if meant:
        return f"unknown key. Did you mean `{meant[-1]}`?"
    if path[:-1] == ("environment", "environment_variables"):
        return f"unknown key. Variables are a list, so write `- {shortened(str(path[-1]))}=value`."
    keys = _keys_at(model, path[:-1])
    own = " A setting of your own goes under `hyperparameters` or `data`." if model is ExperimentConfig else ""
    return f"unknown key. The nearest valid one is `{nearest(str(path[-1]), keys, cutoff=0)}`.{own}"


def _wrong_value(detail: ErrorDetails, section: type[BaseModel] | None) -> str:
    kind, value, context = detail["type"], detail["input"], detail.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if section is Length and "<number>" not in detail["loc"]:
        count = value if type(value) is int else 100
        return f"expected a unit, as in {{batches: {count}}} or {{epochs: {count}}}, got {_format_value(value)}."
    if kind not in _EXPECTED:
        return f"{detail['msg']}, got {_format_value(value)}."
    message = f"expected {_EXPECTED[kind].format(**context)}, got {_format_value(value)}."
    if kind == "string_type" and isinstance(value, int | float):
        return f"{message} Put it in quotes."
    if kind in ("int_type", "float_type", "bool_type") and isinstance(value, str) and plain_scalar(value) != value:
        return f"{message} Remove the quotes."
    if kind == "literal_error" and (meant := nearest(str(value), context["expected"].split("'")[1::2])):
        return f"{message} Did you mean `{meant}`?"
    return message


def _check_hyperparameters(raw: dict[str, Any]) -> Iterator[Finding]:
    section = section_of(raw, "hyperparameters")
    for key in _MOVED_TO_OPTIMIZATIONS:
        if key in section:
            fix = f"Move it to `optimizations.{key}`, or rename it if it is the trial's own."
            yield ("hyperparameters", key), f"the runtime does not read it here. {fix}"
    for path, leaf in leaves(section, ("hyperparameters",)):
        if not isinstance(leaf, dict):
            continue
        if str(leaf["type"]) in KINDS:
            yield from _check(KINDS[leaf["type"]], leaf, path)
            continue
        meant = nearest(str(leaf["type"]), KINDS)
        fix = f"Did you mean `{meant}`?" if meant else "For a `type` of your own, write {type: const, val: {...}}."
        yield (*path, "type"), f"expected one of {', '.join(KINDS)}, got {_format_value(leaf['type'])}. {fix}"


def _check_batch_size(raw: dict[str, Any]) -> Iterator[Finding]:
    path = ("hyperparameters", "global_batch_size")
    size = _value_at(raw, path)
    if size is None:
        yield from _check_no_records_are_counted(raw)
        return
    candidates = [size]
    if isinstance(size, dict) and "type" in size:
        candidates = [size[key] for key in ("val", "minval") if key in size and size["type"] != "log"]
        if isinstance(size.get("vals"), list):
            candidates += size["vals"]
        if size["type"] in ("double", "log"):
            yield ((*path, "type"), f"a batch size is whole, so it cannot be {size['type']}. Use int or categorical.")
    for candidate in map(whole_number, candidates):
        if type(candidate) is not int or candidate < 1:
            yield path, f"expected a whole number of at least 1, got {_format_value(candidate)}."
        elif candidate < (ranks := _ranks(raw)):
            yield path, f"{candidate} records cannot be shared among {ranks} slots. Raise it, or use fewer slots."


def _check_no_records_are_counted(raw: dict[str, Any]) -> Iterator[Finding]:
    if _is_a_command(raw):  # a command may count its own
        return
    message = "counting records needs `hyperparameters.global_batch_size`. Add it, or count batches."
    for length in LENGTH_PATHS:
        if _value_at(raw, (*length, "records")):
            yield (*length, "records"), message
    if _value_at(raw, ("searcher", "time_metric")) == "records":
        yield ("searcher", "time_metric"), message


def _check_against_slots(raw: dict[str, Any]) -> Iterator[Finding]:
    """Check the keys that have to agree with `resources.slots_per_trial`."""
    ranks = _ranks(raw)
    path = ("checkpoint_storage", "save_on_rank")
    if (rank := _count_at(raw, path)) >= ranks:
        yield path, f"there is no rank {rank}, since the trial has {ranks}. Choose one from 0 to {ranks - 1}."
    if _value_at(raw, ("runtime", "backend")) == "xla_spmd" and ranks > 1:
        fix = f"Set it to 1, and give runtime.mesh the devices, as in {{data: {ranks}}}."
        yield ("resources", "slots_per_trial"), f"under xla_spmd one process drives all devices, not {ranks}. {fix}"
    path = ("resources", "max_slots")
    if 0 < (most := _count_at(raw, path)) < ranks:
        yield path, f"{most} is too few for one trial, which takes {ranks}. Raise it."
    path = ("slurm", "slots_per_node")
    if 0 < (each := _count_at(raw, path)) < ranks:
        if ranks % each:
            yield path, f"{ranks} slots cannot be shared out {each} to a node. Choose a number that divides them."
        elif _value_at(raw, ("resources", "is_single_node")) is True:
            yield path, f"is_single_node asks for all {ranks} slots on one node. Remove one of the two."


def _ranks(raw: dict[str, Any]) -> int:
    return max(_count_at(raw, ("resources", "slots_per_trial")), 1)


def _count_at(raw: dict[str, Any], path: KeyPath) -> int:
    """Return the whole number at `path`, or 0 if there is none."""
    count = whole_number(_value_at(raw, path))
    return count if type(count) is int else 0


def _value_at(raw: Any, path: KeyPath) -> Any:
    for step in path:
        raw = raw.get(step) if isinstance(raw, dict) else None
    return raw


def _format_value(value: Any) -> str:
    if value is None:
        return "nothing"
    text = json.dumps(value, ensure_ascii=False)
    return HIDDEN if may_hold_a_secret(text) else shortened(text)
