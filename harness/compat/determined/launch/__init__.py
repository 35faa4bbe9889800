"""Determined's launchers, which an entrypoint runs with `python -m`."""

from .. import _absent

__getattr__ = _absent.in_module(__name__)
