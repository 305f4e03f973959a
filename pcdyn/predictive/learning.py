"""Learning: relax each batch, then move the weights down the same free energy."""

import itertools
import operator
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from pcdyn.core.compiling import trace_hash
from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.isolation import isolated
from pcdyn.predictive.batches import as_batch, as_floating, has_data_on_top, is_finite, with_loss
from pcdyn.predictive.clamping import Clamped, Clamps, Scalar, length
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.methods import DEFAULT_MAX_STEPS, TOLERANCE, AbstractRelaxation, relaxation
from pcdyn.predictive.relaxation import Data, data_fault
from pcdyn.predictive.starts import SAMPLES

if TYPE_CHECKING:
    import pandas as pd

Weights = dict[str, PyTree]

_USUAL_STEPS = 20

# One compiled call makes many updates, on at most this much data, so that calls cost little, Ctrl-C
# is heard between them, and the compiled code does not depend on the size of the data set.
_MAX_BATCHES = 32
_MAX_BYTES = 2**24
_PADDED_BATCH = 64


class Learned(NamedTuple):
    """The outcome of `learn`.

    Attributes:
        model: The hierarchy with its new weights.
        optimizer_state: Pass it back to `learn` with the model, to continue.
        free_energy: The mean relaxed F of each batch, before its update.
    """

    model: Hierarchy
    optimizer_state: optax.OptState
    free_energy: Float[np.ndarray, " updates"]

    def to_pandas(self) -> "pd.DataFrame":
        """The free energy, with a row for each update."""
        import pandas as pd

        return pd.DataFrame({"free_energy": self.free_energy}).rename_axis("update")

    def __repr__(self) -> str:
        first, last = self.free_energy[[0, -1]]
        return f"Learned({len(self.free_energy):,} updates, free energy {first:g} to {last:g})"


