"""The generalised integrate-and-fire cell, which is made to be fitted to a real one."""

from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple

import jax.numpy as jnp

from pcdyn.core.parameters import parameter
from pcdyn.spiking.neurons import AbstractNeuron, Flow, PerNeuron


class _Trace(NamedTuple):
    """How long a trace of past spikes lasts, and what one unit of it does."""

    tau: PerNeuron
    current: PerNeuron
    conductance: PerNeuron
    threshold: PerNeuron


class GeneralisedIntegrateAndFire(AbstractNeuron):
    """A leaky cell that adapts and fires at random, after Pozzorini et al. (2015).

        C v̇ = I − C (v − v_rest) / tau − g_dendrite (v − dendrite) − g_sag (sag − v_rest)
              − Σ x (current + conductance (v − v_rest))
        hazard = exp((v − v_threshold − Σ x threshold) / softness), per ms

    The variables "dendrite" and "sag" follow v, each with its own time constant. The sums are
    over three traces x, named "fast", "medium" and "slow". A spike adds 1 to each, and they decay.
    Units are ms, mV, pF, pA and nS. Give it a `refractory` time as long as a real spike.

    Args:
        shape: The number of neurons, or (height, width, features).
        tau: The capacitance over the leak's conductance.
        capacitance: That of the soma.
        v_rest: The potential that it starts from and leaks to.
        v_reset: The potential after a spike. It may lie above `v_threshold`.
        v_threshold: The potential at which a rested cell fires once in a ms.
        softness: The rise in potential that multiplies the hazard by e.
        dendrite_conductance: That between the soma and a passive dendrite.
        dendrite_tau: The time constant with which the dendrite follows v.
        sag_conductance: That of a slow current which opposes any change in v, as I_h does.
        sag_tau: The time constant with which that current follows v.
        fast_tau: The time constant of the fast trace.
        fast_current: The outward current that it adds at `v_rest`.
        fast_conductance: The conductance that it adds.
        fast_threshold: How far it raises the threshold.
        medium_tau: The time constant of the medium trace.
        medium_current: As `fast_current`.
        medium_conductance: As `fast_conductance`.
        medium_threshold: As `fast_threshold`.
        slow_tau: The time constant of the slow trace.
        slow_current: As `fast_current`.
        slow_conductance: As `fast_conductance`.
        slow_threshold: As `fast_threshold`.
    """

    _: KW_ONLY
    tau: PerNeuron = parameter(20.0, above=0)
    capacitance: PerNeuron = parameter(200.0, above=0)
    v_rest: PerNeuron = parameter(-65.0)
    v_reset: PerNeuron = parameter(-55.0)
    v_threshold: PerNeuron = parameter(-40.0)
    softness: PerNeuron = parameter(3.0, above=0)

    dendrite_conductance: PerNeuron = parameter(0.0, at_least=0)
    dendrite_tau: PerNeuron = parameter(3.0, above=0)
    sag_conductance: PerNeuron = parameter(0.0)
    sag_tau: PerNeuron = parameter(30.0, above=0)

    fast_tau: PerNeuron = parameter(10.0, above=0)
    fast_current: PerNeuron = parameter(0.0)
    fast_conductance: PerNeuron = parameter(0.0, at_least=0)
    fast_threshold: PerNeuron = parameter(0.0)

    medium_tau: PerNeuron = parameter(50.0, above=0)
    medium_current: PerNeuron = parameter(0.0)
    medium_conductance: PerNeuron = parameter(0.0, at_least=0)
    medium_threshold: PerNeuron = parameter(0.0)

    slow_tau: PerNeuron = parameter(250.0, above=0)
    slow_current: PerNeuron = parameter(0.0)
    slow_conductance: PerNeuron = parameter(0.0, at_least=0)
    slow_threshold: PerNeuron = parameter(0.0)

    # In a burst, the conductances can make v faster than a step.
    exponential: ClassVar = ("v",)

    def initial_flow(self) -> Flow:
        potentials = dict.fromkeys(("v", "dendrite", "sag"), self.v_rest)
        return potentials | dict.fromkeys(self._traces(), 0.0)

    def time_constants(self) -> dict[str, PerNeuron]:
        of_traces = {name: trace.tau for name, trace in self._traces().items()}
        return {"dendrite": self.dendrite_tau, "sag": self.sag_tau} | of_traces

    def vector_field(self, flow: Flow, current: PerNeuron) -> Flow:
        v = flow["v"]
        depolarisation = v - self.v_rest
        outward = self.dendrite_conductance * (v - flow["dendrite"])
        outward += self.sag_conductance * (flow["sag"] - self.v_rest)
        for name, trace in self._traces().items():
            outward += flow[name] * (trace.current + trace.conductance * depolarisation)

        decays = {name: -flow[name] / trace.tau for name, trace in self._traces().items()}
        return decays | {
            "v": (current - outward) / self.capacitance - depolarisation / self.tau,
            "dendrite": (v - flow["dendrite"]) / self.dendrite_tau,
            "sag": (v - flow["sag"]) / self.sag_tau,
        }

    def hazard(self, flow: Flow) -> PerNeuron:
        rises = [flow[name] * trace.threshold for name, trace in self._traces().items()]
        threshold = sum(rises, self.v_threshold)
        return jnp.exp((flow["v"] - threshold) / self.softness)

    def reset(self, flow: Flow) -> Flow:
        return {"v": self.v_reset} | {name: flow[name] + 1 for name in self._traces()}

    def _traces(self) -> dict[str, _Trace]:
        return {
            name: _Trace(*(getattr(self, f"{name}_{field}") for field in _Trace._fields))
            for name in ("fast", "medium", "slow")
        }
