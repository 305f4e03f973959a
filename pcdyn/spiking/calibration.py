"""The scales that carry a network from PCL's LIF cells over to Izhikevich cells."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from pcdyn.core.errors import InputError
from pcdyn.core.events import Events, Pulses
from pcdyn.core.simulate import simulate
from pcdyn.spiking.cells import Izhikevich
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.projection import Projection
from pcdyn.spiking.synapses import Stepwise

V_FLOOR = -85.0
"""The lower bound on the column's Izhikevich cells, in mV. It keeps inhibited cells stable."""

_PULSE_MS = 1.0
_PULSE_MARGIN = 1.5  # A relay's pulse is so many times the least that fires it.
_LIF_CANCEL_MV = 5.3  # The weight that does for a LIF cell what `cancel` does here.

# In a trial, a lead cell that inhibits a target gets its pulse 1 ms before the target does.
_LEAD_ONSET_MS = 10.0
_TARGET_ONSET_MS = 11.0
_TRIAL_MS = 40.0

# Each round of the search narrows its range 64 times, so four reach the 24 bits of float32.
_CANDIDATES = 64
_ROUNDS = 4
_MAX_SEARCHED = 256.0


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

    def fires_alone(amplitudes: np.ndarray) -> np.ndarray:
        no_inhibition = np.zeros_like(amplitudes)
        return _targets_fire(amplitudes, no_inhibition, _LEAD_ONSET_MS, dt)

    def is_cancelled(amplitude: float, weights: np.ndarray) -> np.ndarray:
        amplitudes = np.full_like(weights, amplitude)
        return ~_targets_fire(amplitudes, weights, _TARGET_ONSET_MS, dt)

    # The result is cached, so it must not depend on the caller's `jit` or precision.
    with jax.ensure_compile_time_eval(), jax.enable_x64(False):
        amplitude = _PULSE_MARGIN * _least_that_suffices(fires_alone)
        cancel = _least_that_suffices(functools.partial(is_cancelled, amplitude))
    return Calibration(amplitude, cancel)


def _targets_fire(
    amplitudes: np.ndarray, weights: np.ndarray, onset: float, dt: float
) -> np.ndarray:
    """Run a trial for each candidate, all in one circuit, and tell which targets fire.

    Args:
        amplitudes: The pulse into each target. The lead cell gets the first of them.
        weights: The inhibition of each target by the lead cell.
        onset: When the targets' pulses start, in ms.
        dt: The step in ms.
    """
    circuit = Circuit(
        lead=Izhikevich(1),
        targets=Izhikevich(_CANDIDATES, v_floor=V_FLOOR),
        inhibition=Projection("lead", "targets", sign=-1, weight=weights, synapse=Stepwise()),
    )
    onsets = Events(np.full(_CANDIDATES, onset), np.arange(_CANDIDATES))
    inputs = {
        "lead": Pulses([_LEAD_ONSET_MS], _PULSE_MS, amplitudes[0]),
        "targets": Pulses(onsets, _PULSE_MS, amplitudes),
    }
    run = simulate(
        circuit, inputs, until=_TRIAL_MS, dt=dt, every=_TRIAL_MS, record="targets.spikes"
    )
    spike_counts = np.asarray(run["targets.spikes"])[0]
    return spike_counts > 0


def _least_that_suffices(suffices: Callable[[np.ndarray], np.ndarray]) -> float:
    """The least value that passes a test. This is bisection, with many parts in place of two."""
    low = 0.0
    high = _MAX_SEARCHED
    for _ in range(_ROUNDS):
        bounds = np.linspace(low, high, _CANDIDATES + 1)
        passed = np.flatnonzero(suffices(bounds[1:]))
        if passed.size == 0:
            raise InputError("Izhikevich cells cannot be calibrated at this dt. Use 0.5 or less.")
        low = bounds[passed[0]]
        high = bounds[passed[0] + 1]
    return float(high)