def learn(
    model: Hierarchy,
    bottom: Data,
    top: Data | None = None,
    *,
    optimizer: optax.GradientTransformation,
    epochs: int = 1,
    batch_size: int = 64,
    seed: int | np.random.Generator | None = 0,
    optimizer_state: optax.OptState | None = None,
    known: Data | None = None,
    loss: Literal["squared_error", "cross_entropy"] = "squared_error",
    steps: int | None = None,
    sweeps: int | None = None,
    duration: float | None = None,
    dt: float | None = None,
    solver: diffrax.AbstractSolver | None = None,
    tolerance: float | None = None,
    max_steps: int = DEFAULT_MAX_STEPS,
) -> Learned:
    """Train the predictions of a hierarchy on its relaxed errors.

    Each batch relaxes as in `relax`. The optimiser then gets ∂F/∂w at the relaxed states, as a mean
    over the batch. That is local: a layer's gradient takes only its own state and its own error.
    Every array in a layer's `predict` learns. Mass, friction and sigma stay as they are.

    Args:
        model: The hierarchy. It is left unchanged.
        bottom: What the first layer predicts, [sample, ...]: targets, or the data to generate.
        top: The last layer's states, [sample, ...]: inputs or labels. A number holds them all at
            that value. If None, they are inferred. Both ends take dictionaries, as in `relax`.
        optimizer: Any optax optimiser. Its parameters are a dictionary of predictions by layer
            name. Reuse one optimiser between calls, since each new one compiles again.
        epochs: How many times to pass through the data.
        batch_size: The samples in each update. An epoch's last batch may have fewer.
        seed: Seeds the shuffling. Pass one NumPy generator to calls that continue each other, or
            None to keep the data's order.
        optimizer_state: The state from an earlier call, to continue from.
        known: True where `bottom` is observed.
        loss: With "cross_entropy", `bottom` holds probabilities, such as one-hot labels, and the
            first layer predicts their logits.
        steps: As in `relax`. With a free top, one that all samples share, or a `dt`, the default
            is 20, or twice the depth if that is more.
        sweeps: As in `relax`. With data at both ends, the default is one sweep.
        duration: As in `relax`.
        dt: As in `relax`.
        solver: As in `relax`.
        tolerance: Relax until the force is this share of the first.
        max_steps: As in `relax`.

    Raises:
        InputError: If the data do not fit the model, or the arguments conflict.
        SimulationError: If relaxation or the weights diverge, or relaxation does not converge.

    Example:
        >>> model = learn(model, one_hot, images, optimizer=optax.adam(1e-3), epochs=10).model
    """
    if bottom is None:
        raise InputError("Without bottom=... there is no error to learn from. Give the data.")
    if is_traced(model, bottom, top, known, optimizer_state):
        raise InputError("learn compiles its own loop. Call it outside jit, vmap and grad.")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"optimizer must be like optax.adam(1e-3), not {optimizer!r}.")
    clamps, batched = as_batch(model, bottom, top, known, None)
    data = jax.tree.map(np.asarray, clamps)
    if not jax.tree.leaves(weights := weights_of(model)):
        raise InputError("This model has no weights. Give a layer a predict=... that holds arrays.")
    if all(choice is None for choice in (steps, sweeps, duration, solver, tolerance)):
        if has_data_on_top(model, top, batched) and dt is None:
            sweeps = 1
        else:
            steps = max(_USUAL_STEPS, 2 * len(model.parts))
    tolerance = TOLERANCE if tolerance is None else tolerance
    method = relaxation(steps, sweeps, duration, dt, solver, tolerance, max_steps)
    method.check(model)
    with_loss(model, loss, data)
    code = trace_hash(
        lambda m, o: (m.probe(0.0), probe_optimizer(o, weights_of(m))), model, optimizer
    )

    carry, energies = _starting(optimizer, weights, optimizer_state, code), []
    epochs, batch_size = as_count(epochs, "epochs"), as_count(batch_size, "batch_size")
    calls = _shuffled(data, epochs, batch_size, seed)
    with ThreadPoolExecutor(1) as gatherer:  # It gathers the next call's data during this one.
        coming = gatherer.submit(next, calls)
        while (gathered := coming.result()) is not None:
            coming = gatherer.submit(next, calls, None)
            carry, energy, diagnosis = _updates(
                (model, method, optimizer, *gathered, loss, code), carry
            )
            energies.append(np.asarray(diagnosis.enforce(energy))[gathered[1].any(axis=1)])
    return Learned(_with_weights(model, carry[0]), carry[1], np.concatenate(energies))


def weights_of(model: Hierarchy) -> Weights:
    """What learns: the arrays of each layer's prediction."""
    return {n: eqx.filter(layer.predict, eqx.is_inexact_array) for n, layer in model.parts.items()}


def probe_optimizer(optimizer: optax.GradientTransformation, weights: PyTree) -> Any:
    """Call an optimiser, so that a change in a schedule that it holds shows in a trace."""
    extras = {"value": jnp.zeros(()), "grad": weights, "value_fn": optax.tree.sum}
    return update_rule(optimizer)(weights, optimizer.init(weights), weights, **extras)


def update_rule(optimizer: optax.GradientTransformation) -> optax.TransformUpdateExtraArgsFn:
    """An optimiser's update, which may be given what a line search needs."""
    return isolated(optax.with_extra_args_support(optimizer).update)


def _with_weights(model: Hierarchy, weights: Weights) -> Hierarchy:
    learning = [name for name, arrays in weights.items() if jax.tree.leaves(arrays)]
    return eqx.tree_at(
        lambda model: [model.parts[name].predict for name in learning],
        model,
        [eqx.combine(weights[name], model.parts[name].predict) for name in learning],
    )


@eqx.filter_jit
def _starting(
    optimizer: optax.GradientTransformation,
    weights: Weights,
    state: optax.OptState | None,
    code: Hashable,
) -> tuple[Weights, optax.OptState]:
    """Copies of the weights and the optimiser's state, which the updates may overwrite."""
    fresh = isolated(optimizer.init)(weights)
    if state is not None and jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, fresh):
        raise InputError("optimizer_state belongs to another model or optimiser. Leave it out.")
    return jax.tree.map(jnp.copy, (weights, fresh if state is None else state))


