"""Experiments as declarations, and the runner that repeats them over seeds.

Read the files in this order:

1. `study.py`: what a study declares, with its measures and criteria.
2. `runner.py`: `run`, which runs each study on each seed, here or on workers.
3. `store.py` keeps finished runs on disk, under the hash that `fingerprint.py` computes.
4. `results.py`: what `run` returns. `measures.py` averages the runs, `verdicts.py` judges the
   criteria, and `formatting.py` turns their numbers into text.
5. `catalogue.py` lists the built-in studies, which are in `protocols/`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # pyright: ignore[reportUnsupportedDunderAll]
