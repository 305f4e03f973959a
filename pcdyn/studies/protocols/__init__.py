"""The built-in studies, and the stimuli that they show. All use only pcdyn's public names.

A study's file holds its run for one seed, its criteria, its answer, its figure, and last the
`Study` that joins them. An experiment that is long, or that several studies share, is in a file
named `*_protocol.py`. Read `step_response.py` first, and then any of these:

- Four neurons: `circuit_protocol.py`, then `circuits.py` and `surprise.py`.
- Many such circuits under a hierarchy: `mismatch_protocol.py`, then `mismatch.py`.
- A column on bars: `column_protocol.py`, then `columns.py`, `oriented.py`, `rounding.py` and
  `field.py`. `field_conductance_protocol.py` and `field_conductance.py` build on the last.
- A column on photographs: `photograph_protocol.py` and `natural_tuning.py`, then
  `suppression_protocol.py` and `suppression.py`.
- Rao and Ballard's model: `rao_ballard.py`, then `end_stopping.py`.

The stimuli are in `spike_trains.py` and `bars.py`, and in `gratings.py` and `photographs.py`, which
`event_camera.py` films. `stimulus_arguments.py` checks the arguments that they have in common.
The studies share `answers.py`, `figures.py`, `relearning.py` and `common.py`.
"""
