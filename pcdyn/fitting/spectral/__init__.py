"""Fitting a model with a temperature to the spectrum of its recording's fluctuations."""
