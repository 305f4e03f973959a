"""What a step of a circuit is: a list of stages, which either engine can run.

Read in this order:

1. `keys.py` and `stages.py`: how arrays are named, and what a stage is.
2. `schedule.py`: the order of the stages, which it gathers from the parts of the circuit.
3. `part.py`, and the kinds of part:
   - `populations.py`, with `inputs.py`;
   - `neurons.py`, whose currents enter at `ports.py`. Its step is in `integration.py`,
     `relaxation.py`, `noise.py` and `instability.py`, and its spikes are in `firing.py`,
     `refractory.py` and `one_spike.py`;
   - `projections.py`, with `filters.py`, `weighted_sums.py`, `short_term.py` and `placed.py`;
   - `learning.py`, a projection with a rule, whose weights change in `weights.py`;
   - `modulators.py`, with `copies.py` and `stiffness.py`.
4. `recording.py`: what a run keeps.
5. `continuing.py` and `states.py`: from a user's `State` to the engine's variables, and back.
"""
