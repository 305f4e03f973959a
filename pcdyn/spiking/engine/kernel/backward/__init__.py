"""Reverse mode in the kernel: `jax.vjp` of each stage, run backwards through the same loops.

Read in this order:

1. `activity.py`: which arrays have a derivative that matters.
2. `adjoints.py`: the adjoint of one stage.
3. `taping.py`: the values that an adjoint needs, which the forward run writes on a tape.
4. `reversal.py`: the jobs of a step that is taped, and of one that is run backwards.
5. `sweep.py`: one network's backward pass, from checkpoints.
6. `host.py`: the same for a batch, whose members share their parameters' gradients.
7. `calling.py`: JAX calls that as the transpose of a run's derivative.
"""
