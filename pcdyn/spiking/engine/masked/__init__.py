"""The masked engine: each stage visits every place at once, in plain JAX.

That is slow where spikes are rare, but JAX can differentiate it in reverse and run it on a GPU.

Read in this order:

1. `context.py`: one stage, applied to whole arrays. It takes dense weights from `matrices.py`.
2. `time_loop.py`: the steps of a run, in blocks that bound the memory of gradients.
3. `run.py`: the entry point.
"""
