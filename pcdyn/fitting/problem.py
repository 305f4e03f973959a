"""A model and its data, as a function of the free parameters. It is meant to be compiled."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pcdyn.core.errors import InputError
from pcdyn.core.faults import collected
from pcdyn.core.isolation import isolated
from pcdyn.core.model_input import with_own_inputs_over
from pcdyn.core.parameters import Numbers, replace
from pcdyn.core.simulate import simulate
from pcdyn.fitting.temperature import without_noise

INPUTS = "inputs."
"""What the path of an input's parameter begins with."""
READOUT = "readout."
"""The same for the gain and the offset through which a signal is observed."""

Values = Float[Numbers, " values"]
Signals = dict[str, Float[Array, "..."]]
Loss = Callable[[Array, Array], Array]


class Free(NamedTuple):
    """A value to fit, which the parameters at `targets` take. Only a tied one has several.

    If it is `separate`, each condition, or each of their labels, has one of this shape.
    """

    path: str
    targets: tuple[str, ...]
    shape: tuple[int, ...]
    separate: bool


class Conditions(NamedTuple):
    """Conditions that share compiled code, along a first axis. Short ones are padded.

    Attributes:
        inputs: The input of each.
        ts: The sample times, or for a circuit their bytes, since they decide what is compiled.
        samples: How many of those each has.
        observed: The data by path, flattened, with NaN for a gap or for padding.
        places: Where each finds its own values among all.
    """

    inputs: Any
    ts: Any
    samples: Int[Numbers, " conditions"]
    observed: dict[str, Float[Numbers, "conditions n"]]
    places: Int[Numbers, "conditions own"]


class Linearised(NamedTuple):
    """The weighted errors near some values, with 0 at a gap, and each stack's predictions.

    `steps` is the most that any run took, and infinite if one failed.
    """

    residuals: Float[Array, " n"]
    jacobian: Float[Array, "values n"]
    predicted: list[Signals]
    steps: Float[Array, ""]


