"""A walk from the parts of a system back through all that they read.

It ends at variables and inputs, now or some delays ago. So a delayed observable is computed afresh
from the past variables, and every jump in it comes from a known edge of an input.

The walk would never end round a loop of observables that depend on their parts' inputs. With no
delay, such a loop has no order of evaluation, and is refused. With one, the system keeps an
observable of the loop as a variable of its own, an *echo*, whose past the walk can end at.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax

from pcdyn.core.errors import InputError
from pcdyn.systems.network import Network
from pcdyn.systems.rules import rule_for
from pcdyn.systems.signals import Delays, Kind, Signal

MAX_LAGS = 4096
"""The most earlier moments that a system may read."""


class PastNeeds(NamedTuple):
    """What is read of one earlier moment: the paths of variables, and whether any input is."""

    paths: tuple[str, ...] = ()
    reads_input: bool = False


class Plan(NamedTuple):
    """What a system needs from the solver.

    Attributes:
        past: What it reads of each earlier moment, by the delays that reach back to that.
        input_orders: For each input that it reads, how many of its value and derivatives.
        orders: The same for each signal that a rule computes.
        differentiated: The variables whose time derivatives a part reads.
        echoes: The observables that it keeps as variables.
    """

    past: dict[Delays, PastNeeds]
    input_orders: dict[str, int]
    orders: dict[Signal, int]
    differentiated: set[Signal]
    echoes: tuple[Signal, ...]


def echo_path(observable: Signal) -> str:
    """The path of the variable that holds an echo."""
    return f"{observable.path}.echo"


def make_plan(network: Network, instant: Collection[str] = ()) -> Plan:
    """Walk a network. The delays that `instant` names are taken to be 0."""
    echoes: tuple[Signal, ...] = ()
    while True:
        walk = _Walk(network, echoes, instant)
        try:
            for signal in [*jax.tree.leaves(network.arguments), *echoes]:
                walk.visit(signal)
        except _NeedsEcho as need:
            echoes += (need.observable,)
        else:
            return walk.plan


class _NeedsEcho(Exception):
    """The walk has gone round a loop with a delay, and must start again with this echo."""

    def __init__(self, observable: Signal) -> None:
        self.observable = observable


class _Walk:
    """A depth-first search, which fills in a plan."""

    def __init__(
        self, network: Network, echoes: tuple[Signal, ...], instant: Collection[str]
    ) -> None:
        self.network = network
        self.instant = instant
        self.plan = Plan(past={}, input_orders={}, orders={}, differentiated=set(), echoes=echoes)
        self.visited: set[Signal] = set()
        self.trail: list[Signal] = []  # Each of these reads the next.

    def visit(self, signal: Signal) -> None:
        """Add to the plan all that a signal needs."""
        if signal in self.visited:
            return
        if signal.undelayed in self.plan.echoes and self._lasting(signal):
            self._read_past(signal.delays, echo_path(signal))
            return
        rule = rule_for(signal, self.network)
        if rule is None:
            self._read_given(signal)
            return

        self._check_for_loop(signal)
        if signal.kind is Kind.VARIABLE:
            self.plan.differentiated.add(signal.plain)
        orders = self.plan.orders
        orders[signal.plain] = max(orders.get(signal.plain, 0), signal.order + 1)
        self.trail.append(signal)
        for sources in rule.motion():
            for source in sources:
                self.visit(source)
        self.trail.pop()
        self.visited.add(signal)

    def _read_given(self, signal: Signal) -> None:
        is_input = signal.kind is Kind.INPUT
        if is_input:
            orders = self.plan.input_orders
            orders[signal.name] = max(orders.get(signal.name, 0), signal.order + 1)
        if signal.delays:
            self._read_past(signal.delays, None if is_input else signal.path)

    def _read_past(self, delays: Delays, path: str | None) -> None:
        """Note a read of a past variable or, without a path, of the past input."""
        needs = self.plan.past.get(delays, PastNeeds())
        if path is None:
            needs = needs._replace(reads_input=True)
        elif path not in needs.paths:
            needs = needs._replace(paths=(*needs.paths, path))
        self.plan.past[delays] = needs
        if len(self.plan.past) > MAX_LAGS:
            raise InputError(
                f"This system reads over {MAX_LAGS:,} earlier moments, one for each route through "
                "its delays. Use fewer delays, or connect states in place of errors."
            )

    def _lasting(self, signal: Signal) -> list[str]:
        """The signal's delays that take any time."""
        return [delay for delay in signal.delays if delay not in self.instant]

    def _check_for_loop(self, signal: Signal) -> None:
        """Raise if the walk has come back to a signal, and would go round for ever."""
        for place, earlier in enumerate(self.trail):
            # Each round that needs one derivative less comes nearer to the variables themselves.
            if earlier.plain != signal.plain or signal.order < earlier.order:
                continue

            loop = self.trail[place:]
            if self._lasting(signal) == self._lasting(earlier):
                raise InputError(
                    f"{_spelled_out(loop)} is a loop with no delay, in which each signal depends "
                    "on the one before it at the same instant. Give a connection a delay, or take "
                    "a variable such as a state in place of an error."
                )
            values = [x for x in loop if x.kind is Kind.OBSERVABLE and x.order == 0]
            if not values or signal.order > earlier.order:
                raise InputError(
                    f"{_spelled_out(loop)} is a loop that feeds a signal its own past time "
                    "derivatives, which a run does not keep. Use a lower order, or put a variable "
                    "with its own time constant in the loop."
                )
            raise _NeedsEcho(values[0].undelayed)


def _spelled_out(loop: list[Signal]) -> str:
    """A loop in the direction in which signals flow, as "a.error → b → b.error → a → a.error"."""
    flowing = [signal for signal in reversed(loop) if signal.kind in (Kind.OBSERVABLE, Kind.PORT)]
    names = [x.part if x.kind is Kind.PORT else x.path + "′" * x.order for x in flowing]
    return " → ".join([*names, *names[:1]])
