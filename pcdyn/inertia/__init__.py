"""Does a recorded response have inertia? `compare.py` is the entry point.

Read the rest in this order:

- The data: `averages` checks them, and makes a `recording` of a `protocol`.
- The models: `rivals`, `own_rivals` and `cascade`. `motion` gives their responses.
- The fits, on `pcdyn.fitting`: `objective` and `candidate`, then `scan`, `descents`, `search` and
  `minima`, and last `intervals`.
- The answer: `judging` has `weighing` measure the `evidence`. `verdict` holds that against the
  `thresholds`, and `caveats` says what else could explain it.
- The result: a `comparison` is a `judgement` with an `estimate` for each model.
- Beyond one recording: `groups` fits subjects, which `pooling` joins into a `pooled` judgement.
  `proposal` and `planning` design the next stimulus.
"""
