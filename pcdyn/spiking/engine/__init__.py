"""Running a circuit: one list of stages, for a Numba kernel or for masked JAX."""
