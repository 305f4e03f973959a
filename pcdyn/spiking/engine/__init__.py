"""Running a circuit. A step is written once, as a list of stages, and two engines can run it.

Read in this order. docs/architecture.md follows one spike through all of it.

1. `step/`: what a step is. It knows nothing of either engine.
2. `masked/`: the engine that applies each stage everywhere at once, in plain JAX.
3. `kernel/`: the engine that compiles each stage with Numba, and visits only what spikes reach.
4. `outcome.py`: what both engines are given, and how both end a run. Both loop with
   `checkpoints.py`.
5. `run.py`: the entry point, which chooses an engine for a run and for each kind of derivative.
"""
