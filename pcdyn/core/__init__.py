"""What both families of models share: parameters, inputs, the model protocol and `simulate`.

Read the first four groups in order. The others can wait until a name leads there.

1. What a model is. `model` has the protocols and the `State`. `parameters` declares and replaces
   their fields, `paths` names those, and `slices` names part of a population.
2. What drives it. `inputs` has the protocol, and `edges` the handling of discontinuities. `steps`,
   `noise` and `events` have the built-in kinds. The last uses `event_lists`, `bisection`
   and `hashing`.
   `jets` adds time derivatives to a signal.
3. How it runs. `simulate` gathers its arguments (`run_times`), and hands a hierarchy to the package
   `continuous` and a circuit to `stepping`, with one of `surrogates`. `faults` carries a failure
   out of compiled code, and `containment` keeps one from the rest of a batch.
   `progress` shows how far any work is, and `run_progress` how far a run is.
4. What comes back. `result` has the `Result`, `trains` reads its spikes, and `exports` converts it.

Users' own code:
    `own_code` finds it in a model, `compiling` notices when it has changed, and `isolation` keeps
    stale copies of its arrays out of compiled code. Three modules refuse what would be ignored:
    `subclasses` a misspelt method, `draws` a random draw, and `holding` an inner model's delays
    or noise.

Users' arguments:
    `arrays`, `counts` and `labels` check and convert them, and `errors` words what is wrong.

JAX:
    `derivatives` has the custom derivative rules, and `internals` every private interface.

For the packages above:
    `files` writes safely, `jsonable` and `printing` make text, and `workers` runs in parallel.
"""