def _shuffled(data: Clamps, epochs: int, batch_size: int, seed: Any) -> Iterator[Any]:
    """The data for each compiled call, as [batch, sample, ...], and which are not padding."""
    count = len(jax.tree.leaves(data)[0])
    width = min(batch_size, max(count, _PADDED_BATCH))
    per_epoch = -(-count // width)
    batch_bytes = width * sum(x[:1].nbytes for x in jax.tree.leaves(data))
    per_call = max(1, min(_MAX_BATCHES, _MAX_BYTES // batch_bytes, epochs * per_epoch))
    random = np.random.default_rng(seed)

    def batches() -> Iterator[np.ndarray]:
        for _ in range(epochs):
            order = np.arange(count) if seed is None else random.permutation(count)
            yield from np.pad(order, (0, -count % width), constant_values=-1).reshape(-1, width)

    stream = batches()
    while rows := list(itertools.islice(stream, per_call)):
        padded = np.pad(rows, [(0, per_call - len(rows)), (0, 0)], constant_values=-1)
        yield jax.tree.map(operator.itemgetter(padded), data), padded >= 0


class _Report(NamedTuple):
    free_energy: Array
    ceiling: Array
    failed: Array


def _update(
    model: Hierarchy,
    method: AbstractRelaxation,
    loss: str,
    optimizer: optax.GradientTransformation,
    batch: Clamps,
    used: Array,
    weights: Weights,
    state: optax.OptState,
) -> tuple[Weights, optax.OptState, _Report]:
    share = used / used.sum()
    present = with_loss(_with_weights(model, weights), loss, batch)
    end = jax.vmap(lambda clamps: method.run(Clamped(present, clamps)), axis_name=SAMPLES)(batch)

    def free_energy(weights: Weights) -> Scalar:
        changed = with_loss(_with_weights(model, weights), loss, batch)
        each = jax.vmap(lambda clamps, states: Clamped(changed, clamps).free_energy(states))
        return jnp.sum(share * each(batch, end.states))

    energy, gradient = jax.value_and_grad(free_energy)(weights)
    changes, state = update_rule(optimizer)(
        gradient, state, weights, value=energy, grad=gradient, value_fn=free_energy
    )
    report = _Report(energy, jnp.sum(share * end.ceiling), end.failed.any())
    return eqx.apply_updates(weights, changes), state, report


@eqx.filter_jit(donate="all-except-first")
def _updates(
    job: tuple[Hierarchy, AbstractRelaxation, Any, Clamps, Array, str, Hashable],
    carry: tuple[Weights, optax.OptState],
) -> tuple[tuple[Weights, optax.OptState], Array, Diagnosis]:
    model, method, optimizer, batches, used, loss, _ = job
    batches = as_floating(batches)

    def update(index: Array, carry: Any) -> Any:
        *before, reports = carry
        batch = jax.tree.map(lambda x: x[index], batches)
        *after, report = _update(model, method, loss, optimizer, batch, used[index], *before)
        return *after, jax.tree.map(lambda many, one: many.at[index].set(one), reports, report)

    blank = _Report(*(jnp.zeros(len(used), kind) for kind in (float, float, bool)))
    weights, state, reports = jax.lax.fori_loop(0, used.any(axis=1).sum(), update, (*carry, blank))

    # Each kind of divergence brings on the other, so the first to appear is the cause.
    overflowed = ~jnp.isfinite(reports.ceiling)
    diverged = (~(reports.free_energy <= reports.ceiling) & (jnp.cumsum(overflowed) == 0)).any()
    broken = overflowed.any() | ~jnp.isfinite(length(weights))
    unstable, unfinished = method.faults(diverged, reports.failed.any())
    runaway = Fault(broken, "Learning diverged", "Lower the learning rate, or scale the data down.")
    # Data that are not finite always break the weights, so they are read again only then.
    finite = jax.lax.cond(broken, is_finite, lambda _: jnp.array(True), batches)
    faults = [data_fault(finite), unstable, runaway, unfinished]
    return (weights, state), reports.free_energy, diagnose(faults)
