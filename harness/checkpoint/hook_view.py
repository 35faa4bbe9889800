"""The state as checkpoint hooks see it: a dict in Determined's shape, whose edits count."""

from collections.abc import Callable, Mapping
from typing import Any

from harness.checkpoint.parts.optimizers import has_torchs_shape, parameter_keys, rekeyed

EXTRAS = "extras"  # the part that holds the keys which hooks have added

_LISTS = {
    "models": "models_state_dict",
    "optimizers": "optimizers_state_dict",
    "lr_schedulers": "lr_schedulers_state_dict",
}
_SINGLES = {"rng": "rng_state", "scaler": "scaler_state_dict"}


def edit_through_hook_view(state: Mapping[str, Any], hooks: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
    """`state` after `hooks` has had its Determined-shaped view."""
    hidden = dict(state)
    view: dict[str, Any] = dict(hidden.pop(EXTRAS, {}))
    for kind, key in _LISTS.items():
        view[key] = list(_take(hidden, kind).values())
    view["callbacks"] = _take(hidden, "callbacks")
    view |= {key: hidden.pop(name) for name, key in _SINGLES.items() if name in hidden}
    optimizers = view["optimizers_state_dict"]
    names = {index: parameter_keys(each) for index, each in enumerate(optimizers) if has_torchs_shape(each)}
    for index, keys in names.items():
        optimizers[index] = rekeyed(optimizers[index], range(len(keys)))

    hooks(view)

    edited = {f"{kind}/{i}": value for kind, key in _LISTS.items() for i, value in enumerate(view.pop(key, ()))}
    for index, keys in names.items():
        optimizer: Any = edited.get(f"optimizers/{index}")
        if has_torchs_shape(optimizer) and len(parameter_keys(optimizer)) == len(keys):
            edited[f"optimizers/{index}"] = rekeyed(optimizer, keys)
    edited |= {f"callbacks/{name}": value for name, value in view.pop("callbacks", {}).items()}
    edited |= {name: view.pop(key) for name, key in _SINGLES.items() if key in view}
    return edited | hidden | ({EXTRAS: view} if view else {})


def _take(state: dict[str, Any], kind: str) -> dict[str, Any]:
    prefix = f"{kind}/"
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