class Problem(eqx.Module):
    """Everything about a fit but the optimiser.

    Attributes:
        shapes: For each stack, each path with the shapes of its data and their counts of samples.
        code: The trace hash of any code of the user's.
        span: The start and the length of a time that holds all runs, if the model has random
            inputs of its own. Those need to know it, and the times of a run are traced.
    """

    model: Any
    stacks: tuple[Conditions, ...]
    weights: Signals
    options: dict[str, Any]
    free: tuple[Free, ...] = eqx.field(static=True)
    shapes: tuple[frozenset[tuple[str, tuple[int, ...], int]], ...] = eqx.field(static=True)
    code: Hashable = eqx.field(static=True)
    span: tuple[float, float] | None = eqx.field(static=True, default=None)

    def having(self, own: Any, inputs: Any) -> tuple[Any, Any]:
        """The model and the inputs of a condition, given its own values of the free parameters."""
        given = {path: x for path, x in self._given(own).items() if not path.startswith(READOUT)}
        for_inputs = {path: given.pop(path) for path in list(given) if path.startswith(INPUTS)}
        return replace(self.model, given), replace({"inputs": inputs}, for_inputs)["inputs"]

    def as_run(self, model: Any) -> Any:
        """The model to simulate. Only a seed says that its noise is the noise in the data."""
        if self.span is not None:
            model = with_own_inputs_over(model, *self.span)
        return without_noise(model) if self.options.get("seed") is None else model

    def run(self, own: Any, one: Conditions, mode: str = "forward") -> tuple[Signals, Any]:
        """Simulate one condition. Gives what was observed of it, and the steps taken."""
        model, inputs = jax.tree.map(_in_precision, self.having(own, one.inputs))
        options: dict[str, Any] = {"mode": mode} | self.options
        ts = one.ts
        if isinstance(ts, tuple):
            ts = np.frombuffer(*ts)
            if (state := options.get("state")) is not None:
                options["state"] = dataclasses.replace(state, clock=np.int32(state.clock))
        run = simulate(self.as_run(model), inputs, ts=ts, record=list(one.observed), **options)
        predicted = {path: run[path].astype(float) for path in one.observed}
        if options.get("surrogate") is None:
            predicted |= jax.lax.stop_gradient(
                {p: run[p] for p in predicted if p.endswith(".spikes")}
            )
        given = self._given(own)
        for path, x in predicted.items():
            gain, offset = (given.get(f"{READOUT}{path}.{name}") for name in ("gain", "offset"))
            x = x if gain is None else gain * x
            predicted[path] = x if offset is None else x + offset
        return predicted, run.stats["steps"]

    def linearised(self, values: Values) -> Linearised:
        """One forward pass for each of a condition's own values gives its part of the Jacobian."""

        def errors(own: Values, one: Conditions, stack: int) -> Any:
            pairs, *rest = self._compared(own, one, stack, "forward")
            parts = [jnp.sqrt(weight) * (ours - theirs) for weight, ours, theirs, _ in pairs]
            return (residuals := jnp.concatenate(parts)), (residuals, *rest)

        def linearise(one: Conditions, stack: int) -> Any:
            slopes, rest = jax.jacfwd(errors, has_aux=True)(values[one.places], one, stack)
            return jnp.zeros((len(slopes), values.size)).at[:, one.places].set(slopes), *rest

        slopes, residuals, predicted, steps = self._over_conditions(linearise)
        jacobian = jnp.concatenate([x.reshape(-1, values.size) for x in slopes]).T
        residuals = jnp.concatenate([x.ravel() for x in residuals])
        return Linearised(residuals, jacobian, list(predicted), jnp.concatenate(steps).max())

    def loss(self, values: Values, loss: Loss) -> tuple[Float[Array, ""], list[Signals]]:
        """The weighted mean loss over the samples that exist. It is infinite if a run failed."""

        def total(one: Conditions, stack: int) -> Any:
            pairs, predicted, steps = self._compared(values[one.places], one, stack, "reverse")
            summed, count = jnp.where(steps < jnp.inf, 0, steps), 0
            for weight, ours, theirs, seen in pairs:
                terms = isolated(loss)(ours, theirs)
                if jnp.shape(terms) != theirs.shape:
                    raise InputError(
                        "The loss must give one value for each sample, but gave shape "
                        f"{jnp.shape(terms)}. Leave out its sum or mean."
                    )
                summed, count = summed + weight * jnp.sum(terms, where=seen), count + seen.sum()
            return summed, count, predicted

        totals, counts, predicted = self._over_conditions(total)
        return jnp.concatenate(totals).sum() / jnp.concatenate(counts).sum(), list(predicted)

    def _given(self, own: Any) -> dict[str, Any]:
        given, start = {}, 0
        for free in self.free:
            value = own[start : (start := start + math.prod(free.shape))].reshape(free.shape)
            given |= dict.fromkeys(free.targets, value)
        return given

    def _over_conditions(self, function: Callable[[Conditions, int], Any]) -> Any:
        # One after another, and not by vmap, so that each takes only the steps that it needs.
        def over(index: int, stack: Conditions) -> Any:
            arrays, rest = eqx.partition(stack, eqx.is_array)
            return jax.lax.map(lambda one: function(eqx.combine(one, rest), index), arrays)

        return zip(*(over(*numbered) for numbered in enumerate(self.stacks)), strict=True)

    def _compared(self, own: Values, one: Conditions, stack: int, mode: str) -> Any:
        """Each path's weight, predictions, data and which exist; the run; and its steps."""
        with collected() as diagnoses:
            predicted, steps = self.run(own, one, mode)
        for path, given, samples in self.shapes[stack]:
            if (shape := (samples, *predicted[path].shape[1:])) not in (given, given[1:]):
                raise InputError(
                    f"The observed {path} has shape {given}, but the model gives {shape}. "
                    "Give that shape, with an extra first axis if there are several trials."
                )
        pairs = []
        for path, data in one.observed.items():
            ours, seen = predicted[path], ~jnp.isnan(data)
            ours = ours.ravel()[jnp.arange(data.size) % (one.samples * ours[0].size)]
            # 1 is a stand-in at which no usual loss is singular.
            both = jnp.where(seen, ours, 1), jnp.where(seen, data, 1)
            pairs.append((self.weights.get(path, 1.0), *both, seen))
        failed = jnp.array([diagnosis.index >= 0 for diagnosis in diagnoses]).any()
        return pairs, predicted, jnp.where(failed, jnp.inf, steps)


def _in_precision(leaf: Any) -> Any:
    return jnp.asarray(leaf, float) if eqx.is_inexact_array(leaf) else leaf
