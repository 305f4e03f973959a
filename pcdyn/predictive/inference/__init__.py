"""How `relax` and `learn` bring a hierarchy's states to rest. Read the files in this order.

- `batches` checks the user's data, and `losses` gives the lowest layers their energy.
- `clamping`: the problem of one sample. All later files see one sample, under `vmap`.
- `starts`: where the states begin.
- `methods`: one class for each way to relax, and the rule for stopping. `options` chooses one.
- `steps` moves all layers at once, and `sweeps` one after another.
- `kinks` finds where F is not smooth, and `projected` descends among such points.
- `implicit` gives an equilibrium its derivative.
- `slopes` and `vectors` are small tools that the others share.
"""
