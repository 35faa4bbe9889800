"""Determined's callback for the Trainer of transformers."""

from harness.integrations.trainers.transformers.det_callback import DetCallback

from . import _absent

__all__ = ["DetCallback"]
__getattr__ = _absent.in_module(__name__)
