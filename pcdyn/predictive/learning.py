"""Learning: relax each batch, then move the weights down the same free energy."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PyTree

from pcdyn.core.compiling import trace_hash
from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Diagnosis, Fault, diagnose, is_traced
from pcdyn.core.isolation import isolated
from pcdyn.core.model_input import resting_level
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.inference.batches import (
    Data,
    as_batch,
    as_floating,
    data_fault,
    has_data_on_top,
    is_finite,
)
from pcdyn.predictive.inference.clamping import ClampedHierarchy, Clamps, States
from pcdyn.predictive.inference.losses import Loss, with_loss
from pcdyn.predictive.inference.methods import AbstractRelaxation, Outcome
from pcdyn.predictive.inference.options import DEFAULT_MAX_STEPS, DEFAULT_TOLERANCE, choose_method
from pcdyn.predictive.inference.starts import SAMPLE_AXIS
from pcdyn.predictive.inference.vectors import Scalar, norm
from pcdyn.predictive.minibatches import Chunk, prefetched, shuffled_chunks

if TYPE_CHECKING:
    import pandas as pd

Weights = dict[str, PyTree]
"""The arrays in each layer's `predict`, by the layer's name."""

# The default where causes must be inferred. A step carries an error through only one layer, so a
# deep network needs more, or its top weights would go untrained.
_DEFAULT_STEPS = 20
_STEPS_PER_LAYER = 2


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
    loss: Loss = "squared_error",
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

    clamps, had_batch_axis = as_batch(model, bottom, top, known, start=None)
    data = jax.tree.map(np.asarray, clamps)
    weights = weights_of(model)
    if not jax.tree.leaves(weights):
        raise InputError("This model has no weights. Give a layer a predict=... that holds arrays.")

    if all(choice is None for choice in (steps, sweeps, duration, solver, tolerance)):
        if has_data_on_top(model, top, had_batch_axis) and dt is None:
            sweeps = 1
        else:
            steps = max(_DEFAULT_STEPS, _STEPS_PER_LAYER * len(model.parts))
    method = choose_method(
        steps=steps,
        sweeps=sweeps,
        duration=duration,
        dt=dt,
        solver=solver,
        tolerance=DEFAULT_TOLERANCE if tolerance is None else tolerance,
        max_steps=max_steps,
    )
    method.check(model)
    with_loss(model, loss, data)  # It checks the data, which compiled code cannot look at.

    code_hash = trace_hash(_probe_user_code, model, optimizer)
    setup = _Setup(model, method, loss, optimizer, code_hash)
    training = _start_training(optimizer, weights, optimizer_state, code_hash)
    chunks = shuffled_chunks(
        data, as_count(epochs, "epochs"), as_count(batch_size, "batch_size"), seed
    )

    energies = []
    with ThreadPoolExecutor(1) as worker:
        for chunk in prefetched(chunks, worker):
            training, chunk_energies, diagnosis = _train_on_chunk((setup, chunk), training)
            chunk_energies = np.asarray(diagnosis.enforce(chunk_energies))
            energies.append(chunk_energies[chunk.is_real.any(axis=1)])

    trained = _with_weights(model, training.weights)
    return Learned(trained, training.optimizer_state, np.concatenate(energies))


def weights_of(model: Hierarchy) -> Weights:
    """What learns: the arrays of each layer's prediction."""
    return {
        name: eqx.filter(layer.predict, eqx.is_inexact_array) for name, layer in model.parts.items()
    }


def probe_optimizer(optimizer: optax.GradientTransformation, weights: PyTree) -> Any:
    """Call an optimiser, so that `trace_hash` sees any change in a schedule that it holds."""
    update = update_rule(optimizer)
    state = optimizer.init(weights)
    # Only the shapes matter, so the weights serve as their own gradient.
    return update(
        weights, state, weights, value=jnp.zeros(()), grad=weights, value_fn=optax.tree.sum
    )


def update_rule(optimizer: optax.GradientTransformation) -> optax.TransformUpdateExtraArgsFn:
    """An optimiser's update, which may be given what a line search needs."""
    return isolated(optax.with_extra_args_support(optimizer).update)


class _Setup(NamedTuple):
    """What stays the same through a call of `learn`."""

    model: Hierarchy
    method: AbstractRelaxation
    loss: Loss
    optimizer: optax.GradientTransformation
    code_hash: Hashable
    """It only makes the updates compile again when a user's code changes."""


class _Training(NamedTuple):
    """What each update changes."""

    weights: Weights
    optimizer_state: optax.OptState


class _Report(NamedTuple):
    """How one batch relaxed, or how each of a chunk's did."""

    free_energy: Float[Array, "*batches"]
    """The mean over the samples, before the update."""
    max_energy: Float[Array, "*batches"]
    """The mean of the free energies above which each sample's relaxation has diverged."""
    failed: Bool[Array, "*batches"]
    """Whether any sample ran out of steps."""


def _probe_user_code(model: Hierarchy, optimizer: optax.GradientTransformation) -> Any:
    """Call all that a user may have written, so that `trace_hash` sees any change in it."""
    return model.probe(resting_level(model)), probe_optimizer(optimizer, weights_of(model))


