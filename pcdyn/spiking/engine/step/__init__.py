"""What a step of a circuit is: a list of stages, which either engine can run.

Read in this order:

1. `keys.py` and `stages.py`: how arrays are named, and what a stage is.
2. `schedule.py`: the order of the stages, which it gathers from the parts of the circuit.
3. `part.py`, and the kinds of part:
   - `populations.py`, with `inputs.py`, the solver's step in `integration.py`, and `firing.py`;
   - `projections.py`, with `filters.py` and `short_term.py`;
   - `learning.py`, a projection with a rule, whose weights change in `weights.py`;
   - `modulators.py`, with `copies.py` and `stiffness.py`.
4. `recording.py`: what a run keeps.
5. `continuing.py` and `states.py`: from a user's `State` to the engine's variables, and back.
"""
