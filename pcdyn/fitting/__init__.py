"""Fitting models to data. `fit.py` is the entry point, and `result.py` is what it returns.

Read the rest in this order:

- The user's arguments: `conditions`, `long_table`, `design`, `free`, `readout` and `priors`.
  `experiment` makes a `problem` of them.
- A model's response: `family` builds the model from the free values, and an `evaluator` computes
  its response, by `solver` or by `poles`. `recorder` passes that through the filters, and `signals`
  sets it beside the data, with a readout's weights from `projection`.
- What is minimised: an `objective`, which is `least_squares`, a `loss`, or a `posterior` over a
  `likelihood`. `noise` models the residuals, and `spectral` a model's own fluctuations. `spikes`
  imposes a cell's spike times, and scores them.
- How: `descent` or `gradient_descent` in `coordinates`, from many starts in `search`. `estimation`
  has the stages of a whole fit.
- What follows from the estimate: `intervals`, `profile`, `prediction`, `band` and `sampling`.
  `selection` compares fits.

`classifier` stands apart. It is a scikit-learn estimator that trains a hierarchy.
"""
