"""Responses in electrophysiology: Axon Binary Format (ABF) and Neurodata Without Borders (NWB).

A sweep is one trial, and the command is the waveform that the amplifier was told to play.

- ABF: start with `abf.py`, which has pyabf read the recorded channels. `abf_command.py` rebuilds
  the command from the protocol. `abf_records.py` describes that, and `abf_header.py` parses it.
- NWB: start with `nwb.py`, which chooses the sweeps in an `nwb_file.py`. `nwb_pairing.py` finds
  each one's stimulus, and `nwb_sweeps.py` reads them. `nwb_series.py` handles a single time series.
"""
