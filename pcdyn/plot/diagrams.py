"""Which nodes and arrows a model has, and what they say. `layout.py` decides where they go."""

import math
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from pcdyn.core.errors import InputError
from pcdyn.core.inputs import AbstractInput
from pcdyn.core.model import AbstractModel
from pcdyn.core.outputs import Output
from pcdyn.core.paths import leaves_by_path
from pcdyn.core.printing import brief
from pcdyn.plot.style import BLUE, GREEN, GREY
from pcdyn.predictive.attention import InputName
from pcdyn.predictive.coordinates import source_of_cause
from pcdyn.predictive.generalised import Generalised
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import AbstractLayer
from pcdyn.predictive.priors import Cauchy, Gaussian
from pcdyn.predictive.wiring import input_shapes
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.wired import Synapses
from pcdyn.systems.ports import find_ports
from pcdyn.systems.system import System

_MAX_LINES_OF_PART = 6


class Node(NamedTuple):
    """A layer, a population, a modulator or an input.

    Attributes:
        details: The lines of text under its name.
        colour: The colour of its box. An input has none.
    """

    details: list[str]
    colour: str | None


class Arrow(NamedTuple):
    """An arrow between two nodes, by their names. Its label may be empty, or have several lines."""

    source: str
    target: str
    label: str
    inhibits: bool = False


class Diagram(NamedTuple):
    """All that `graph` shows of a model.

    Attributes:
        nodes: The nodes by name, in the model's order.
        arrows: The arrows between them.
        legend: A line that says what the arrows mean.
    """

    nodes: dict[str, Node]
    arrows: list[Arrow]
    legend: str


def diagram_of(model: Hierarchy | System | Circuit) -> Diagram:
    """The diagram of a hierarchy, a system or a circuit. Any other model is refused."""
    if isinstance(model, Circuit):
        return _circuit_diagram(model)
    if isinstance(model, Hierarchy):
        return _hierarchy_diagram(model)
    if isinstance(model, System):
        return _system_diagram(model)
    raise InputError(
        f"graph draws a Hierarchy, a System or a Circuit, not a {type(model).__name__}."
    )


def _system_diagram(system: System) -> Diagram:
    """A node for each input and part, and an arrow for each term of each connection."""
    shapes = system.input_shapes()
    nodes = {}
    arrows = []
    for port in find_ports(system.parts, system.connect).values():
        # Only a part with several inputs needs to be told which one an arrow enters.
        entered = [] if port.path == port.part else [f"to {port.name}"]
        if port.path in shapes:
            # The input has the part's own name, which one node already takes.
            name = f"input.{port.path}"
            nodes[name] = Node([_counted(shapes[port.path], "value")], colour=None)
            arrows.append(Arrow(name, port.part, "\n".join(entered)))
        for term in port.terms:
            source, _, observable = term.path.partition(".")
            if source not in system.parts:
                nodes[source] = Node([_counted(shapes[source], "value")], colour=None)
            lines = [observable, *_output_lines(term), *entered]
            arrows.append(Arrow(source, port.part, "\n".join(filter(None, lines))))

    nodes |= {name: _part_node(part) for name, part in system.parts.items()}
    return Diagram(nodes, arrows, "Arrows carry outputs")


def _part_node(part: AbstractModel) -> Node:
    """A part of a system: its class, and a line for each of its layers, parts or variables."""
    colour = GREEN
    if isinstance(part, Hierarchy):
        layers = {name: _layer_node(layer, adapting=[]) for name, layer in part.parts.items()}
        lines = [f"{name}: {node.details[0]}" for name, node in layers.items()]
        colour = BLUE if any(node.colour == BLUE for node in layers.values()) else GREY
    elif isinstance(part, System):
        lines = [f"{name}: {type(inner).__name__}" for name, inner in part.parts.items()]
    else:
        variables = leaves_by_path(part.initial_flow()).items()
        lines = [f"{path or 'flow'}: {_counted(np.shape(x), 'value')}" for path, x in variables]

    if len(lines) > _MAX_LINES_OF_PART:
        shown = _MAX_LINES_OF_PART - 1
        lines = [*lines[:shown], f"and {len(lines) - shown} more"]
    return Node([type(part).__name__, *lines], colour)


