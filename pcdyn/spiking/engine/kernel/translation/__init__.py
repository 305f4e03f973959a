"""From a function that JAX traced on scalars to lines of Python that Numba can compile.

Read in this order:

1. `lines.py`: the lines, and the terms that they name.
2. `translate.py`: the walk over a trace, through its calls, branches and loops.
3. `arithmetic.py` and `indexing.py`: the primitives that compute, and those that move numbers.
"""
