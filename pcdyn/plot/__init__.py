"""Plots that take matplotlib axes, or make their own, and return them.

Read `style.py` first, for the colours and the helpers that all plots share. These stand alone:

- `responses.py`: a hierarchy's run over time.
- `spikes.py`: rasters, rate histograms and tuning curves.
- `synapses.py`: weights over time, and learned kernels.
- `fields.py`: field potentials and their spectra.
- `estimates.py`: fitted curves, and estimates with their intervals.
- `predictions.py`: a fit and its band over the data, on a grid from `grids.py`.
- `posteriors.py`: posterior draws, alone and in pairs, on such a grid.
- `seeds.py`: a value for each seed in each condition.

`graph` takes three steps. `diagrams.py` says which nodes and arrows a model has, `layout.py` places
them, and `graphs.py` draws them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # pyright: ignore[reportUnsupportedDunderAll]
