"""A model, its data and its free parameters, as a function of one unconstrained vector."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pcdyn.core.errors import InputError
from pcdyn.core.faults import collected
from pcdyn.core.model import AbstractSteppedModel
from pcdyn.core.parameters import domains, parameters, replace
from pcdyn.core.simulate import simulate
from pcdyn.fitting.coordinates import moved

INPUTS = "inputs."
"""What the path of an input's parameter begins with."""

Vector = Float[Array, " coordinates"]
Signals = dict[str, Float[Array, "..."]]
Loss = Callable[[Array, Array], Array]


class Free(NamedTuple):
    """A value to fit, which the parameters at `targets` take. Only a tied one has several.

    If it is `separate`, `shape` begins with the number of conditions.
    """

    path: str
    targets: tuple[str, ...]
    shape: tuple[int, ...]
    separate: bool


class Condition(NamedTuple):
    """One input, and when its response was sampled. A circuit's times are a tuple, so static."""

    inputs: Any
    ts: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a fit but the optimiser. Its methods are meant to be compiled."""

    model: Any
    conditions: tuple[Condition, ...]
    observed: tuple[Signals, ...]
    weights: Signals
    options: dict[str, Any]
    free: tuple[Free, ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(math.prod(free.shape) for free in self.free)

    @property
    def is_adaptive(self) -> bool:
        """Whether the model is solved to a tolerance, and not in fixed steps."""
        return not isinstance(self.model, AbstractSteppedModel) and self.options.get("dt") is None

    def roughly(self, rough: Bool[Array, ""]) -> "Problem":
        """This problem, with tolerances loosened to 10⁻⁴ where `rough` is true."""
        if not self.is_adaptive:
            return self
        given = {k: x for k in ("rtol", "atol") if (x := self.options.get(k)) is not None}
        tolerances = {"rtol": 1e-9} | given
        factor = jnp.where(rough, jnp.clip(1e-4 / jnp.array([*tolerances.values()]).max(), 1), 1)
        loosened = {name: tolerance * factor for name, tolerance in tolerances.items()}
        return dataclasses.replace(self, options=self.options | loosened)

    def split(self, vector: Any) -> dict[str, Any]:
        """Cut a vector of coordinates, or of values, into an array for each free parameter."""
        parts, start = {}, 0
        for free in self.free:
            end = start + math.prod(free.shape)
            parts[free.path], start = vector[start:end].reshape(free.shape), end
        return parts

    def values(self, z: Vector) -> Vector:
        """The free parameters in their natural units."""
        trees = [{"inputs": condition.inputs} for condition in self.conditions]
        limits = domains(self.model) | domains(trees[0])
        starts = [parameters(self.model) | parameters(tree) for tree in trees]
        values = []
        for free, own in zip(self.free, self.split(z).values(), strict=True):
            first = free.targets[0]
            start = jnp.stack([s[first] for s in starts]) if free.separate else starts[0][first]
            start = start.astype(z.dtype) if own.ndim else start.mean(dtype=z.dtype)
            values.append(moved(start, own, limits[first]).ravel())
        return jnp.concatenate(values)

    def in_condition(self, values: Any, index: int) -> tuple[Any, Any]:
        """The model and the inputs of one condition, given the free parameters' values."""
        own = {
            path: value[index] if free.separate else value
            for free, value in zip(self.free, self.split(values).values(), strict=True)
            for path in free.targets
        }
        for_inputs = {path: own.pop(path) for path in list(own) if path.startswith(INPUTS)}
        inputs = replace({"inputs": self.conditions[index].inputs}, for_inputs)["inputs"]
        return replace(self.model, own), inputs

    def run(self, values: Any, index: int, mode: str = "forward") -> Signals:
        """Simulate one condition, and return what was observed of it."""
        model, inputs = jax.tree.map(_in_precision, self.in_condition(values, index))
        options: dict[str, Any] = {"mode": mode} | self.options
        ts = self.conditions[index].ts
        if isinstance(model, AbstractSteppedModel):
            ts = np.frombuffer(*ts)
            if (state := options.get("state")) is not None:
                options["state"] = dataclasses.replace(state, clock=np.int32(state.clock))
        run = simulate(model, inputs, ts=ts, record=list(self.observed[index]), **options)
        predicted = {}
        for path, observed in self.observed[index].items():
            shape = run[path].shape
            if shape not in (observed.shape, observed.shape[1:]):
                raise InputError(
                    f"The observed {path} has shape {observed.shape}, but the model gives {shape}. "
                    "Give that shape, with an extra first axis if there are several trials."
                )
            predicted[path] = run[path].astype(float)
            if path.endswith(".spikes") and options.get("surrogate") is None:
                predicted[path] = jax.lax.stop_gradient(predicted[path])
        return predicted

    def predict(self, z: Vector, mode: str) -> tuple[list[Signals], Bool[Array, ""]]:
        """Each condition's prediction, and whether any run failed."""
        values = self.values(z)
        with collected() as diagnoses:
            predicted = [self.run(values, index, mode) for index in range(len(self.conditions))]
        return predicted, jnp.array([d.found[0] >= 0 for d in diagnoses]).any()

    def residuals(self, z: Vector) -> tuple[Float[Array, " n"], tuple[list[Signals], Array]]:
        """Weighted errors, with 0 where a sample is missing, and `predict`'s result."""
        predicted, failed = self.predict(z, "forward")
        parts = []
        for own, observed in zip(predicted, self.observed, strict=True):
            for path, data in observed.items():
                error = jnp.where(jnp.isnan(data), 0, own[path] - jnp.nan_to_num(data))
                parts.append(jnp.sqrt(self.weights.get(path, 1.0)) * error.ravel())
        return jnp.concatenate(parts), (predicted, failed)

    def linearised(self, z: Vector) -> tuple[Array, Array, list[Signals], Array]:
        """The residuals' Jacobian [coordinates, n], the residuals, and `predict`'s result."""

        def along(direction: Vector) -> Any:
            residuals, tangent, aux = jax.jvp(self.residuals, (z,), (direction,), has_aux=True)
            return tangent, residuals, *aux

        return jax.vmap(along, out_axes=(0, None, None, None))(jnp.eye(z.size))

    def loss(self, z: Vector, loss: Loss) -> tuple[Float[Array, ""], list[Signals]]:
        """The weighted mean loss over the samples that exist. It is infinite if a run failed."""
        predicted, failed = self.predict(z, "reverse")
        total, count = 0.0, 0
        for own, observed in zip(predicted, self.observed, strict=True):
            for path, data in observed.items():
                seen = ~jnp.isnan(data)
                # 1 is a stand-in at which no usual loss is singular.
                terms = loss(jnp.where(seen, own[path], 1), jnp.where(seen, data, 1))
                if jnp.shape(terms) != data.shape:
                    raise InputError(
                        f"The loss must give one value for each sample, shape {data.shape}, but "
                        f"gave {jnp.shape(terms)}. Leave out its sum or mean."
                    )
                total += self.weights.get(path, 1.0) * jnp.sum(terms, where=seen)
                count += seen.sum()
        return jnp.where(failed, jnp.inf, total / count), predicted


def _in_precision(leaf: Any) -> Any:
    return leaf.astype(float) if eqx.is_inexact_array(leaf) else leaf
