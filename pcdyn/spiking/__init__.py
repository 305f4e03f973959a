"""Spiking circuits and their plasticity. Time is in ms and potential in mV.

Read the parts that users assemble first, and then the circuit that holds them:

- `neurons`: populations, and `cells`: the built-in ones. `neuron_checks` refuses mistakes.
- `synapses`: what a spike does at its target. `rules`: how weights learn.
- `projection`: the synapses between two populations, which become `wired`. `connectivity`,
  `random_connectivity` (with `probabilities`) and `receptive_field` choose the pairs.
  `per_synapse` reads their weights and delays, and `placement` their other arrays.
- `modulators`: continuous systems that follow a circuit. `coupled` makes one of any model.
- `circuit`: named parts. `checks` refuses those that do not fit together, and `printing` describes
  them.

Then what a run needs:

- `wiring`: how synapses are stored, in the index arrays of `layout`. `pooling` shortens sums.
- `engine`: the run itself. `probes` and `elementwise` test whether users' code can take its fast
  path.
- `origin`: what a state remembers of its circuit. `rounding`: slow variables in float32.

The column of Predictive Coding Light is built from all these, in `column`. `phases` trains it, and
`calibration` carries it over to Izhikevich cells.
"""
