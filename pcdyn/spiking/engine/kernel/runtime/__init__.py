"""The fixed code that Numba compiles around every stage. None of it knows any model.

Read in this order:

1. `frames.py`: the rows of integers through which Python tells compiled code where arrays are.
2. `driver.py`: the time loop, which calls the stages.
3. `loops.py`: the loops over places, of which each stage has one.
4. `machine.py`: the pointers, atomics and other instructions that those need.
5. `tape.py` and `reverse.py`: what a run keeps for its gradient, and the time loop run backwards.
"""
