"""Any model's response and its derivatives, by forward-mode differentiation of `simulate`."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.continuous.stiffness import is_choice_open
from pcdyn.core.errors import InputError
from pcdyn.core.faults import collected
from pcdyn.core.isolation import isolated
from pcdyn.core.result import Result
from pcdyn.core.simulate import simulate
from pcdyn.fitting.acquisition import Times
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Response, Values
from pcdyn.fitting.family import AbstractFamily

# A run is stiff if it needs more explicit steps than the first number, plus the second for each
# sample and each value of its input.
_EXPLICIT_BUDGET = 10_000
_EXPLICIT_BUDGET_PER_STOP = 20

TermsFunction = Callable[[Result], Any]


class Simulation(eqx.Module):
    """What to run and to record, in any condition.

    Attributes:
        options: For `simulate`.
        record: Patterns of recordings.
        functions: Each gives more signals, from the whole run, under its own name.
        fixed_ts: For a circuit, the bytes and the type of its times. It counts its steps while it
            is traced, so they must be constants.
        code: The trace hash of the functions.
    """

    family: AbstractFamily
    options: dict[str, Any]
    record: tuple[str, ...] = eqx.field(static=True)
    functions: tuple[tuple[str, TermsFunction], ...] = eqx.field(static=True, default=())
    fixed_ts: tuple[bytes, str] | None = eqx.field(static=True, default=None)
    code: Hashable = eqx.field(static=True, default=None)

    def run(self, inputs: Any, values: Any, ts: Any, mode: str = "forward") -> Result:
        """One run. Outside compiled code, a failure raises an error that names its cause."""
        model, inputs, state = self.family.realise(values, inputs)
        if self.fixed_ts is not None:
            ts = np.frombuffer(*self.fixed_ts)
        options: dict[str, Any] = {"mode": mode} | self.options
        record = "*" if self.functions else self.record
        return simulate(model, inputs, ts=ts, state=state, record=record, **options)

    def signals(
        self, inputs: Any, values: Any, ts: Any, mode: str = "forward"
    ) -> tuple[dict[str, Array], Float[Array, ""]]:
        """What is recorded, and the steps that it took. Those are infinite if the run failed."""
        with collected() as diagnoses:
            run = self.run(inputs, values, ts, mode)
        has_failed = jnp.array([diagnosis.index >= 0 for diagnosis in diagnoses]).any()

        signals = {path: x.astype(float) for path, x in run.recordings.items()}
        if self.options.get("surrogate") is None:
            counts = {path: x for path, x in signals.items() if path.endswith(".spikes")}
            signals |= jax.lax.stop_gradient(counts)
        for name, function in self.functions:
            signals[name] = terms_of(function, run)
        return signals, jnp.where(has_failed, jnp.inf, run.stats["steps"])


def terms_of(function: TermsFunction, run: Result) -> Float[Array, "times terms"]:
    """What a readout's function gives, as the columns of one table."""
    count = len(run.ts)
    terms = [jnp.asarray(x, float) for x in jax.tree.leaves(isolated(function)(run))]
    if not terms or any(term.shape[:1] != (count,) for term in terms):
        raise InputError(
            "A Readout's function must give arrays with the run's times along their first axis, "
            f"but gave the shapes {[term.shape for term in terms]} for {count} times."
        )
    return jnp.hstack([term.reshape(count, -1) for term in terms])


@dataclasses.dataclass(frozen=True)
class SolverEvaluator:
    """An `Evaluator` for any model.

    Attributes:
        example: Values of the right shape.
        length: The times are padded to this length, so that conditions share compiled code.
        has_derivatives: Without them, each signal has one row.
        budget: If it is set, only explicit steps are compiled, and a run fails beyond so many.
    """

    simulation: Simulation
    inputs: Any
    ts: Times
    example: Values
    length: int
    has_derivatives: bool = True
    budget: int | None = None

    def explicit_if_possible(self, model: Any) -> "SolverEvaluator":
        """With a budget of explicit steps, unless the user chose how to solve.

        Implicit steps take as long to compile as all the rest, and most fits never need them. A
        stiff trial then only counts as one that failed.
        """
        options = self.simulation.options
        choices = (options.get(name) for name in ("solver", "stepsize_controller", "dt"))
        if not is_choice_open(model, *choices) or options.get("max_steps") is not None:
            return self
        input_size = sum(x.size for x in jax.tree.leaves(self.inputs) if eqx.is_array(x))
        stops = self.length + input_size
        budget = _EXPLICIT_BUDGET + _EXPLICIT_BUDGET_PER_STOP * stops
        return dataclasses.replace(self, budget=budget)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        rows, _ = self._compiled.shapes(self.example, self.padded_ts)
        return {path: x.shape[1:-1] for path, x in rows.items()}

    @cached_property
    def padded_ts(self) -> Times:
        """The times, with the last one repeated up to the common length."""
        return np.pad(self.ts, (0, self.length - len(self.ts)), "edge")

    def __call__(self, values: Values) -> Response:
        rows, steps = jax.device_get(self._compiled(values, self.padded_ts))
        signals = {}
        for path, x in rows.items():
            flat = np.asarray(x, float).reshape(len(x), -1, x.shape[-1])
            signals[path] = flat[..., : len(self.ts)]
        if not np.isfinite(steps):
            return Response(signals, np.inf)
        return Response(signals, float(steps) / self.budget if self.budget else 0.0)

    def raise_if_it_fails(self, values: Values) -> None:
        """Run outside compiled code, where a failure names its cause."""
        self.simulation.run(self.inputs, values, self.ts)

    def finer(self) -> None:
        return None

    @cached_property
    def _compiled(self) -> Compiled:
        simulation = self.simulation
        if self.budget is not None:
            explicit = {"solver": diffrax.Tsit5(), "max_steps": np.asarray(self.budget)}
            simulation = dataclasses.replace(simulation, options=simulation.options | explicit)
        return Compiled(_rows, simulation, self.inputs, self.has_derivatives)


def _rows(
    simulation: Simulation, inputs: Any, has_derivatives: bool, values: Array, ts: Array
) -> tuple[dict[str, Array], Array]:
    """Each signal and its derivatives, as [rows, *units, times], and the steps taken."""

    def signals_at(values: Array) -> tuple[dict[str, Array], Any]:
        signals, steps = simulation.signals(inputs, values, ts)
        return signals, (signals, steps)

    if has_derivatives and values.size:
        slopes, (signals, steps) = jax.jacfwd(signals_at, has_aux=True)(values)
    else:
        _, (signals, steps) = signals_at(values)
        slopes = {path: jnp.zeros((*x.shape, 0)) for path, x in signals.items()}

    def rows(signal: Array, slope: Array) -> Array:
        return jnp.concatenate([signal[..., None], slope], axis=-1).swapaxes(0, -1)

    return jax.tree.map(rows, signals, slopes), steps
