"""Recordings in, and models in and out. The readers of recordings do not import JAX.

The three folders are independent, so start with the one that you need:

- `responses/` reads recorded responses: tables, EEG and electrophysiology.
- `events/` reads the recordings of event cameras.
- `models/` saves and loads a model with its state.

`filters.py` describes and runs the filters that a response went through. `contents.py` says what
any file holds. `reading.py` and `npy.py` have the checks and the errors that the readers share.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # pyright: ignore[reportUnsupportedDunderAll]
