"""The response of a linear model as a sum of exponentials, with no solver.

JAX gives only small tables, so nothing is compiled for the length of a recording:

- `linearity` tells from a trace whether equations are affine.
- `equations` gives the model's matrices, and `readings` the input's values.

NumPy does the rest:

- `state_space` replaces the delays in the model by delay lines.
- `modes` finds the poles, and `kernels` the step response that they give.
- `trains` writes the input as steps and ramps, and `sums` adds up the responses to those.

`evaluator` joins these for `fit`, and `from_rest` for `compare`. For an input that rises smoothly
from rest, `fourier` gets the response from the same equations without their poles, and sooner.

An array whose first axis is called `rows` holds a value, and then its derivative by each free
number. `tangents` has the product rule for those.
"""
