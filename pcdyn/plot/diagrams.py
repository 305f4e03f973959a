"""A model as nodes and edges, with no thought of where they go."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.plot.style import BLUE, GREEN, GREY
from pcdyn.predictive import wiring
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import AbstractLayer
from pcdyn.predictive.priors import Cauchy, Gaussian
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractNeuron, AbstractPopulation
from pcdyn.spiking.projection import Synapses


class Node(NamedTuple):
    """A box's lines below its name, and its colour. An input has none."""

    lines: list[str]
    colour: str | None


class Edge(NamedTuple):
    """An arrow, which points downwards unless it closes a cycle. Its label may have lines."""

    source: str
    target: str
    label: str
    inhibits: bool = False


class Diagram(NamedTuple):
    """Nodes by name from the bottom up, edges, and a line that says how to read them."""

    nodes: dict[str, Node]
    edges: list[Edge]
    key: str


def diagram_of(model: Any) -> Diagram:
    """What `graph` shows of a model."""
    if isinstance(model, Circuit):
        return _circuit(model)
    if not isinstance(model, Hierarchy):
        raise InputError(f"graph draws a Hierarchy or a Circuit, not a {type(model).__name__}.")
    shapes, edges = wiring.input_shapes(model.parts), []
    nodes = {name: Node([_counted(shape, "value")], None) for name, shape in shapes.items()}
    for name, below in model.below.items():
        layer = model.parts[name]
        adapting = {x.split(".")[1] for x in model.adaptation if x.startswith(f"{name}.")}
        nodes[name] = _layer(layer, sorted(adapting))
        label = "" if layer.delay is None else f"delay {_span(layer.delay)}"
        edges += [Edge(name, level, label) for level in below]
    return Diagram(nodes, edges, "Arrows carry predictions")


def _layer(layer: AbstractLayer, adapting: list[str]) -> Node:
    rest = jax.eval_shape(layer.at_rest, jax.ShapeDtypeStruct(layer.size, "float32"))
    if rest.velocity is None:
        motion, colour = "massless", GREY
    else:
        mass = getattr(layer, "mass", None)
        motion, colour = "with mass" if mass is None else f"mass {_span(mass)}", BLUE
    lines = [f"{_counted(layer.size, 'unit')}, {motion}"]
    if isinstance(prior := layer.prior, Gaussian):
        lines.append(f"prior Gaussian({_span(prior.mean)}, {_span(prior.sigma)})")
    elif isinstance(prior, Cauchy):
        lines.append(f"prior Cauchy({_span(prior.scale)})")
    elif prior is not None:
        lines.append(f"prior {getattr(prior, '__name__', type(prior).__name__)}")
    if layer.error_time is not None:
        lines.append(f"error neurons, time {_span(layer.error_time)}")
    if layer.temperature is not None:
        lines.append(f"temperature {_span(layer.temperature)}")
    if adapting:
        lines.append(f"adapts {', '.join(adapting)}")
    return Node(lines, colour)


def _circuit(circuit: Circuit) -> Diagram:
    nodes, edges = {}, []
    for name, part in circuit.parts.items():
        kind = type(part).__name__
        if isinstance(part, AbstractNeuron):
            nodes[name] = Node([_counted(part.shape, f"{kind} cell")], BLUE)
        elif isinstance(part, AbstractPopulation):
            nodes[name] = Node([_counted(part.shape, "spike source")], None)
        elif isinstance(part, AbstractModulator):
            nodes[name] = Node([kind + ", per cell" * part.per_cell], GREEN)
            edges += [Edge(x.population, name, x.variable) for x in part.readings() if x.path]
            edges += [Edge(name, x, "current") for x in part.currents(part.first_flow())]
        elif isinstance(part, Synapses):
            label = "\n".join([name, *_slices(part), *_projection(part)])
            edges.append(Edge(part.source, part.target, label, part.sign == -1))
    for part in circuit.parts.values():
        if isinstance(part, Thinning):
            nodes[part.population].lines.append(f"keeps {_span(part.keep)} of its spikes")
    return Diagram(
        nodes, edges, "Arrows carry spikes" + ". Dots inhibit" * any(x[3] for x in edges)
    )


def _slices(part: Synapses) -> Iterator[str]:
    """The cells from the first with a synapse to the last, where that is not all of them."""
    wiring = part.wiring
    fan_out = np.diff(wiring.by_source.starts).reshape(-1, wiring.lags).sum(axis=1)
    ends = [("from", part.source, fan_out), ("to", part.target, wiring.fan_in())]
    for way, name, counts in ends if wiring.kernels is None else ():
        first, last = np.flatnonzero(counts)[[0, -1]]
        if last + 1 - first < len(counts):
            yield f"{way} {name}[{first or ''}:{last + 1 if last + 1 < len(counts) else ''}]"


def _projection(part: Synapses) -> list[str]:
    kind = type(part.filter).__name__.lower() if part.filter else "jump"
    facts = [
        _counted((part.wiring.synapses.size,), "signed " * (part.sign is None) + kind),
        part.reversal is not None and f"reversal {_span(part.reversal)} mV",
        part.delay and f"delay {_span(part.delays)} ms",
        part.short_term and type(part.short_term).__name__,
        part.rule and type(part.rule).__name__ + " (frozen)" * part.frozen,
        part.modulator and f"modulated by {part.modulator}",
    ]
    return list(filter(None, facts))


def _counted(shape: tuple[int, ...], noun: str) -> str:
    return f"{' × '.join(f'{n:,}' for n in shape or (1,))} {noun}" + "s" * (math.prod(shape) != 1)


def _span(values: Any) -> str:
    return " to ".join(dict.fromkeys(f"{x:.3g}" for x in (np.min(values), np.max(values))))
