"""A model and its state, in one file that holds no code."""
