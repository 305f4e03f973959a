"""Runs of models that flow without spikes, on `diffrax.diffeqsolve`.

An *edge* is a time at which the input jumps, and its *level* is its value at one time. A *rate* is
the size of an eigenvalue of the model's Jacobian, in 1 / the model's unit of time.

Read in this order:

1. The way of a run. `run` takes `simulate`'s arguments, which `method` and `timing` check. `flat`
   makes the model's variables one vector, and `problem` makes the call to diffrax. `solve` picks
   `adaptive`, `fixed` or `noisy` steps.
2. Where steps end. `discontinuities` sorts the times that no step may cross. The controllers of
   `control`, `adaptive_control` and `noisy_control` step to each. `pace` says when to give up.
3. What a step does. `solvers` says which of diffrax's suit a model, and `wrappers` adapts them.
4. Stiff models. `stiffness` chooses between explicit and implicit steps, and `stiff` takes the
   implicit ones, with what `structure` reads from the trace of the equations.
5. The test of a fixed step. `roughness` finds where to test it, and `stability` does so.
6. Delays (`history`, `memory`, `delays`, then `delay_solver`) and noise (`brownian`).
7. Models that read an input's derivatives. `jumps` says what a jump in the input does to them, and
   `impulses` applies that. `drive_checks` and `undeclared_jumps` find what is wrong with an input.
8. Delayed loops of errors. `algebraic` has their variables, and `echoes` the times of their jumps.

`equilibrium` finds where a model rests, for analysis. `damped_step` is the step of a model inside
a circuit. `branching` has a `cond` for use in `vmap`.
"""
