"""Recorded responses, from the files that people have.

Each format's reader gives a list of `Trial`s, which are then assembled into one `Response`, or
into an `EvokedResponse` with their conditions and channels apart.

1. `read.py` has `read_response`, `read_groups` and `read_evoked`. It finds a file's format with
   `formats.py`, and passes the user's `options.py` to the reader. `choosing.py` matches those to
   names and numbers, and `channel_names.py` tells a channel's name from a trial's.
2. `tables/`, `eeg/` and `ephys/` are the readers. `matlab.py` sends a MATLAB file to one of the
   first two.
3. `trials.py` assembles the `response.py`. It aligns the trials with `times.py`, makes the stimulus
   of `on=` and `off=` with `unit_step.py`, and decides on the filters with `stated_filters.py`.
4. `evoked_trials.py` assembles `evoked.py` instead, whose stimulus is a list of `changes.py`.

`contents.py` says what such a file holds, for `describe`.
"""
