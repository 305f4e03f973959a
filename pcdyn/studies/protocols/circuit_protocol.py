"""The four-neuron circuit: one neuron learns to inhibit three that partly copy its input."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import pcdyn as pc
from pcdyn.studies.protocols.stimuli import Seed, copied_trains

_SAMPLE_MS, _PAUSE_MS, _JUMP_MV = 1000.0, 50.0, 15.0


@dataclass(frozen=True)
class CircuitProtocol:
    """The settings of the four-neuron circuit. Weights are in mV.

    Attributes:
        neuron: The kind of cell.
        fractions: The share of each target's events that copy the leader's.
        rate_hz: The rate of the leader's input.
        lag: How many ms later a copy comes.
        samples: The 1 s samples in an epoch. Each is followed by 50 ms of silence.
        epochs: How often the same samples are shown.
        weight: The first weight.
        outgoing_total: Rescale the three weights to this sum, as the PCL authors' code does.
        tau: The rule's time constant in ms.
        w_max: The weight that potentiation tends to.
        rate: The learning rate.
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
    def unit(self) -> float:
        """The weight that stands for 1 mV."""
        return 1.0 if self.neuron == "lif" else pc.calibrate(self.dt).unit

    def circuit(self, surprise: bool = False) -> pc.Circuit:
        """The untrained circuit, with a surprise signal of gain 0 if asked."""
        parts: dict[str, Any] = {}
        for name, size in {"lead": 1, "targets": len(self.fractions)}.items():
            if self.neuron == "lif":
                parts[name] = pc.LIF(size)
                parts[f"{name}_events"] = pc.SpikeSource(size)
                parts[f"{name}_drive"] = pc.Projection(
                    f"{name}_events", name, weight=_JUMP_MV, connectivity=np.eye(size, dtype=bool)
                )
            else:
                parts[name] = pc.Izhikevich(size)
        if surprise:
            parts["surprise"] = pc.Surprise("targets", gain=0.0, from_silence=True)
        total = self.outgoing_total
        parts["inhibition"] = pc.Projection(
            "lead",
            "targets",
            sign=-1,
            synapse="jump" if self.neuron == "lif" else pc.Stepwise(),  # As in jaxfne.
            weight=self.weight * self.unit,
            rule=pc.PCL(tau=self.tau, w_max=self.w_max * self.unit, rate=self.rate),
            modulator="surprise" if surprise else None,
            outgoing_total=None if total is None else total * self.unit,
        )
        return pc.Circuit(**parts)

    def run(
        self, circuit: pc.Circuit, seed: Seed, state: pc.State | None = None, **recording: Any
    ) -> pc.Result:
        """Show the circuit every epoch of the samples that `seed` draws."""
        lead, targets = copied_trains(
            self.samples,
            self.fractions,
            seed=seed,
            rate_hz=self.rate_hz,
            lag=self.lag,
            duration=_SAMPLE_MS,
            pause=_PAUSE_MS,
        )
        now = 0.0 if state is None else int(state.clock) * self.dt
        starts = now + self.epoch * np.arange(self.epochs)[:, None]
        inputs = {}
        for name, times in {"lead": lead[None], "targets": targets}.items():
            channels = np.repeat(np.arange(len(times)), self.epochs * len(lead))
            events = pc.Events(times[:, None] + starts, channels, len(times))
            if self.neuron == "lif":
                inputs[f"{name}_events"] = events
            else:
                inputs[name] = pc.calibrate(self.dt).pulses(events)
        duration = self.epochs * self.epoch
        return pc.simulate(circuit, inputs, duration=duration, dt=self.dt, state=state, **recording)
