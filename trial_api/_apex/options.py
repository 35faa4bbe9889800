"""What each of Apex's opt levels means, and the arguments that override it."""

import math
from typing import Any

import torch

from trial_api._errors import TrialError

_PROPERTIES = ("cast_model_type", "patch_torch_functions", "keep_batchnorm_fp32", "master_weights", "loss_scale")
_LEVELS = {
    "O0": (torch.float32, False, False, False, 1.0),
    "O1": (None, True, False, False, "dynamic"),
    "O2": (torch.float16, False, True, True, "dynamic"),
    "O3": (torch.float16, False, False, False, 1.0),
}


class ApexOptions:
    def __init__(
        self,
        opt_level: str,
        overrides: dict[str, Any],
        cast_model_outputs: torch.dtype | None,
        num_losses: int,
        bounds: tuple[float | None, float],
        verbosity: int,
    ) -> None:
        if opt_level not in _LEVELS:
            raise TrialError(f"opt_level is {opt_level!r}. Choose O0, O1, O2 or O3, each with the letter O.")
        given = {name: value for name, value in overrides.items() if value is not None}
        _check_suits_level(opt_level, given)
        if type(num_losses) is not int or num_losses < 1:
            raise TrialError(f"num_losses is {num_losses!r}. Give a whole number of at least 1.")
        low = None if bounds[0] is None else _scale("min_loss_scale", bounds[0])
        high = _scale("max_loss_scale", bounds[1])
        if low is not None and low > high:
            raise TrialError(f"min_loss_scale {low} is above max_loss_scale {high}. Swap them.")
        values: dict[str, Any] = dict(zip(_PROPERTIES, _LEVELS[opt_level], strict=True)) | given
        self.opt_level = opt_level
        self.overrides = given
        self.cast_model_type: torch.dtype | None = values["cast_model_type"] or None
        self.autocasts = bool(values["patch_torch_functions"])
        self.keeps_batchnorm_fp32 = values["keep_batchnorm_fp32"] in (True, "True")
        self.has_master_weights = bool(values["master_weights"])
        self.static_scale = None if values["loss_scale"] == "dynamic" else _scale("loss_scale", values["loss_scale"])
        self.cast_model_outputs = cast_model_outputs
        self.num_losses = num_losses
        self.min_loss_scale = low
        self.max_loss_scale = high
        self.verbosity = verbosity


def _check_suits_level(opt_level: str, given: dict[str, Any]) -> None:
    if given.get("keep_batchnorm_fp32", True) not in (True, False, "True", "False"):
        raise TrialError(f"keep_batchnorm_fp32 is {given['keep_batchnorm_fp32']!r}. Give True or False.")
    if not isinstance(given.get("cast_model_type") or torch.float32, torch.dtype):
        raise TrialError(f"cast_model_type is {given['cast_model_type']!r}. Give a dtype, such as torch.float16.")
    if opt_level != "O1" and given.get("patch_torch_functions"):
        raise TrialError(f"patch_torch_functions=True cannot be used with {opt_level}. Choose O1.")
    for name in ("cast_model_type", "keep_batchnorm_fp32", "master_weights"):
        if opt_level == "O1" and given.get(name, False) not in (False, torch.float32):
            raise TrialError(f"{name}={given[name]} cannot be used with O1, whose weights stay fp32. Choose O2.")


def _scale(name: str, value: Any) -> float:
    try:
        scale = float(value)
    except (TypeError, ValueError):
        scale = math.nan
    if not 0 < scale < math.inf:
        other = ' or "dynamic"' if name == "loss_scale" else ""
        raise TrialError(f"{name} is {value!r}. Give a positive number{other}.")
    return scale
