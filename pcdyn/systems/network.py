"""The signals that each part of a system takes, and their shapes."""

import contextlib
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.jets import Jet
from pcdyn.core.model import Recalled, as_level
from pcdyn.core.outputs import Output
from pcdyn.core.paths import leaves_by_path, path_of
from pcdyn.systems.dependence import Dependence, Equations, dependence, observables, slopes
from pcdyn.systems.ports import Connections, Parts, Port, Shape, find_ports, joined, source_part
from pcdyn.systems.signals import Kind, Signal, input_signal

# What JAX and NumPy raise when an array has the wrong shape, or a dictionary the wrong keys.
SHAPE_ERRORS = (TypeError, ValueError, IndexError, KeyError)


class Network:
    """A system's parts and connections, with the shapes of all that passes between them.

    It keeps no array that it has computed, so one network can serve several of JAX's traces.

    Attributes:
        ports: The inputs of the parts, by path.
        arguments: For each part, its flow and its drive, with a `Signal` in place of each array.
    """

    def __init__(self, parts: Parts, connect: Connections) -> None:
        self.parts = parts
        self.ports = find_ports(parts, connect)
        self.arguments = {name: self._arguments_of(name) for name in parts}

        self._variable_shapes = {
            joined(name, path): np.shape(variable)
            for name, part in parts.items()
            for path, variable in leaves_by_path(part.initial_flow()).items()
        }
        self._port_shapes = {path: port.shape or () for path, port in self.ports.items()}
        self._traces: dict[Any, Dependence] = {}
        self._infer_port_shapes()
        while self._drop_unwanted_axes():
            self._infer_port_shapes()

    # The wiring.

    def port_of(self, signal: Signal) -> Port:
        """The port that a signal of the kind `PORT` enters."""
        (port,) = (port for port in self.ports_of(signal.part) if port.name == signal.name)
        return port

    def sources(self, port: Port) -> list[Signal]:
        """What each of a port's terms reads, after its delay."""
        sources = []
        for number, term in enumerate(port.terms):
            delays = () if term.delay is None else (_delay_name(port, number),)
            sources.append(self.source(term).delayed(*delays))
        return sources

    def source(self, term: Output) -> Signal:
        """What a term reads, before its delay."""
        part = source_part(term, self.parts)
        if part is None:
            return input_signal(term.path)
        _, _, path = term.path.partition(".")
        return Signal(Kind.OBSERVABLE, part, path)

    def delay_times(self) -> dict[str, Float[Array, ""]]:
        """The time of each delay by name: those within the parts, and those between them."""
        times = {}
        for name, part in self.parts.items():
            times |= {joined(name, own): lag.time for own, lag in part.lags().items()}
        for port in self.ports.values():
            for number, term in enumerate(port.terms):
                if term.delay is not None:
                    times[_delay_name(port, number)] = term.delay
        return times

    @functools.cached_property
    def input_names(self) -> list[str]:
        """The inputs that a user gives the system, in the order of their first mention."""
        names = []
        for port in self.ports.values():
            if not port.terms and port.path not in self.ignored_inputs:
                names.append(port.path)
            names += [source.name for source in self.sources(port) if source.kind is Kind.INPUT]
        return list(dict.fromkeys(names))

    def ports_of(self, part: str) -> list[Port]:
        """The inputs of one part."""
        return [port for port in self.ports.values() if port.part == part]

    def _arguments_of(self, name: str) -> tuple[PyTree[Signal], Any]:
        part = self.parts[name]

        def variable(path: str) -> Signal:
            return Signal(Kind.VARIABLE, name, path)

        flow = jax.tree.map_with_path(lambda keys, _: variable(path_of(keys)), part.initial_flow())

        inputs: dict[str, Any] = {}
        for port in self.ports_of(name):
            connected = Signal(Kind.PORT, name, port.name)
            inputs[port.name] = connected if port.terms else input_signal(port.path)
        for path in part.own_inputs():
            inputs[path] = input_signal(joined(name, path))
        for path, order in part.input_orders().items():
            inputs[path] = Jet(tuple(inputs[path].derivative(k) for k in range(order)))
        level = as_level(inputs)

        past = {}
        for own, lag in part.lags().items():
            then = {path: variable(path) for path in lag.paths}, level if lag.reads_input else None
            past[own] = jax.tree.map(operator.methodcaller("delayed", joined(name, own)), then)
        return flow, Recalled(level, past) if past else level

    # The shapes.

    def contribution(self, port: Port, term: Output, value: Array) -> Array:
        """What a term adds to a port, given the value that it reads."""
        columns = _columns_taken(port, term)
        if self.source(term).kind is Kind.INPUT and columns is not None and value.ndim == 0:
            value = jnp.broadcast_to(value, columns)  # One number may stand for a whole input.
        contribution = term.of(value)
        if port.shape is None or contribution.shape == port.shape:
            return contribution

        # A matrix with one row gives an axis of length 1.
        if contribution.size == 1:
            return jnp.broadcast_to(contribution.reshape(()), port.shape)
        if contribution.squeeze().shape == tuple(length for length in port.shape if length != 1):
            return contribution.reshape(port.shape)
        raise InputError(
            f'The Output "{term.path}" gives shape {contribution.shape}, but {port.path} takes '
            f"{port.shape}. Give it a matrix as its gain, or a function as through=."
        )

    def shape(self, signal: Signal) -> Shape:
        """The shape of a signal. That of an input is what its uses suggest."""
        if signal.kind in (Kind.VARIABLE, Kind.SLOPE):
            return self._variable_shapes[signal.path]
        if signal.kind is Kind.PORT:
            return self._port_shapes[self.port_of(signal).path]
        if signal.kind is Kind.INPUT:
            return self._input_shape(signal.name)

        shapes = self.trace(observables, signal.part).shapes
        if signal.name not in shapes:
            known = [joined(signal.part, path) for path in shapes]
            raise unknown("observable", signal.path, known)
        return shapes[signal.name]

    def zeros(self, signal: Signal) -> Array:
        """A stand-in for a signal whose value does not matter."""
        return jnp.zeros(self.shape(signal))

    def trace(self, equations: Equations, part: str) -> Dependence:
        """The shapes of a part's observables or slopes, and what they read."""
        arguments = jax.tree.map(lambda signal: _abstract(self.shape(signal)), self.arguments[part])
        key = (equations, part, *jax.tree.leaves(arguments))
        if key in self._traces:
            return self._traces[key]

        wanted = None
        if equations is observables:
            sources = [self.source(x) for port in self.ports.values() for x in port.terms]
            wanted = frozenset(source.name for source in sources if source.part == part)
        try:
            self._traces[key] = dependence(equations, self.parts[part], arguments, wanted)
        except SHAPE_ERRORS as error:
            raise self._untraceable_error(part, error) from error
        return self._traces[key]

    def _untraceable_error(self, part: str, error: Exception) -> InputError:
        ports = self.ports_of(part)
        given = ", ".join(f"{port.name} of shape {self._port_shapes[port.path]}" for port in ports)
        remedy = ""
        if any(port.shape is None for port in ports):
            remedy = " If it takes others, mend its connection, or give its class input_shapes()."
        first_line, _, _ = str(error).partition("\n")
        return InputError(
            f"{part} fails when it is given {given}: {first_line.rstrip('.')}.{remedy}"
        )

    def _input_shape(self, name: str) -> Shape:
        if name in self.ports:
            return self._port_shapes[name]
        part, _, path = name.partition(".")
        if part in self.parts:
            own = self.parts[part].own_inputs()[path]
            return jax.eval_shape(own, _abstract(())).shape

        uses = [
            (port, term)
            for port in self.ports.values()
            for term in port.terms
            if term.path == name and term.through is None
        ]
        for port, term in uses:
            columns = _columns_taken(port, term)
            if columns is not None:
                return columns
        # It must broadcast to each port that it goes to, so the smallest decides.
        shapes = [term.gain.shape if port.shape is None else port.shape for port, term in uses]
        return min(shapes, key=np.prod, default=())

    def _infer_port_shapes(self) -> None:
        """Give each port without a declared shape that of what is connected to it.

        An observable's shape may depend on that of its part's input, round a loop too. So the ports
        start as scalars, and each round carries what is known one part further.
        """
        undeclared = [port for port in self.ports.values() if port.shape is None]
        for _ in undeclared:
            before = dict(self._port_shapes)
            for port in undeclared:
                with contextlib.suppress(InputError):  # `check` raises it if it lasts.
                    self._port_shapes[port.path] = self._connected_shape(port)
            if self._port_shapes == before:
                break

    def _drop_unwanted_axes(self) -> bool:
        """Declare ports without their axes of length 1, where the part fails with those.

        A matrix of one row or one column gives such an axis. Only a part's equations can tell
        whether it wants one. The result is whether any port has changed.
        """
        squeezed = {}
        for path, port in self.ports.items():
            shape = self._port_shapes[path]
            if port.shape is None and 1 in shape and not self._can_trace(port.part):
                squeezed[path] = tuple(length for length in shape if length != 1)
        for path, shape in squeezed.items():
            self.ports[path] = self.ports[path]._replace(shape=shape)
            self._port_shapes[path] = shape
        return bool(squeezed)

    def _can_trace(self, part: str) -> bool:
        """Whether a part's vector field takes its inputs in the shapes that they have so far."""
        try:
            self.trace(slopes, part)
        except InputError:
            return False
        return True

    def _connected_shape(self, port: Port) -> Shape:
        """The shape of the sum of a port's terms."""
        shapes = []
        for term in port.terms:
            source = self.source(term)
            if source.kind is Kind.INPUT and term.through is not None:
                continue  # Nothing says what the function takes, until a run gives it that.
            contribution = functools.partial(self.contribution, port, term)
            try:
                shapes.append(jax.eval_shape(contribution, _abstract(self.shape(source))).shape)
            except InputError:
                raise
            except SHAPE_ERRORS as error:
                raise InputError(
                    f'through= fails on "{term.path}", of shape {self.shape(source)}: {error}'
                ) from error

        if len({shape for shape in shapes if np.prod(shape) > 1}) > 1:
            raise InputError(f"The outputs that {port.path} adds up have the shapes {shapes}.")
        return np.broadcast_shapes(*shapes)

    def check(self) -> None:
        """Refuse unknown observables, and shapes that do not fit."""
        for port in self.ports.values():
            self._connected_shape(port)
        for name in self.parts:
            # Where no shape is declared, only the part's equations can tell whether one fits.
            is_undeclared = not self.parts[name].input_shapes()
            if is_undeclared and self.has_known_shapes(name):
                self.trace(slopes, name)

    def has_known_shapes(self, part: str) -> bool:
        """Whether the shapes of a part's ports are certain before any input is seen."""
        for port in self.ports_of(part):
            is_from_parts = {source.kind for source in self.sources(port)} == {Kind.OBSERVABLE}
            is_guessed_scalar = port.shape is None and self._port_shapes[port.path] == ()
            if is_guessed_scalar and not is_from_parts:
                return False
        return True

    @functools.cached_property
    def ignored_inputs(self) -> list[str]:
        """The unconnected ports of which their parts read nothing, as with a free oscillator."""
        return [path for path, port in self.ports.items() if self._is_ignored(port)]

    def _is_ignored(self, port: Port) -> bool:
        if port.terms or port.shape is not None:
            return False
        try:
            traces = [self.trace(equations, port.part) for equations in (slopes, observables)]
        except InputError:  # It needs an input of some other shape.
            return False
        arguments = jax.tree.leaves(self.arguments[port.part])
        read = {arguments[place].plain for trace in traces for place in trace.all_reads}
        return input_signal(port.path) not in read


def _delay_name(port: Port, number: int) -> str:
    """The name of the delay of one of a port's terms."""
    return f"{port.path}.term.{number}"


def _columns_taken(port: Port, term: Output) -> Shape | None:
    """The shape that a term must read, if its gain is a matrix and not a factor for each unit."""
    is_matrix = term.gain.ndim == 2 and term.gain.shape != port.shape
    return term.gain.shape[1:] if is_matrix and term.through is None else None


def _abstract(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))
