"""Responses in EEG and MEG: epochs and averages, read by MNE wherever it can.

1. `block.py` has `Block`, the form that every reader gives.
2. `mne_objects.py` makes blocks of MNE's objects. `eeglab.py` and `fieldtrip.py` call MNE's readers
   and add what those drop. `history.py` and `fieldtrip_filters.py` find their files' filters.
3. `recording.py` makes trials of the blocks, from the `channels.py` and the `conditions.py` that
   the user chose. The rules are MNE's. They apply to each block on its own, because two averages in
   one file can differ in their channels, in which of those are bad, and in their filters.
"""
