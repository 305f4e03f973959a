"""Continuous models joined into one. Read the files in this order.

1. `system`: the `System` that users build, which is a model like any other.
2. `ports`: the inputs of its parts, and what `connect` says of each.
3. `signals`: the names of all that passes between parts, with its delays and derivatives.
4. `dependence`: which of its arguments each result of a part reads, from a trace.
5. `network`: the signals that each part takes, and their shapes.
6. `rules`: how each signal is computed from others.
7. `plan`: the walk through those rules, which finds loops and the past that is needed.
8. `moment`: the values of the signals at one time.

`inputs` takes what a run gives the system. `checks` refuses one that cannot run, with `smoothness`
for users' functions. `damping` finds the damping ratios of its hierarchies.
"""
