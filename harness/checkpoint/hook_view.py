"""The state as checkpoint hooks see it: a dict in Determined's shape, whose edits count."""

from collections.abc import Callable, Mapping
from typing import Any

from harness.checkpoint.parts.optimizers import parameter_keys, rekeyed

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
    names = [parameter_keys(optimizer) for optimizer in view["optimizers_state_dict"]]
    view["optimizers_state_dict"] = [
        rekeyed(optimizer, range(len(keys)))
        for optimizer, keys in zip(view["optimizers_state_dict"], names, strict=True)
    ]

    hooks(view)

    edited = {f"{kind}/{i}": value for kind, key in _LISTS.items() for i, value in enumerate(view.pop(key, ()))}
    for index, keys in enumerate(names):
        optimizer = edited.get(f"optimizers/{index}")
        if optimizer is not None and len(parameter_keys(optimizer)) == len(keys):
            edited[f"optimizers/{index}"] = rekeyed(optimizer, keys)
    edited |= {f"callbacks/{name}": value for name, value in view.pop("callbacks", {}).items()}
    edited |= {name: view.pop(key) for name, key in _SINGLES.items() if key in view}
    return edited | hidden | ({EXTRAS: view} if view else {})


def _take(state: dict[str, Any], kind: str) -> dict[str, Any]:
    prefix = f"{kind}/"
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
