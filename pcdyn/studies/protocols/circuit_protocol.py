"""The four-neuron circuit: one neuron learns to inhibit three that partly copy its input."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

import pcdyn as pc
from pcdyn.studies.protocols.common import Seed
from pcdyn.studies.protocols.spike_trains import copied_trains

INPUT_JUMP_MV = 15.0
"""How far an input event raises the potential of a LIF cell."""

_SAMPLE_MS = 1000.0
_PAUSE_MS = 50.0


@dataclass(frozen=True)
class CircuitProtocol:
    """The settings of the four-neuron circuit. Weights are in mV.

    Attributes:
        neuron: The kind of cell.
        fractions: The share of each target's events that copy the leader's.
        rate_hz: The rate of the leader's input, in Hz.
        lag: How many ms later a copy comes.
        samples: The 1 s samples in an epoch. Each is followed by 50 ms of silence.
        epochs: How often the same samples are shown.
        weight: The first weight.
        outgoing_total: Rescale the three weights to this sum, as the PCL authors' code does.
        tau: The rule's time constant in ms.
        w_max: The weight that potentiation tends to.
        rate: The learning rate, which has no unit. By default it is f × η of the PCL paper's
            distant inhibition.
        dt: The step in ms.
    """

    neuron: Literal["lif", "izhikevich"] = "lif"
    fractions: tuple[float, ...] = (0.9, 0.5, 0.1)
    rate_hz: float = 20.0
    lag: float = 1.0
    samples: int = 140
    epochs: int = 10
    weight: float = 1.0
    outgoing_total: float | None = None
    tau: float = 7.0
    w_max: float = 50.0
    rate: float = 0.02 * 2.652
    dt: float = 0.1

    @property
    def epoch(self) -> float:
        """The length of an epoch in ms."""
        return self.samples * (_SAMPLE_MS + _PAUSE_MS)

    @property
    def weight_per_mv(self) -> float:
        """The weight that stands for 1 mV. An Izhikevich cell's synapses give currents."""
        if self.neuron == "lif":
            return 1.0
        return pc.calibrate(self.dt).unit

    def circuit(self, surprise: bool = False) -> pc.Circuit:
        """The untrained circuit, with a surprise signal of gain 0 if asked."""
        parts = self._population("lead", 1) | self._population("targets", len(self.fractions))
        if surprise:
            parts["surprise"] = pc.Surprise("targets", gain=0.0, from_silence=True)

        unit = self.weight_per_mv
        parts["inhibition"] = pc.Projection(
            "lead",
            "targets",
            sign=-1,
            synapse="jump" if self.neuron == "lif" else pc.Stepwise(),  # As in jaxfne.
            weight=self.weight * unit,
            rule=pc.PCL(tau=self.tau, w_max=self.w_max * unit, rate=self.rate),
            modulator="surprise" if surprise else None,
            outgoing_total=None if self.outgoing_total is None else self.outgoing_total * unit,
        )
        return pc.Circuit(**parts)

    def run(
        self,
        circuit: pc.Circuit,
        seed: Seed,
        state: pc.State | None = None,
        **recording: Any,
    ) -> pc.Result:
        """Show the circuit every epoch of the samples that `seed` draws.

        A `state` continues an earlier run. `recording` is `record` and `every`, for `simulate`.
        """
        trains = copied_trains(
            self.samples,
            self.fractions,
            seed=seed,
            rate_hz=self.rate_hz,
            lag=self.lag,
            duration=_SAMPLE_MS,
            pause=_PAUSE_MS,
        )
        start = 0.0 if state is None else int(state.clock) * self.dt

        inputs = {}
        for population, times in (("lead", trains.lead[None]), ("targets", trains.targets)):
            events = self._in_every_epoch(times, start)
            if self.neuron == "lif":
                inputs[f"{population}_events"] = events
            else:
                inputs[population] = pc.calibrate(self.dt).pulses(events)

        duration = self.epochs * self.epoch
        return pc.simulate(circuit, inputs, duration=duration, dt=self.dt, state=state, **recording)

    def _population(self, name: str, size: int) -> dict[str, Any]:
        """The parts for some cells and their input.

        Izhikevich cells take their events as pulses of current. Each LIF cell has a spike source.
        """
        if self.neuron != "lif":
            return {name: pc.Izhikevich(size)}

        one_to_one = np.eye(size, dtype=bool)
        drive = pc.Projection(f"{name}_events", name, weight=INPUT_JUMP_MV, connectivity=one_to_one)
        return {name: pc.LIF(size), f"{name}_events": pc.SpikeSource(size), f"{name}_drive": drive}

    def _in_every_epoch(self, times: Float[np.ndarray, "cells events"], start: float) -> pc.Events:
        """The events of one epoch, repeated in each. The first begins at `start` ms."""
        cells, events_per_epoch = times.shape
        epoch_starts = start + self.epoch * np.arange(self.epochs)

        all_times = times[:, None, :] + epoch_starts[:, None]  # [cell, epoch, event]
        channels = np.repeat(np.arange(cells), self.epochs * events_per_epoch)
        return pc.Events(all_times, channels, cells)
