"""Plasticity rules: what one synapse does at its spikes, and between them."""

from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import Component, Numbers, parameter

Scalar = Float[Array, ""]
PerSynapse = Float[Numbers, "..."]
"""One number, or one for each synapse, target or source."""
Changes = dict[str, ArrayLike]
"""New values for a rule's variables, and the change in weight under "change"."""

# A `Synapse` or its projection has these already, so a rule's traces and variables cannot.
# "source" and "target" are allowed: they only hide a neuron's variables from such a rule.
_RESERVED_NAMES = {"weight", "change", "count", "time", "current", "activation"}


class Trace(NamedTuple):
    """A per-neuron variable that decays with `tau`, in ms, and rises by 1 at each spike.

    With `nearest`, a spike sets it to 1, so that it remembers only the last.
    """

    tau: ArrayLike
    nearest: bool = False


class Synapse(SimpleNamespace):
    """One synapse, as a rule sees it. The rule's variables and traces are attributes too.

    Attributes:
        weight: The weight's magnitude.
        count: At a spike: how many arrive in this step. A `SpikeSource` can emit several.
        time: The time in ms. In float32, a rule that reads it is refused after 8 million steps,
            which is all that it resolves. Traces have no such limit.
        target: The variables of the postsynaptic neuron, as in ``synapse.target["v"]``, and its
            "output" if it has one.
        source: The same for the presynaptic neuron.
        current: The whole projection's current into the target, in this step, with its sign.
    """


class Ends(NamedTuple):
    """The names of what a rule can read of the neurons at the two ends of a synapse."""

    source: tuple[str, ...]
    target: tuple[str, ...]


class _NeuronVariables(dict[str, Any]):
    """`synapse.target` in a probe, which names the choices when a rule asks for another."""

    def __init__(self, end: str, names: tuple[str, ...], value: Any) -> None:
        super().__init__(dict.fromkeys(names, value))
        self.end = end

    def __missing__(self, name: str) -> Any:
        raise unknown(f"variable of the {self.end}", name, self)


class _StandIn:
    """A `Synapse` in a probe. It notes in `were_read` which of its attributes a rule asks for."""

    def __init__(self, attributes: dict[str, Any], were_read: set[str]) -> None:
        self._attributes = attributes
        self._were_read = were_read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries look for their hooks.
            raise AttributeError(name)
        if name not in self._attributes:
            raise AttributeError(f'A synapse has no "{name}" here, but {list(self._attributes)}.')
        self._were_read.add(name)
        return self._attributes[name]


