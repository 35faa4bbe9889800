"""The state as a dict in Determined's shape, which is what checkpoint hooks see and edit."""

from collections.abc import Callable, Mapping
from typing import Any

from harness.checkpoint.state.optimizers import has_torchs_shape, parameter_keys, rekeyed

EXTRAS = "extras"  # the part that holds the keys which hooks or other savers have added
AMP_STATE = "amp_state"  # Apex's loss scales, which the scaler's part holds
LIST_KEYS = {
    "models": "models_state_dict",
    "optimizers": "optimizers_state_dict",
    "lr_schedulers": "lr_schedulers_state_dict",
}
_SINGLE_KEYS = {"rng": "rng_state", "scaler": "scaler_state_dict"}


def view_of_parts(parts: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the view, with optimizers keyed by position, and the parts that it has no place for."""
    hidden = dict(parts)
    view: dict[str, Any] = dict(hidden.pop(EXTRAS, {}))
    for kind, key in LIST_KEYS.items():
        view[key] = list(_pop_kind(hidden, kind).values())
    view[LIST_KEYS["optimizers"]] = [
        rekeyed(each, range(len(parameter_keys(each)))) if has_torchs_shape(each) else each
        for each in view[LIST_KEYS["optimizers"]]
    ]
    view["callbacks"] = _pop_kind(hidden, "callbacks")
    view |= {key: hidden.pop(name) for name, key in _SINGLE_KEYS.items() if name in hidden}
    if AMP_STATE in view.get(_SINGLE_KEYS["scaler"], ()):
        view[AMP_STATE] = view[_SINGLE_KEYS["scaler"]][AMP_STATE]
    return view, hidden


def parts_of_view(view: Mapping[str, Any]) -> dict[str, Any]:
    rest = dict(view)
    parts = {
        f"{kind}/{i}": value for kind, key in LIST_KEYS.items() for i, value in enumerate(rest.pop(key, None) or ())
    }
    if isinstance(rest.get("callbacks"), Mapping):
        parts |= {f"callbacks/{name}": value for name, value in rest.pop("callbacks").items()}
    singles = {name: rest.pop(key, None) for name, key in _SINGLE_KEYS.items()}
    parts |= {name: value for name, value in singles.items() if value is not None}
    if rest.get(AMP_STATE) and isinstance(parts.get("scaler"), Mapping):
        parts["scaler"] = {**parts["scaler"], AMP_STATE: rest.pop(AMP_STATE)}
    return parts | {EXTRAS: rest} if rest else parts


def edit_through_hook_view(parts: Mapping[str, Any], hooks: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
    view, hidden = view_of_parts(parts)
    hooks(view)
    edited = parts_of_view(view)
    for name in edited.keys() & parts.keys():
        if name.startswith("optimizers/") and has_torchs_shape(parts[name]) and has_torchs_shape(edited[name]):
            names = parameter_keys(parts[name])
            if len(parameter_keys(edited[name])) == len(names):
                edited[name] = rekeyed(edited[name], names)
    return edited | hidden


def _pop_kind(parts: dict[str, Any], kind: str) -> dict[str, Any]:
    prefix = f"{kind}/"
    return {name.removeprefix(prefix): parts.pop(name) for name in list(parts) if name.startswith(prefix)}
