"""Spiking circuits and their plasticity."""
