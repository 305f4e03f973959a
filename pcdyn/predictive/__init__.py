"""Rate hierarchies, with and without inertia."""