def _output_lines(output: Output) -> list[str]:
    """Lines on what a connection does to its signal, in the order in which it does them."""
    lines = []
    if output.delay is not None:
        lines.append(f"delay {_value_range(output.delay)}")
    if output.through is not None:
        lines.append(f"through {brief(output.through)}")
    if output.gain.ndim > 1:
        lines.append(_counted(output.gain.shape, "gain"))
    elif np.any(output.gain != 1):
        lines.append(f"gain {_value_range(output.gain)}")
    if np.any(output.offset):
        lines.append(f"offset {_value_range(output.offset)}")
    return lines


def _hierarchy_diagram(hierarchy: Hierarchy) -> Diagram:
    """A node for each input and layer, and an arrow from each layer to each level it predicts."""
    nodes = {}
    for name, shape in input_shapes(hierarchy.parts).items():
        nodes[name] = Node([_counted(shape, "value")], colour=None)

    arrows = []
    for name, levels_below in hierarchy.below.items():
        layer = hierarchy.parts[name]
        nodes[name] = _layer_node(layer, _adapting_parameters(hierarchy, name))
        label = "" if layer.delay is None else f"delay {_value_range(layer.delay)}"
        arrows += [Arrow(name, level, label) for level in levels_below]
        if layer.takes_cause:
            source, place = source_of_cause(hierarchy.parts, name)
            if place is None:  # No prediction carries it.
                arrows.append(Arrow(source, name, "cause"))
        if isinstance(layer.sigma, InputName):
            arrows.append(Arrow(layer.sigma.name, name, "sets sigma"))
    return Diagram(nodes, arrows, "Arrows carry predictions")


def _adapting_parameters(hierarchy: Hierarchy, layer: str) -> list[str]:
    """The names of a layer's parameters that adapt: "predict" for the path "u1.predict.weight"."""
    paths = [path for path in hierarchy.adaptation if path.startswith(f"{layer}.")]
    return sorted({path.split(".")[1] for path in paths})


def _layer_node(layer: AbstractLayer, adapting: list[str]) -> Node:
    # A user's layer may have inertia without a field called `mass`. What tells is whether its
    # state includes a velocity.
    at_rest = jax.eval_shape(layer.at_rest, jax.ShapeDtypeStruct(layer.size, "float32"))
    has_inertia = at_rest.velocity is not None
    mass = getattr(layer, "mass", None)
    if isinstance(layer, Generalised):
        motion = f"generalised, order {layer.order}"
    elif not has_inertia:
        motion = "massless"
    elif mass is None:
        motion = "with mass"
    else:
        motion = f"mass {_value_range(mass)}"

    details = [f"{_counted(layer.size, 'unit')}, {motion}"]
    if layer.has_dynamics:
        details.append("dynamics with a cause" if layer.takes_cause else "dynamics")
    if isinstance(layer.sigma, AbstractInput):
        details.append(f"sigma {type(layer.sigma).__name__}")
    if layer.prior is not None:
        details.append(f"prior {_prior_name(layer.prior)}")
    if layer.error_time is not None:
        details.append(f"error neurons, time {_value_range(layer.error_time)}")
    if layer.temperature is not None:
        details.append(f"temperature {_value_range(layer.temperature)}")
    if adapting:
        details.append(f"adapts {', '.join(adapting)}")
    return Node(details, BLUE if has_inertia else GREY)


def _prior_name(prior: object) -> str:
    """A built-in prior with its parameters, or the name of a user's function or class."""
    if isinstance(prior, Gaussian):
        return f"Gaussian({_value_range(prior.mean)}, {_value_range(prior.sigma)})"
    if isinstance(prior, Cauchy):
        return f"Cauchy({_value_range(prior.scale)})"
    return getattr(prior, "__name__", type(prior).__name__)


