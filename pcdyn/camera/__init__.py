"""Training a column on event-camera recordings, and encoding them with it.

Read the files in this order.

- `arguments` checks the recordings and the column that `train` and `encode` are given.
- `streaming` cuts a recording into blocks, each for one call to `simulate`.
- `training` has `train`. It builds its default column with `sizing`, presents the blocks with
  `trainer`, and saves and resumes with `checkpoints`.
- `encoding` has `encode`. It counts spikes with `counting`, and compares the counts with controls
  in `scoring`.
"""
