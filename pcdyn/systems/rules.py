"""How each signal of a system is computed from others."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array

from pcdyn.systems.dependence import observables, slopes
from pcdyn.systems.network import Network
from pcdyn.systems.signals import RUNNING, Kind, Signal


class Rule(NamedTuple):
    """A signal is the time derivative of this `order` of ``function(values of the sources)``."""

    function: Callable[[Sequence[Array]], Array]
    sources: list[Signal]
    order: int

    def motion(self) -> list[list[Signal]]:
        """The sources, then their first derivatives, and so on, as the chain rule needs them."""
        orders = range(self.order + 1)
        return [[source.derivative(order) for source in self.sources] for order in orders]


def rule_for(signal: Signal, network: Network) -> Rule | None:
    """How to compute a signal, or None for a variable or an input, which the solver gives."""
    if signal.kind is Kind.INPUT or (signal.kind is Kind.VARIABLE and signal.order == 0):
        return None
    if signal.kind is Kind.VARIABLE:
        rule = _derivative_of_variable(signal)
    elif signal.kind is Kind.PORT:
        rule = _sum_of_outputs(signal, network)
    else:
        rule = _result_of_part(signal, network)

    # A delayed signal is computed in the same way, from its sources as they were then.
    return rule._replace(sources=[source.delayed(*signal.delays) for source in rule.sources])


def _derivative_of_variable(signal: Signal) -> Rule:
    slope = Signal(Kind.SLOPE, signal.part, signal.name)
    if not signal.delays:
        return Rule(operator.itemgetter(0), [slope], signal.order - 1)
    return Rule(lambda values: values[0] * values[1], [slope, RUNNING], signal.order - 1)


def _sum_of_outputs(signal: Signal, network: Network) -> Rule:
    port = network.port_of(signal)

    def total(values: Sequence[Array]) -> Array:
        pairs = zip(port.terms, values, strict=True)
        first, *others = [network.contribution(port, term, value) for term, value in pairs]
        return sum(others, first)

    return Rule(total, network.sources(port), signal.order)


def _result_of_part(signal: Signal, network: Network) -> Rule:
    """An observable or a slope. Its sources are just the arguments that the part's trace reads."""
    equations = observables if signal.kind is Kind.OBSERVABLE else slopes
    arguments, structure = jax.tree.flatten(network.arguments[signal.part])
    places = network.trace(equations, signal.part).reads[signal.name]

    def result(values: Sequence[Array]) -> Array:
        # The other arguments only feed results that are dropped, and may not be known yet.
        leaves = [network.zeros(argument) for argument in arguments]
        for place, value in zip(places, values, strict=True):
            leaves[place] = value
        flow, drive = jax.tree.unflatten(structure, leaves)
        return equations(network.parts[signal.part], flow, drive)[signal.name]

    return Rule(result, [arguments[place] for place in places], signal.order)
