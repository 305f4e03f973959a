"""Does a recorded response have inertia? `compare.py` is the entry point.

Read the rest in this order:

- The data: `averages` checks them, and makes a `recording` of a `protocol`.
- The models: `rivals`, `own_rivals` and `cascade`. `motion` gives their responses.
- The fits, on `pcdyn.fitting`: `objective` and `candidate`, then `scan`, `descents`, `search` and
  `minima`, and last `intervals`.
- The answer: `weighing` and `judging` give the evidence for a `verdict`. `comparison` and
  `estimate` hold the result.
- Beyond one recording: `groups` fits subjects, and `proposal` designs the next stimulus.
"""
