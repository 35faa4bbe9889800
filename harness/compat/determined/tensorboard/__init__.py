"""The part of `determined.tensorboard` that trials use."""

from .. import _absent

__getattr__ = _absent.in_module(__name__)
