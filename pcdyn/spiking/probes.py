"""Exercising the parts of projections that are users' own code, to see what they do."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcdyn.core.own_code import own_code
from pcdyn.core.parameters import Component
from pcdyn.spiking.elementwise import is_elementwise
from pcdyn.spiking.members import named
from pcdyn.spiking.neurons import AbstractNeuron
from pcdyn.spiking.placement import map_arrays
from pcdyn.spiking.rules import Ends
from pcdyn.spiking.wired import Synapses


class Probe(NamedTuple):
    """A rule, a kind of synapse or short-term plasticity, and a way to exercise it.

    Attributes:
        call: Calls all the methods of such a part, with one array as the value of every variable.
    """

    part: Component
    call: Callable[[Any, Array], Any]

    def on_one_place(self) -> Any:
        """What its methods give at a single synapse."""
        return self.call(map_arrays(lambda path, value: value.ravel()[:1], self.part), jnp.zeros(1))

    def is_elementwise(self) -> bool:
        """Whether its methods can be applied to one synapse at a time."""

        # The parameters are arguments, so that those that are arrays are tested too.
        def call(parameters: Component, value: Array) -> Any:
            return self.call(eqx.combine(parameters, self.part), value)

        parameters = eqx.filter(self.part, eqx.is_inexact_array)
        return is_elementwise(call, parameters, np.zeros(1, "float32"))


def projection_probes(parts: Mapping[str, Any]) -> list[Probe]:
    """A probe for each part of a circuit's projections that is a user's own code."""
    probes = []
    for synapses in named(parts, Synapses).values():
        for part in (synapses.synapse, synapses.short_term):
            if part is not None and own_code(part):
                probes.append(Probe(part, lambda part, value: part.probe(value)))

        rule = synapses.active_rule
        if rule is not None and own_code(rule):
            probes.append(
                _rule_probe(rule, ends_of(parts[synapses.source], parts[synapses.target]))
            )
    return probes


def ends_of(source: Any, target: AbstractNeuron) -> Ends:
    """What a rule can read of two populations."""
    of_source = source.readable() if isinstance(source, AbstractNeuron) else ()
    return Ends(of_source, target.readable())


def _rule_probe(rule: Component, ends: Ends) -> Probe:
    return Probe(rule, lambda rule, value: rule.probe(ends, value))
