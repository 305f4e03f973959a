"""Responses in EEG and MEG."""
