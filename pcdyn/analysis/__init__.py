"""Measures of models and of their runs: modes, decoding, tuning, fields and spectra.

The files fall into three groups, each listed in the order in which to read it.

- A model near an equilibrium. `linear` linearises it, and `poles` finds the poles of the result,
  with or without delays. `modal` turns those into damping ratios, and `response` gives the
  frequency response and the spectrum of noise.
- Spike counts. `trials` checks them, `tuning` and `decoding` measure what they say about a
  stimulus, and `thinning` deletes spikes at random as a control. `spike_times` finds spikes in a
  potential, and scores a prediction of them.
- Runs. `spectra` measures power, `field` makes a laminar field proxy, and `solvers` compares the
  error and the cost of solvers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # pyright: ignore[reportUnsupportedDunderAll]
