"""Teacher forcing: fitting a cell with an upswing while its recorded potential guides it.

If such a cell is too excitable, it takes off long before a spike is imposed, and waits at its peak.
No slope leads back from there. A cell whose equations read the recorded potential cannot take off,
so its fit is a good start for the real one.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pcdyn.core.steps import Sampled
from pcdyn.fitting.conditions import Condition, signal_names
from pcdyn.fitting.descent import Status
from pcdyn.fitting.experiment import Experiment
from pcdyn.fitting.search import Search
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.elementwise import depends_on_argument
from pcdyn.spiking.neurons import AbstractNeuron, Flow


class Shares(NamedTuple):
    """How much of the recording the equations read: at samples, and in gaps as around a spike."""

    at_samples: float
    in_gaps: float


STAGES = (Shares(1.0, 1.0), Shares(1.0, 0.0), Shares(0.1, 0.0))
"""Each fit starts from the last, and leaves the cell more to itself."""

# In ms. Errors in v fade over this time, which is long enough to average the recording's noise.
_MEMORY = 5.0
_RECORDED = "recorded_potential"
_SHARE = "recorded_share"


def cells_to_guide(experiment: Experiment) -> list[str]:
    """The populations with spike times and a recorded potential, in which that may run away."""
    signals = signal_names(experiment.conditions)
    names = experiment.spikes[0].trains if experiment.spikes else ()
    parts = experiment.model.parts if names else {}
    return [name for name in names if f"{name}.v" in signals and _is_nonlinear(parts[name])]


def guided(experiment: Experiment, names: list[str], shares: Shares) -> Experiment:
    """The experiment with these populations guided. Its parameters have the same paths."""
    parts = experiment.model.parts
    circuit = Circuit(**{**parts, **{name: _as_guided(parts[name]) for name in names}})
    conditions = []
    for condition in experiment.conditions:
        inputs = dict(condition.inputs)
        for name in names:
            inputs |= _guiding_inputs(name, condition, shares)
        conditions.append(condition._replace(inputs=inputs))
    return dataclasses.replace(experiment, model=circuit, conditions=conditions)


def allowing_for_roughness(found: Search) -> Search:
    """The search, as converged if it stalled within a standard error of where its slope leads.

    An upswing takes a whole number of steps, which leaves tiny stairs in the cost.
    """
    end, status, _ = found.best
    if status is not Status.STALLED:
        return found
    lengths = np.sqrt(np.where(np.diag(end.curvature) > 0, np.diag(end.curvature), 1))
    slope = end.slope / lengths
    promise = slope @ np.linalg.lstsq(end.curvature / np.outer(lengths, lengths), slope)[0]
    if promise > end.unit:
        return found
    best = found.best._replace(status=Status.CONVERGED)
    return found._replace(descents=[best, *found.descents[1:]])


def _is_nonlinear(neuron: AbstractNeuron) -> bool:
    """Whether the slope of v̇ by v depends on v."""
    neuron, flow = neuron.flattened()

    def rate(v: Any) -> Any:
        everywhere = jnp.full_like(flow["v"], v)
        no_current = neuron.as_current(jnp.zeros_like(everywhere))
        return neuron.vector_field(flow | {"v": everywhere}, no_current)["v"]

    return depends_on_argument(jax.jacfwd(rate))


def _guiding_inputs(name: str, condition: Condition, shares: Shares) -> dict[str, Sampled]:
    """The recording with lines across its gaps, and the share. A cell with no samples gets 0."""
    _, ts, observed = condition
    v = observed.get(f"{name}.v", np.full(len(ts), np.nan)).reshape(len(ts), -1)
    filled = np.zeros(v.shape)
    share = np.zeros(v.shape)
    for cell, is_seen in enumerate(~np.isnan(v.T)):
        if is_seen.any():
            filled[:, cell] = np.interp(ts, ts[is_seen], v[is_seen, cell])
            share[:, cell] = np.where(is_seen, shares.at_samples, shares.in_gaps)
    return {f"{name}.{_RECORDED}": Sampled(ts, filled), f"{name}.{_SHARE}": Sampled(ts, share)}


def _as_guided(neuron: AbstractNeuron) -> AbstractNeuron:
    return _as_instance_of(_guided_class(type(neuron)), neuron)


def _as_instance_of(kind: type[AbstractNeuron], neuron: AbstractNeuron) -> AbstractNeuron:
    # A user's class may have any constructor, so the fields are copied without one.
    copy = object.__new__(kind)
    vars(copy).update(vars(neuron))
    return copy


@functools.lru_cache(64)  # Fits of one class then share compiled code.
def _guided_class(kind: Any) -> type[AbstractNeuron]:
    own_ports = kind.ports or ("soma",)

    class Guided(kind):
        """The same cell, which takes the recording through two more ports."""

        # A run tells a user's code by its module, and only that is tested and traced afresh.
        __module__ = kind.__module__
        ports: ClassVar = (*own_ports, _RECORDED, _SHARE)

        def check(self) -> None:
            """As the cell itself, whose checks know nothing of these ports."""
            _as_instance_of(kind, self).check()

        def vector_field(self, flow: Flow, current: Any) -> Flow:
            own = {port: current[port] for port in own_ports} if kind.ports else current["soma"]
            correction = current[_SHARE] * (current[_RECORDED] - flow["v"])
            rates = kind.vector_field(self, flow | {"v": flow["v"] + correction}, own)
            return rates | {"v": rates["v"] + correction / _MEMORY}

    return Guided
