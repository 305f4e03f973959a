"""The scales that carry a network from PCL's LIF cells over to Izhikevich cells."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.events import Events, Pulses
from pcdyn.core.simulate import simulate
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.neurons import Izhikevich
from pcdyn.spiking.projection import Projection
from pcdyn.spiking.synapses import Stepwise

V_FLOOR = -85.0
_PULSE_MS = 1.0
_LIF_CANCEL_MV = 5.3  # The weight that does for a LIF cell what `cancel` does here.
_CANDIDATES, _ROUNDS, _LARGEST = 64, 4, 256.0


class Calibration(NamedTuple):
    """What `calibrate` finds.

    Attributes:
        amplitude: 1.5 times the least 1 ms pulse that fires a regular-spiking cell.
        cancel: The least inhibitory weight that stops a target's spike, when its pulse comes 1 ms
            after the inhibiting cell's. Its current is `Stepwise`, as in the Izhikevich column.
    """

    amplitude: float
    cancel: float

    @property
    def unit(self) -> float:
        """The weight that stands for 1 mV of a LIF cell's."""
        return self.cancel / _LIF_CANCEL_MV

    def pulses(self, events: Events) -> Pulses:
        """Currents that make each event fire its cell."""
        return Pulses(events, _PULSE_MS, self.amplitude)


@functools.cache
def calibrate(dt: float) -> Calibration:
    """Calibrate Izhikevich cells for steps of `dt` ms. The search always runs in float32."""

    def fires(amplitude: np.ndarray, weight: np.ndarray, onset: float) -> np.ndarray:
        circuit = Circuit(
            lead=Izhikevich(1),
            targets=Izhikevich(_CANDIDATES, v_floor=V_FLOOR),
            inhibition=Projection("lead", "targets", sign=-1, weight=weight, synapse=Stepwise()),
        )
        onsets = Events(np.full(_CANDIDATES, onset), np.arange(_CANDIDATES))
        inputs = {
            "lead": Pulses([10.0], _PULSE_MS, amplitude[0]),
            "targets": Pulses(onsets, _PULSE_MS, amplitude),
        }
        run = simulate(circuit, inputs, until=40.0, dt=dt, every=40.0, record="targets.spikes")
        return np.asarray(run["targets.spikes"])[0] > 0

    with jax.ensure_compile_time_eval(), jax.enable_x64(False):
        amplitude = 1.5 * _least(lambda x: fires(x, np.zeros_like(x), 10.0))
        cancel = _least(lambda x: ~fires(np.full_like(x, amplitude), x, 11.0))
    return Calibration(amplitude, cancel)


def _least(suffices: Callable[[np.ndarray], np.ndarray]) -> float:
    """The least value that suffices, by trying many at once and narrowing down."""
    low, high = 0.0, _LARGEST
    for _ in range(_ROUNDS):
        edges = np.linspace(low, high, _CANDIDATES + 1)
        if not (enough := np.flatnonzero(suffices(edges[1:]))).size:
            raise InputError("Izhikevich cells cannot be calibrated at this dt. Use 0.5 or less.")
        low, high = edges[enough[0] : enough[0] + 2]
    return float(high)
