"""Plasticity rules: what one synapse does at a presynaptic and at a postsynaptic spike."""

from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError, returned_dict, unknown
from pcdyn.core.faults import is_traced
from pcdyn.core.parameters import Component, Numbers, parameter, require_scalars

Scalar = Float[Array, ""]
Changes = dict[str, ArrayLike]
"""New values for a rule's variables, and the change in weight under "change"."""

# A `Synapse` or its projection has these already, so a rule's traces and variables cannot.
# "target" is allowed: it only hides the neuron's variables from the rule that takes the name.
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
        count: How many spikes arrive in this step. A `SpikeSource` can emit several.
        time: The time in ms. In float32, a rule that reads it is refused after 8 million steps,
            which is all that it resolves. Traces have no such limit.
        target: The variables of the postsynaptic neuron, as in ``synapse.target["v"]``.
    """


class _TargetVariables(dict[str, Any]):
    """`synapse.target` in a probe, which names the choices when a rule asks for another."""

    def __missing__(self, name: str) -> Any:
        raise unknown("variable of the target", name, self)


class AbstractRule(Component):
    """A plasticity rule. Subclass it to add your own, which runs as fast as those built in.

    `on_pre` and `on_post` work elementwise. They return new values for any of the rule's
    `variables`, and the change in weight under "change". The engine does the rest: signs, masks,
    modulation, sharing, clipping and normalisation.

    Within a step, presynaptic spikes come first, and a trace rises after its own side's method.
    """

    variables: ClassVar[tuple[str, ...]] = ()
    """The names of the per-synapse variables. They start at 0 and change only at spikes."""

    def check(self) -> None:
        require_scalars(self)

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

    def largest_weight(self) -> ArrayLike:
        """Weights are clipped to lie between 0 and this, or within ± this if they are signed."""
        return jnp.inf

    def probe(self, of_target: tuple[str, ...], value: Any) -> Any:
        """Call all that a subclass may define, so that `trace_hash` sees any change in it.

        Args:
            of_target: The names of the postsynaptic neuron's variables.
            value: The array that stands for each variable and trace.

        Returns:
            The results of `on_pre`, `on_post` and `largest_weight` as a tuple, and then those of
            `pre_traces` and `post_traces`.
        """
        _check_declarations(self)
        synapse = _timeless_synapse(self, of_target, value)
        synapse.time = jnp.zeros(())
        on_pre = returned_dict(self.on_pre, synapse)
        on_post = returned_dict(self.on_post, synapse)
        reactions = (on_pre, on_post, self.largest_weight())
        return reactions, self.pre_traces(), self.post_traces()

    def reads_time(self, of_target: tuple[str, ...]) -> bool:
        """Whether either method asks for `synapse.time`, given the target's variables' names."""
        synapse = _timeless_synapse(self, of_target, jnp.zeros(()))
        try:
            self.on_pre(synapse)
            self.on_post(synapse)
        except AttributeError as error:
            return error.name == "time"
        return False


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

    tau: Float[Numbers, ""] = parameter(above=0)
    w_max: Float[Numbers, ""] = parameter(above=0)
    rate: Float[Numbers, ""] = parameter(at_least=0)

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

    a_plus: Float[Numbers, ""] = parameter()
    a_minus: Float[Numbers, ""] = parameter()
    w_max: Float[Numbers, ""] = parameter(above=0)
    tau_plus: Float[Numbers, ""] = parameter(20.0, above=0)
    tau_minus: Float[Numbers, ""] = parameter(20.0, above=0)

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


def _timeless_synapse(rule: AbstractRule, of_target: tuple[str, ...], value: Any) -> Synapse:
    """A synapse without a `time`, in which everything else has one value."""
    synapse = Synapse(target=_TargetVariables.fromkeys(of_target, value))
    for name in ("weight", "count", *rule.variables, *rule.pre_traces(), *rule.post_traces()):
        setattr(synapse, name, value)
    return synapse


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
