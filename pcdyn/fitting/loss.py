"""Any loss for each sample, with its gradient by reverse mode, which suits many free numbers."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pcdyn.core.compiling import trace_hash
from pcdyn.core.errors import InputError
from pcdyn.core.isolation import isolated
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.objective import Iterate
from pcdyn.fitting.problem import Problem
from pcdyn.fitting.signals import Signal
from pcdyn.fitting.solver import Simulation, SolverEvaluator

Loss = Callable[[Array, Array], Array]


class _Target(NamedTuple):
    """One condition's data for a signal, padded so that conditions share compiled code.

    Attributes:
        places: Where each datum lies among the model's units × padded times.
        gain: Its place among the values, with 1 and 0 appended to those.
        offset: The same.
    """

    data: Float[np.ndarray, " n"]
    places: Int[np.ndarray, " n"]
    is_seen: Bool[np.ndarray, " n"]
    weight: Float[np.ndarray, ""]
    gain: Int[np.ndarray, ""]
    offset: Int[np.ndarray, ""]


class TotalLoss:
    """A `Cost` with no curvature: the weighted sum of a loss, over signals without readouts."""

    def __init__(self, problem: Problem, loss: Loss) -> None:
        self._x64 = problem.x64
        self._calls = []
        with jax.enable_x64(problem.x64):
            code = trace_hash(lambda function, x: function(x, x), loss, np.ones(2))
        for number, recorder in enumerate(problem.recorders):
            solver = recorder.solver
            targets = {
                signal.name: _target(signal, number, solver)
                for signal in problem.signals
                if signal.name in recorder.sources
            }
            fixed = solver.simulation, solver.inputs, problem.places[number], targets, loss, code
            self._calls.append((Compiled(_with_gradient, *fixed), solver.padded_ts))

    def __call__(self, values: Values) -> Iterate:
        cost = 0.0
        gradient = np.zeros(len(values))
        with jax.enable_x64(self._x64):
            for compiled, ts in self._calls:
                own_cost, own_gradient = compiled(values, ts)
                cost += float(own_cost)
                gradient += np.asarray(own_gradient)
        return Iterate(values, cost, gradient / 2, curvature=np.zeros((0, 0)), unit=0.0)


def _target(signal: Signal, condition: int, solver: SolverEvaluator) -> _Target:
    counts = [piece.size for piece in signal.pieces]
    position = [piece.condition for piece in signal.pieces].index(condition)
    piece = signal.pieces[position]
    data = np.split(signal.data[0], np.cumsum(counts))[position]
    places = np.arange(piece.size) if isinstance(piece.samples, slice) else piece.samples
    unit, time = np.divmod(places, len(solver.ts))

    padding = (0, max(counts) - piece.size)
    return _Target(
        data=np.pad(data, padding),
        places=np.pad(unit * solver.length + time, padding),
        is_seen=np.arange(max(counts)) < piece.size,
        weight=np.asarray(signal.weight),
        gain=np.asarray(-2 if piece.gain is None else piece.gain),
        offset=np.asarray(-1 if piece.offset is None else piece.offset),
    )


def _with_gradient(
    simulation: Simulation,
    inputs: Any,
    places: Int[Array, " own"],
    targets: dict[str, _Target],
    loss: Loss,
    _: Hashable,
    values: Float[Array, " values"],
    ts: Array,
) -> tuple[Array, Array]:
    """One condition's loss, which is infinite if its run failed, and the gradient of that."""

    def total(values: Array) -> Array:
        signals, steps = simulation.signals(inputs, values[places], ts, "reverse")
        scalings = jnp.append(values, jnp.array([1.0, 0.0]))
        summed = jnp.where(jnp.isfinite(steps), 0, jnp.inf)
        for name, target in targets.items():
            signal = jnp.moveaxis(signals[name], 0, -1).ravel()[target.places]
            predicted = scalings[target.gain] * signal + scalings[target.offset]
            # 1 is a stand-in at which no usual loss is singular.
            pair = (
                jnp.where(target.is_seen, predicted, 1),
                jnp.where(target.is_seen, target.data, 1),
            )
            losses = isolated(loss)(*pair)
            if jnp.shape(losses) != predicted.shape:
                raise InputError(
                    "The loss must give one value for each sample, but gave shape "
                    f"{jnp.shape(losses)}. Leave out its sum or mean."
                )
            summed += target.weight * jnp.sum(losses, where=target.is_seen)
        return summed

    return jax.value_and_grad(total)(values)
