"""Runs of models that flow without spikes, on `diffrax.diffeqsolve`."""