class AbstractRule(Component):
    """A plasticity rule. Subclass it to add your own, which runs as fast as those built in.

    `on_pre` and `on_post` work elementwise. They return new values for any of the rule's
    `variables`, and the change in weight under "change". `vector_field` returns rates for the same.
    The engine does the rest: signs, masks, modulation, sharing, clipping and normalisation.

    Within a step, `vector_field` comes first, and then presynaptic spikes. A trace rises after its
    own side's method. Each parameter is one number, or one for each synapse, target or source.
    """

    variables: ClassVar[tuple[str, ...]] = ()
    """The names of the per-synapse variables. They start at 0."""

    def pre_traces(self) -> dict[str, Trace]:
        """The traces of presynaptic spikes, by name."""
        return {}

    def post_traces(self) -> dict[str, Trace]:
        """The traces of postsynaptic spikes, by name."""
        return {}

    def on_pre(self, synapse: Synapse) -> Changes:
        """What happens when presynaptic spikes arrive."""
        return {}

    def on_post(self, synapse: Synapse) -> Changes:
        """What happens when the postsynaptic neuron spikes."""
        return {}

    def vector_field(self, synapse: Synapse) -> Changes:
        """What happens between spikes: rates per ms. With it, each step visits every synapse."""
        return {}

    @property
    def has_vector_field(self) -> bool:
        """Whether its class defines `vector_field`."""
        return type(self).vector_field is not AbstractRule.vector_field

    def largest_weight(self) -> ArrayLike:
        """Weights are clipped to lie between 0 and this, or within ± this if they are signed."""
        return jnp.inf

    def probe(self, ends: Ends, value: Any) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it.

        `value` is the array that stands for each variable and trace.
        """
        _check_declarations(self)
        reactions = reactions_of(self, ends, value)
        return reactions.changes, self.largest_weight(), self.pre_traces(), self.post_traces()


class Reactions(NamedTuple):
    """What the methods of a rule do.

    Attributes:
        changes: What each returns, by its name.
        were_read: The attributes of the synapse that any of them reads.
    """

    changes: dict[str, Changes]
    were_read: set[str]


class PCL(AbstractRule):
    """The rule of Predictive Coding Light (N'dri et al., 2025), with soft bounds.

    At a postsynaptic spike, over the presynaptic spikes since the one before it:

        P = Σ exp(−(t_spike − t_pre) / tau),    D = Σ exp(−(t_pre − t_previous) / tau)
        Δw = rate [(w_max − w) P − w D]

    Args:
        tau: The width of both windows, in ms.
        w_max: The weight that potentiation tends to. It is not a clip.
        rate: The learning rate, f η in the paper's terms. It is a factor for each spike, without
            a unit.
    """

    tau: PerSynapse = parameter(above=0)
    w_max: PerSynapse = parameter(above=0)
    rate: PerSynapse = parameter(at_least=0)

    # "depression" is D so far, and "snapshot" the presynaptic trace at the last postsynaptic spike.
    variables: ClassVar = ("depression", "snapshot")

    def pre_traces(self) -> dict[str, Trace]:
        return {"pre": Trace(self.tau)}

    def post_traces(self) -> dict[str, Trace]:
        return {"post": Trace(self.tau, nearest=True)}

    def on_pre(self, synapse: Synapse) -> Changes:
        return {"depression": synapse.depression + synapse.count * synapse.post}

    def on_post(self, synapse: Synapse) -> Changes:
        # The snapshot, decayed since the last spike, is the part of the trace that came before it.
        potentiation = synapse.pre - synapse.snapshot * synapse.post
        w = synapse.weight
        change = self.rate * ((self.w_max - w) * potentiation - w * synapse.depression)
        return {"change": change, "depression": 0.0, "snapshot": synapse.pre}


class STDP(AbstractRule):
    """Classic additive STDP over all pairs of spikes (Song, Miller and Abbott, 2000).

    Args:
        a_plus: The gain in weight when a presynaptic spike comes just before a postsynaptic one.
        a_minus: The loss when it comes just after.
        w_max: Weights are clipped to lie between 0 and this.
        tau_plus: The width of the window of potentiation, in ms.
        tau_minus: The width of the window of depression, in ms.
    """

    a_plus: PerSynapse = parameter()
    a_minus: PerSynapse = parameter()
    w_max: PerSynapse = parameter(above=0)
    tau_plus: PerSynapse = parameter(20.0, above=0)
    tau_minus: PerSynapse = parameter(20.0, above=0)

    def pre_traces(self) -> dict[str, Trace]:
        return {"pre": Trace(self.tau_plus)}

    def post_traces(self) -> dict[str, Trace]:
        return {"post": Trace(self.tau_minus)}

    def on_pre(self, synapse: Synapse) -> Changes:
        return {"change": -self.a_minus * synapse.count * synapse.post}

    def on_post(self, synapse: Synapse) -> Changes:
        return {"change": self.a_plus * synapse.pre}

    def largest_weight(self) -> ArrayLike:
        return self.w_max


def reactions_of(rule: AbstractRule, ends: Ends, value: Any, /, **others: Any) -> Reactions:
    """Call a rule's methods on a synapse in which everything but the `others` has one value."""
    attributes = {
        "time": jnp.zeros(()),
        "source": _NeuronVariables("source", ends.source, value),
        "target": _NeuronVariables("target", ends.target, value),
    }
    own = (*rule.variables, *rule.pre_traces(), *rule.post_traces())
    attributes |= dict.fromkeys(("weight", "current", *own), value) | others

    were_read: set[str] = set()
    at_spike = _StandIn(attributes | {"count": value}, were_read)
    changes = {
        "on_pre": returned_dict(rule.on_pre, at_spike),
        "on_post": returned_dict(rule.on_post, at_spike),
        "vector_field": returned_dict(rule.vector_field, _StandIn(attributes, were_read)),
    }
    for name in [name for changed in changes.values() for name in changed]:
        if name not in ("change", *rule.variables):
            raise unknown("variable of the rule", name, ("change", *rule.variables))
    return Reactions(changes, were_read - set(own))


def _check_declarations(rule: AbstractRule) -> None:
    """Refuse variables and traces that the engine could not keep."""
    kind = type(rule).__name__
    if isinstance(rule.variables, str):
        raise InputError(f'{kind}.variables must be a tuple: ("{rule.variables}",), with a comma.')

    pre_traces = returned_dict(rule.pre_traces)
    post_traces = returned_dict(rule.post_traces)
    names = [*pre_traces, *post_traces, *rule.variables]
    are_distinct = len(set(names)) == len(names)
    are_allowed = all(name.isidentifier() and name not in _RESERVED_NAMES for name in names)
    if not (are_distinct and are_allowed):
        raise InputError(
            f"The traces and variables of {kind} need distinct Python names, "
            f"none of them among {', '.join(sorted(_RESERVED_NAMES))}."
        )

    for name, trace in (pre_traces | post_traces).items():
        if not _is_valid_trace(trace):
            raise InputError(f'In {kind}, "{name}" must be a Trace(tau=...), with tau above 0.')


def _is_valid_trace(trace: Any) -> bool:
    if not isinstance(trace, Trace):
        return False
    # A tau that JAX is tracing has no value yet. The run checks that one.
    return is_traced(trace) or bool(np.all(np.greater(trace.tau, 0)))
