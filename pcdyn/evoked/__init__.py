"""Which hierarchy describes an evoked response, and what differs between its conditions?

`fit.py` is the entry point. The package uses only pcdyn's public names. Read it in this order:

- The data: `screening` finds the subjects to leave out, and `averages` prepares the others.
- The models: `transients` drive the hierarchies, and `bumps` is their rival. `candidates` gives
  each its priors.
- The fits: `describe` makes one model's `description`, and `subject` has all those of one subject.
  `held_out` predicts data that a fit did not see. `workers` shares these out.
- The result: an `analysis`, whose findings `answer` puts into words.
"""