def _circuit_diagram(circuit: Circuit) -> Diagram:
    """A node for each population and modulator, and an arrow for each projection."""
    nodes = {}
    arrows = []
    for name, part in circuit.parts.items():
        kind = type(part).__name__
        if isinstance(part, AbstractNeuron):
            nodes[name] = Node([_counted(part.shape, f"{kind} cell")], BLUE)
        elif isinstance(part, AbstractPopulation):
            nodes[name] = Node([_counted(part.shape, "spike source")], colour=None)
        elif isinstance(part, AbstractModulator):
            nodes[name] = Node([f"{kind}, per cell" if part.per_cell else kind], GREEN)
            arrows += _modulator_arrows(name, part)
        elif isinstance(part, Synapses):
            label = "\n".join([name, *_slice_lines(part), *_synapse_lines(part)])
            arrows.append(Arrow(part.source, part.target, label, inhibits=part.sign == -1))

    # A thinning has no node. It adds a line to its population's, once all of those exist.
    for part in circuit.parts.values():
        if isinstance(part, Thinning):
            nodes[part.population].details.append(f"keeps {_value_range(part.keep)} of its spikes")

    is_continuous = any(isinstance(x, Synapses) and x.continuous for x in circuit.parts.values())
    legend = "Arrows are projections" if is_continuous else "Arrows carry spikes"
    if any(arrow.inhibits for arrow in arrows):
        legend += ". Dots inhibit"
    return Diagram(nodes, arrows, legend)


def _modulator_arrows(name: str, modulator: AbstractModulator) -> list[Arrow]:
    """An arrow from each population that a modulator reads, and to each that it sends a current."""
    arrows = []
    for reading in modulator.readings():
        if reading.path:  # Without one, it reads the signal that `simulate` is given.
            arrows.append(Arrow(reading.population, name, reading.variable))
    # Only the keys matter here, so the currents of any moment will do.
    for population in modulator.currents(modulator.first_flow()):
        arrows.append(Arrow(name, population, "current"))
    return arrows


def _slice_lines(synapses: Synapses) -> list[str]:
    """Lines such as "from cells[:800]", for each end of a projection that leaves out some cells."""
    wiring = synapses.wiring
    if wiring.kernels is not None:  # A cell outside all receptive fields was not sliced off.
        return []

    # `by_source` has a row of synapses for each pair of a source cell and a lag.
    row_lengths = np.diff(wiring.by_source.starts)
    fan_out = row_lengths.reshape(-1, wiring.lags).sum(axis=1)
    sources = _connected_slice(fan_out)
    targets = _connected_slice(wiring.fan_in())

    lines = []
    if sources is not None:
        lines.append(f"from {synapses.source}[{sources}]")
    if targets is not None:
        lines.append(f"to {synapses.target}[{targets}]")
    return lines


def _connected_slice(synapse_counts: np.ndarray) -> str | None:
    """The smallest slice that holds every cell with a synapse, as "2:5". None if it is all."""
    connected = np.flatnonzero(synapse_counts)
    start = connected[0]
    stop = connected[-1] + 1
    if stop - start == len(synapse_counts):
        return None

    start_text = "" if start == 0 else str(start)
    stop_text = "" if stop == len(synapse_counts) else str(stop)
    return f"{start_text}:{stop_text}"


def _synapse_lines(synapses: Synapses) -> list[str]:
    """Lines on a projection's synapses: their number and kind, delays and plasticity."""
    kind = synapses.kind_name
    if synapses.continuous == "graded" or synapses.synapse is not None:  # These names are no nouns.
        kind += " synapse"
    if synapses.sign is None:
        kind = f"signed {kind}"

    lines = [_counted((synapses.wiring.synapses.size,), kind)]
    if synapses.port is not None:
        lines.append(f"at port {synapses.port}")
    if synapses.reversal is not None:
        lines.append(f"reversal {_value_range(synapses.reversal)} mV")
    if any(synapses.delays):
        lines.append(f"delay {_value_range(synapses.delays)} ms")
    if synapses.short_term:
        lines.append(type(synapses.short_term).__name__)
    if synapses.rule:
        rule = type(synapses.rule).__name__
        lines.append(f"{rule} (frozen)" if synapses.frozen else rule)
    if synapses.modulator:
        lines.append(f"modulated by {synapses.modulator}")
    return lines


def _counted(shape: tuple[int, ...], noun: str) -> str:
    """A shape and a noun as text, such as "3 × 2 units" or "1 unit"."""
    lengths = " × ".join(f"{length:,}" for length in shape or (1,))
    return f"{lengths} {noun}" if math.prod(shape) == 1 else f"{lengths} {noun}s"


def _value_range(values: ArrayLike) -> str:
    """The lowest and the highest value as "0.1 to 0.3", or one number if they print alike."""
    low = f"{np.min(values):.3g}"
    high = f"{np.max(values):.3g}"
    return low if low == high else f"{low} to {high}"
