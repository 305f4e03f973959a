"""The values of a system's signals at one time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from pcdyn.core.jets import derivative_along, terms_of
from pcdyn.core.model import as_recalled
from pcdyn.core.paths import leaves_by_path
from pcdyn.systems.network import Network
from pcdyn.systems.plan import Plan, echo_path
from pcdyn.systems.rules import rule_for
from pcdyn.systems.signals import Kind, Signal, lag_name


class Moment:
    """Computes each signal when it is first asked for, from the system's flow and its drive."""

    def __init__(self, network: Network, plan: Plan, flow: PyTree[Array], drive: Any) -> None:
        self.network = network
        self.plan = plan
        self.variables = leaves_by_path(flow)
        self.level, self.past = as_recalled(drive)
        self.values: dict[Signal, Array] = {}

    def arguments(self, part: str) -> tuple[PyTree[Array], Any]:
        """The flow and the drive of a part."""
        return jax.tree.map(self.value, self.network.arguments[part])

    def value(self, signal: Signal) -> Array:
        """A signal's value."""
        if signal not in self.values:
            self.values[signal] = jnp.asarray(self._computed(signal), float)
        return self.values[signal]

    def _computed(self, signal: Signal) -> Any:
        if signal.delays and signal.undelayed in self.plan.echoes:
            variables, _ = self._given_at(signal)
            return variables[echo_path(signal)]
        rule = rule_for(signal, self.network)
        if rule is not None:
            return derivative_along(rule.function, jax.tree.map(self.value, rule.motion()))

        variables, level = self._given_at(signal)
        if signal.kind is Kind.VARIABLE:
            return variables[signal.path]
        if signal.name in self.network.ignored_inputs:
            return 0.0
        # A level that is no dictionary is the value of every input.
        given = level[signal.name] if isinstance(level, Mapping) else level
        return terms_of(given, signal.order + 1, signal.name)[signal.order]

    def _given_at(self, signal: Signal) -> tuple[dict[str, Array], Any]:
        """The variables by path, and the level of the inputs, at the time that a signal reads."""
        if signal.delays:
            return self.past[lag_name(signal.delays)]
        return self.variables, self.level
