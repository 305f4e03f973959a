"""Rate hierarchies, with and without inertia. Read the files in this order.

The model:

- `layers`: one layer's energy and motion, with `predictions` and `priors` as its parts.
- `generalised`: a layer that also holds the time derivatives of its state.
- `wiring`: which layer predicts what. `coordinates`: which of those derivatives meet.
- `hierarchy`: the free energy of all layers, and the equations that `simulate` solves.
- `error_signals` (delays and error neurons), `adaptation`, `attention` (a sigma that is an input)
  and `damping`: its further features.
- `coasting`: its motion under friction alone, which the solver for tiny masses needs.
- `wrappers`: layers with one thing changed, which let that one free energy serve every purpose.
- `networks`: dense predictions, and stacks of them.

Its use on data:

- `relaxation`: `relax`, which infers the states. Its machinery is in the folder `inference`.
- `learning`: `learn`, which trains the weights on the batches that `minibatches` gathers.
"""
