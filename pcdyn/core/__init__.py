"""Parameters, inputs, the model protocol, `simulate` and its results."""