def _with_weights(model: Hierarchy, weights: Weights) -> Hierarchy:
    """The model with these arrays in its predictions."""
    names = [name for name, arrays in weights.items() if jax.tree.leaves(arrays)]
    predictions = [eqx.combine(weights[name], model.parts[name].predict) for name in names]
    return eqx.tree_at(
        lambda model: [model.parts[name].predict for name in names], model, predictions
    )


@eqx.filter_jit
def _start_training(
    optimizer: optax.GradientTransformation,
    weights: Weights,
    given_state: optax.OptState | None,
    code_hash: Hashable,
) -> _Training:
    """Copies of the weights and the optimiser's state, which the updates may overwrite."""
    state = isolated(optimizer.init)(weights)
    if given_state is not None:
        if jax.tree.map(jnp.shape, given_state) != jax.tree.map(jnp.shape, state):
            raise InputError("optimizer_state belongs to another model or optimiser. Leave it out.")
        state = given_state
    return jax.tree.map(jnp.copy, _Training(weights, state))


@eqx.filter_jit(donate="all-except-first")
def _train_on_chunk(
    read_only: tuple[_Setup, Chunk], training: _Training
) -> tuple[_Training, Float[Array, " batches"], Diagnosis]:
    """Make one update for each batch of a chunk. Also returns each batch's free energy.

    The arrays of `training` are overwritten in place. Equinox spares only the first argument from
    that, so all the rest is packed into it.
    """
    setup, chunk = read_only
    batches = as_floating(chunk.batches)
    is_real = jnp.asarray(chunk.is_real)

    def update(index: Array, carry: tuple[_Training, _Report]) -> tuple[_Training, _Report]:
        training, reports = carry
        batch = jax.tree.map(lambda x: x[index], batches)
        training, report = _train_on_batch(setup, batch, is_real[index], training)
        reports = jax.tree.map(lambda many, one: many.at[index].set(one), reports, report)
        return training, reports

    size = len(is_real)
    blank = _Report(jnp.zeros(size, float), jnp.zeros(size, float), jnp.zeros(size, bool))
    real_batches = is_real.any(axis=1).sum()
    training, reports = jax.lax.fori_loop(0, real_batches, update, (training, blank))

    diagnosis = _diagnose_chunk(setup.method, batches, reports, training.weights)
    return training, reports.free_energy, diagnosis


def _train_on_batch(
    setup: _Setup, batch: Clamps, is_real: Bool[Array, " sample"], training: _Training
) -> tuple[_Training, _Report]:
    """Relax a batch, and move the weights down its mean F with the states held still."""

    def model_with(weights: Weights) -> Hierarchy:
        return with_loss(_with_weights(setup.model, weights), setup.loss, batch)

    sample_shares = jnp.where(is_real, 1.0, 0.0) / is_real.sum()
    model = model_with(training.weights)

    def relax_sample(sample: Clamps) -> Outcome:
        return setup.method.run(ClampedHierarchy(model, sample))

    relaxed = jax.vmap(relax_sample, axis_name=SAMPLE_AXIS)(batch)

    def mean_free_energy(weights: Weights) -> Scalar:
        changed = model_with(weights)

        def free_energy(sample: Clamps, states: States) -> Scalar:
            return ClampedHierarchy(changed, sample).free_energy(states)

        return jnp.sum(sample_shares * jax.vmap(free_energy)(batch, relaxed.states))

    energy, gradient = jax.value_and_grad(mean_free_energy)(training.weights)
    changes, optimizer_state = update_rule(setup.optimizer)(
        gradient,
        training.optimizer_state,
        training.weights,
        value=energy,
        grad=gradient,
        value_fn=mean_free_energy,
    )
    weights = eqx.apply_updates(training.weights, changes)

    report = _Report(energy, jnp.sum(sample_shares * relaxed.max_energy), relaxed.failed.any())
    return _Training(weights, optimizer_state), report


def _diagnose_chunk(
    method: AbstractRelaxation, batches: Clamps, reports: _Report, weights: Weights
) -> Diagnosis:
    """Find what went wrong first in a chunk, given the weights at its end."""
    # `max_energy` is taken before relaxing, so only the weights or the data can make it overflow.
    overflowed = ~jnp.isfinite(reports.max_energy)
    learning_diverged = overflowed.any() | ~jnp.isfinite(norm(weights))

    # Each kind of divergence brings on the other, so the first to appear is the cause.
    is_before_overflow = jnp.cumsum(overflowed) == 0
    is_too_high_or_nan = ~(reports.free_energy <= reports.max_energy)
    relaxation_diverged = (is_too_high_or_nan & is_before_overflow).any()

    # Data that are not finite always break the weights, so they are read again only then.
    data_are_finite = jax.lax.cond(learning_diverged, is_finite, lambda _: jnp.array(True), batches)

    remedy = "Lower the learning rate, or scale the data down."
    faults = [
        data_fault(data_are_finite),
        method.divergence_fault(relaxation_diverged),
        Fault(learning_diverged, "Learning diverged", remedy),
        method.failure_fault(reports.failed.any()),
    ]
    return diagnose(faults)
