"""Differentiable predictive-coding dynamics.

The public names are listed in ``__init__.pyi``. Each is imported on first use, so that
``import pcdyn`` is instant and loads only what a program needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # pyright: ignore[reportUnsupportedDunderAll]
