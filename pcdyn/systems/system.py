"""Continuous models that drive each other, as one model."""

import dataclasses
import functools
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from pcdyn.core import holding
from pcdyn.core.continuous.flat import as_drive, diffusion_of, slopes_like, starting_flow
from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractDampedModel, AbstractModel, Lag, State, as_recalled, as_state
from pcdyn.core.outputs import AbstractOutput, as_output
from pcdyn.core.own_code import is_from_library, own_code
from pcdyn.core.parameters import parameters, replace
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.systems import checks, damping
from pcdyn.systems.inputs import given_inputs, input_shapes, own_inputs, recorded_path
from pcdyn.systems.moment import Moment
from pcdyn.systems.network import Network
from pcdyn.systems.plan import Plan, echo_path, make_plan
from pcdyn.systems.ports import Shape, joined, prefixed
from pcdyn.systems.signals import Kind, input_signal, lag_name

Flow = OrderedDict[str, PyTree[Array]]
"""Each part's own flow by name, and then any echoes by path. See `plan.py` for those."""


class System(AbstractDampedModel):
    """Continuous models that drive each other. Each keeps its delays, noise and adaptation.

    A part's parameters, variables and observables have its name in front of their paths, as in
    "brain.u.mass". The numbers of a connection have paths such as "connect.brain.1.delay".

    Args:
        connect: For a part, or "part.input" if it has several, what it takes: a path, an `Output`,
            or a sum or difference of them. A name that is no part is an input of the system. A part
            with no entry takes the input under its own name.
        **parts: Hierarchies, other systems, or your own `AbstractModel`s.

    Example:
        >>> loop = System(
        ...     brain=Hierarchy(u=Massive(0.02, friction=0.4)),
        ...     arm=Hierarchy(x=Massless()),
        ...     connect={
        ...         "brain": Output("goal") - Output("arm.x.state", delay=0.2),
        ...         "arm": Output("brain.u.state", gain=2.0),
        ...     },
        ... )
    """

    parts: OrderedDict[str, AbstractModel]
    connect: dict[str, AbstractOutput]

    def __init__(
        self, *, connect: Mapping[str, AbstractOutput | str] | None = None, **parts: AbstractModel
    ) -> None:
        # The order is the user's, and JAX would sort the keys of a plain dictionary.
        self.parts = OrderedDict(parts)
        self.connect = _as_connections({} if connect is None else connect)

    def check(self) -> None:
        checks.check_parts(self.parts)
        self._network.check()
        checks.refuse_changed_inputs(self._network)
        checks.refuse_rough_derivatives(self._network, self._plan)
        checks.refuse_instant_loops(self._network, self._plan)

    # The inputs.

    def as_input(self, inputs: Any) -> AbstractInput:
        return given_inputs(self._network, inputs)

    def input_shapes(self) -> dict[str, Shape]:
        return input_shapes(self._network)

    def input_orders(self) -> dict[str, int]:
        return {name: order for name, order in self._plan.input_orders.items() if order > 1}

    def own_inputs(self) -> dict[str, AbstractInput]:
        return own_inputs(self._network, self._plan)

    def drive_faults(self, flow: Flow, drive: Any) -> list[Fault]:
        now = self.moment(flow, drive)
        return [
            dataclasses.replace(fault, cause=f"In {name}: {fault.cause}")
            for name, part in self.parts.items()
            for fault in part.drive_faults(*now.arguments(name))
        ]

    def lags(self) -> dict[str, Lag]:
        if not self._plan.past:
            return {}
        times = self._network.delay_times()
        lags = {}
        for delays, needs in self._plan.past.items():
            first, *others = [times[delay] for delay in delays]
            lags[lag_name(delays)] = Lag(sum(others, first), needs.paths, needs.reads_input)
        return lags

    # The equations.

    def initial_state(self) -> State:
        """Each part as it starts, at time 0. Change it with `replace` to start elsewhere."""
        return State(starting_flow(self, None))

    def initial_flow(self) -> Flow:
        flow = OrderedDict((name, part.initial_flow()) for name, part in self.parts.items())
        for echo in self._plan.echoes:
            flow[echo_path(echo)] = jnp.zeros(self._network.shape(echo))
        return flow

    def vector_field(self, flow: Flow, drive: Any) -> Flow:
        now = self.moment(flow, drive)
        slopes = OrderedDict()
        for name, part in self.parts.items():
            own_flow, own_drive = now.arguments(name)
            slopes[name] = slopes_like(part, own_flow, part.vector_field(own_flow, own_drive))
        for echo in self._plan.echoes:
            slopes[echo_path(echo)] = now.value(echo) - flow[echo_path(echo)]
        return slopes

    def observables(self, flow: Flow, drive: Any) -> dict[str, Array]:
        """The system's inputs, and the observables of every part."""
        now = self.moment(flow, drive)
        observed = {}
        for name in self._network.input_names:
            observed[recorded_path(name)] = now.value(input_signal(name))
        for name, part in self.parts.items():
            observed |= prefixed(name, part.observables(*now.arguments(name)))
        return observed

    @property
    def default_record(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The inputs, and what each part records by default."""
        if all(part.default_record == ("*",) for part in self.parts.values()):
            return ("*",)
        patterns = [
            joined(name, x) for name, part in self.parts.items() for x in part.default_record
        ]
        return (*map(recorded_path, self._network.input_names), *patterns)

    def moment(self, flow: Flow, drive: Any) -> Moment:
        """What passes between the parts, given the system's variables and its drive."""
        holding.require_past(map(lag_name, self._plan.past), drive)
        return Moment(self._network, self._plan, flow, drive)

    def probe(self, drive: Any) -> Any:
        """Call users' code alone. This is traced at every run, and a hierarchy's trace is slow."""
        if not is_from_library(type(self)):
            return super().probe(drive)
        network = self._network
        flow = starting_flow(self, None)
        now = self.moment(flow, as_drive(self, flow, drive))

        # Zeros save tracing the sources of a signal. But only a run tells the shape of an input.
        results = []
        for name, part in self.parts.items():
            if own_code(part):
                read = network.zeros if network.has_known_shapes(name) else now.value
                _, own_drive = jax.tree.map(read, network.arguments[name])
                results.append(part.probe(as_recalled(own_drive).now))
        for port in network.ports.values():
            for term in filter(own_code, port.terms):
                source = network.source(term)
                read = now.value if source.kind is Kind.INPUT else network.zeros
                results.append(term.of(read(source)))
        return results

    def adapting_paths(self) -> tuple[str, ...]:
        return self._paths_in_parts(lambda part: part.adapting_paths())

    def algebraic_paths(self) -> tuple[str, ...]:
        of_parts = self._paths_in_parts(lambda part: part.algebraic_paths())
        return (*of_parts, *map(echo_path, self._plan.echoes))

    # Noise. The solver gives each variable its own, so that of the parts is independent.

    @property
    def is_stochastic(self) -> bool:
        has_own_noise = type(self).diffusion is not System.diffusion
        return has_own_noise or any(part.is_stochastic for part in self.parts.values())

    def diffusion(self) -> Flow:
        noise = self._zeros()
        for name, part in self.parts.items():
            if part.is_stochastic:
                noise[name] = diffusion_of(part)
        return noise

    # Friction, for tiny masses. A part that declares none coasts without any change.

    def positions(self) -> Flow:
        return self._with_damped(self._zeros(), lambda name, part: part.positions())

    def coasting(self, flow: Flow) -> Flow:
        return self._with_damped(self._zeros(), lambda name, part: part.coasting(flow[name]))

    def coast(self, flow: Flow, dt: Float[Array, ""]) -> Flow:
        return self._with_damped(flow, lambda name, part: part.coast(flow[name], dt))

    def fastest_decay(self) -> Float[Array, ""]:
        decays = self._with_damped(OrderedDict(), lambda name, part: part.fastest_decay())
        return jnp.array([0.0, *decays.values()]).max()

    # Its hierarchies.

    def hierarchies(self) -> dict[str, Hierarchy]:
        """The hierarchies in it and in the systems that it holds, by path."""
        found = {}
        for name, part in self.parts.items():
            if isinstance(part, Hierarchy):
                found[name] = part
            elif isinstance(part, System):
                found |= prefixed(name, part.hierarchies())
        return found

    def damping_ratios(self, inputs: Any = 0.0, *, state: State | None = None) -> dict[str, Array]:
        """The local ζ of each massive layer by path, as `Hierarchy.damping_ratios` defines it.

        Each hierarchy's input counts as held still, so a loop through other parts adds no
        stiffness. `modes` gives the poles of the whole.

        Args:
            inputs: The constant inputs at whose equilibrium to take them.
            state: Take them at this state instead. `inputs` may then vary in time.
        """
        return damping.damping_ratios(self, inputs, state)

    def learned(self, state: State) -> Self:
        """A copy with the values that adapted in the run that gave `state`."""
        variables = as_state(state).variables()
        known = [
            path for name, x in self.hierarchies().items() for path in prefixed(name, parameters(x))
        ]
        values = {path: variables[path] for path in known if path in variables}
        if not values:
            raise InputError(
                "Nothing adapted in that run. Give the system hierarchy.adapting(...)."
            )
        return replace(self, values)

    def __repr__(self) -> str:
        lines = [f"{name}={part!r}," for name, part in self.parts.items()]
        if self.connect:
            entries = [f"    {key!r}: {output!r}," for key, output in self.connect.items()]
            lines += ["connect={", *entries, "},"]
        return "System(\n" + textwrap.indent("\n".join(lines), "    ") + "\n)"

    # These two are no fields. So a copy, such as JAX makes for each trace, works them out anew.

    @functools.cached_property
    def _network(self) -> Network:
        return Network(self.parts, self.connect)

    @functools.cached_property
    def _plan(self) -> Plan:
        return make_plan(self._network)

    def _paths_in_parts(self, of_part: Callable[[AbstractModel], Sequence[str]]) -> tuple[str, ...]:
        """The paths that each part gives, as paths within the system."""
        parts = self.parts.items()
        return tuple(joined(name, path) for name, part in parts for path in of_part(part))

    def _zeros(self) -> Flow:
        """A flow with 0 for every variable, which is what a model's noise is by default."""
        return OrderedDict(AbstractModel.diffusion(self))

    def _with_damped(self, flow: Flow, of_part: Callable[[str, AbstractDampedModel], Any]) -> Flow:
        """A copy of a flow, with a new entry for each part that has friction."""
        changed = OrderedDict(flow)
        for name, part in self.parts.items():
            if isinstance(part, AbstractDampedModel):
                changed[name] = of_part(name, part)
        return changed


def _as_connections(connect: Any) -> dict[str, AbstractOutput]:
    if not isinstance(connect, Mapping) or not all(isinstance(key, str) for key in connect):
        raise InputError('connect says what each part takes, as in {"arm": "brain.u.state"}.')
    for key, given in connect.items():
        if not isinstance(given, AbstractOutput | str):
            raise InputError(
                f"{key} must be connected to a path, an Output or a sum of them, not a "
                f"{type(given).__name__}. To give it an input, name that here, and pass it to "
                "simulate."
            )
    return {key: as_output(given) for key, given in connect.items()}
