"""Runs of models that flow without spikes, on `diffrax.diffeqsolve`."""

from pcdyn.core.continuous.run import integrate

__all__ = ["integrate"]
