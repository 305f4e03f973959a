"""The kernel: each stage is compiled by Numba into a loop over just the places that spikes reach.

From a stage to machine code:

1. `operands.py` and `tracing.py`: JAX traces the stage's function at one place, on scalars.
2. `translation/` and `source.py`: that trace becomes the source of a Python function.
3. `runtime/`: the loops that call that function, and the time loop that calls those.
4. `cache.py`: Numba compiles the source, once for all runs.

From a circuit to a run:

5. `layout.py`, `jobs.py`, `barriers.py` and `program.py`: each stage gets a frame, which says where
   its arrays are, and the threads are told where to wait for each other.
6. `memory.py`, `bookkeeping.py`, `batch.py` and `host.py`: the frames get addresses, and threads
   run them on NumPy's arrays.
7. `callbacks.py`, `calling.py` and `run.py`: JAX calls that, eagerly or under its transformations.

And back:

8. `backward/`: reverse mode.
"""
