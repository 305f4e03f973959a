"""Refusing fits of circuits that would converge, and mean nothing."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError
from pcdyn.core.slices import population_of
from pcdyn.core.trains import TIMES
from pcdyn.fitting.acquisition import Times
from pcdyn.fitting.conditions import Condition, signal_names
from pcdyn.fitting.result import Fit
from pcdyn.fitting.spikes.trains import Spikes
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.members import named
from pcdyn.spiking.neuron_checks import IMPOSED
from pcdyn.spiking.neurons import AbstractNeuron
from pcdyn.spiking.wired import Synapses

Potentials = Float[np.ndarray, "runs times"]

# In mV. A potential that is mostly below the first and peaks above the second has spikes.
_MAX_BASELINE = -20.0
_MIN_PEAK = 0.0
# A reset is a fall within so many ms, by this share of the potential's range, and by so many times
# its usual change between samples.
_MAX_RESET_TIME = 1.001
_MIN_RESET_SHARE = 0.25
_MIN_RESET_IN_CHANGES = 6.0
_MAX_MISCOUNT = 0.25  # As a share of the observed spikes.
_USERS_CALL = 4  # The level of a warning in the stack.


def check_circuit(
    circuit: Circuit, conditions: list[Condition], spikes: list[Spikes], options: Mapping[str, Any]
) -> None:
    """Check the conditions of a fit, from whose potentials any recorded spikes are left out."""
    recorded = list(spikes[0].trains) if spikes else []
    if recorded:
        _require_something_to_fit(circuit, recorded, signal_names(conditions))

    for name, neuron in named(circuit.parts, AbstractNeuron).items():
        unimposed = [one for one in conditions if f"{name}.{IMPOSED}" not in one.inputs]
        fires_freely = neuron.can_spike and name not in recorded and bool(unimposed)
        if options.get("seed") is None:
            _require_no_draws(name, neuron, fires_freely)
        if name in recorded:
            _warn_of_missed_spikes(name, neuron, conditions)
        elif fires_freely and options.get("surrogate") is None:
            _require_no_spikes(circuit, name, neuron, unimposed)


def imposes_every_spike(circuit: Circuit, spikes: list[Spikes]) -> bool:
    """Whether there are spike times, and no cell is left to fire by itself."""
    neurons = named(circuit.parts, AbstractNeuron)
    firing = {name for name, neuron in neurons.items() if neuron.can_spike}
    return bool(spikes) and firing <= spikes[0].trains.keys()


def warn_if_firing_differs(fit: Fit, names: list[str], spikes: list[Spikes]) -> None:
    """Let these populations fire by themselves, and count. Their spikes had no say in the fit."""
    if not names:
        return
    predictions = [
        fit.predict(inputs, ts, condition=number)
        for number, (inputs, ts, _) in enumerate(fit.conditions)
    ]
    for name in names:
        # A population's times come with their neurons.
        fired = sum(np.shape(own[name + TIMES])[-1] for own in predictions)
        recorded = sum(len(own.trains[name].steps) for own in spikes)
        if abs(fired - recorded) > max(_MAX_MISCOUNT * recorded, 1):
            warnings.warn(
                f'By itself, the fitted "{name}" fires {fired} spikes for the {recorded} observed. '
                "An upswing is fitted only through the potential, which works if the model can "
                "follow the data closely. Free more parameters, or fit a cell with a hazard, such "
                "as GeneralisedIntegrateAndFire.",
                stacklevel=_USERS_CALL - 1,
            )


def _require_something_to_fit(circuit: Circuit, recorded: list[str], signals: list[str]) -> None:
    for signal in signals:
        if signal.endswith(".spikes"):
            raise InputError(f"Counts cannot be fitted beside spike times. Leave out {signal}.")
    neurons = named(circuit.parts, AbstractNeuron)
    if not (signals or any(neurons[name].has_hazard for name in recorded)):
        raise InputError(
            f'"{recorded[0]}" has a hard threshold, under which spike times alone have no '
            f"likelihood. Observe {recorded[0]}.v too, or fit a cell with a hazard, such as "
            "GeneralisedIntegrateAndFire."
        )


def _require_no_draws(name: str, neuron: AbstractNeuron, fires_freely: bool) -> None:
    """The draws of a run are not those behind the data."""
    if neuron.has_hazard and fires_freely:
        raise InputError(
            f'"{name}" fires at random. Observe {name}{TIMES} too, with [] if it has none. If '
            "the data were simulated, you may give their seed instead."
        )
    if not neuron.defines("diffusion"):
        return
    flattened, flow = neuron.flattened()
    if any(np.any(spread) for spread in flattened.diffusion(flow).values()):
        raise InputError(
            f'"{name}" has a diffusion, and a simulated path of its noise is not the one in the '
            "data. Set it to 0 for the fit. If the data were simulated, give their seed."
        )


def _require_no_spikes(
    circuit: Circuit, name: str, neuron: AbstractNeuron, conditions: list[Condition]
) -> None:
    """Least squares would sooner drop a spike than fire it at the wrong time."""
    potentials = _potentials(name, neuron, conditions)
    if not any(_has_peaks(v) or _has_resets(ts, v) for ts, v in potentials):
        return
    message = (
        f"The observed {name}.v has spikes, and a fit to the potential alone tends to lose them. "
        f'Observe "{name}{TIMES}" too, from pcdyn.detect_spikes(ts, v) or from a run\'s '
        "spike_times. If these are no spikes, give [] there."
    )
    targets = {population_of(x.target) for x in named(circuit.parts, Synapses).values()}
    if name not in targets:
        raise InputError(message)
    # An inhibitory jump looks like a reset, and a fit of weights may move no spike.
    warnings.warn(message, stacklevel=_USERS_CALL)


def _warn_of_missed_spikes(name: str, neuron: AbstractNeuron, conditions: list[Condition]) -> None:
    if any(_has_peaks(v) for _, v in _potentials(name, neuron, conditions)):
        warnings.warn(
            f"The observed {name}.v is above {_MIN_PEAK:g} mV away from any of {name}{TIMES}, and "
            "is fitted there as if it were below threshold. Give all spikes, on the clock of ts, "
            "or a wider spike_window.",
            stacklevel=_USERS_CALL,
        )


def _potentials(
    name: str, neuron: AbstractNeuron, conditions: list[Condition]
) -> list[tuple[Times, Potentials]]:
    """In each condition that has them in a usable shape, with a row for each trial and cell."""
    found = []
    for _, ts, observed in conditions:
        v = observed.get(f"{name}.v")
        if v is not None and v.size % (len(ts) * neuron.size) == 0:
            by_run = v.reshape(-1, len(ts), neuron.size).swapaxes(1, 2)
            found.append((ts, by_run.reshape(-1, len(ts))))
    return found


def _has_peaks(v: Potentials) -> bool:
    """Whether it has action potentials, as a real cell's does."""
    return bool(np.nanmedian(v) < _MAX_BASELINE and np.nanmax(v) > _MIN_PEAK)


def _has_resets(ts: Times, v: Potentials) -> bool:
    """Whether it falls at once and stays low, as a simulated cell's does. An outlier does not."""
    changes = abs(np.diff(v))
    if np.isnan(changes).all():
        return False
    before = np.minimum(v[:, :-3], v[:, 1:-2])
    after = np.maximum(v[:, 2:-1], v[:, 3:])
    is_sudden = np.diff(ts)[1:-1] <= _MAX_RESET_TIME
    extent = np.nanmax(v) - np.nanmin(v)
    least = max(_MIN_RESET_SHARE * extent, _MIN_RESET_IN_CHANGES * np.nanmedian(changes))
    return bool(np.any(is_sudden & (before - after > least)))
