"""Fitting any model's named parameters to data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from threadpoolctl import threadpool_limits

from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError, unknown
from pcdyn.core.model import AbstractModel, AbstractSteppedModel
from pcdyn.fitting.conditions import as_conditions, naming_recording, signal_names, unbatched
from pcdyn.fitting.design import By, levels_by
from pcdyn.fitting.estimation import R2_TOLERANCE, Method, estimate
from pcdyn.fitting.experiment import MAX_VALUES, Experiment
from pcdyn.fitting.family import is_x64
from pcdyn.fitting.free import Patterns, free_values
from pcdyn.fitting.gradient_descent import GradientDescent
from pcdyn.fitting.long_table import read_long_table
from pcdyn.fitting.loss import Loss
from pcdyn.fitting.priors import Priors, as_priors
from pcdyn.fitting.readout import Readout, as_readouts
from pcdyn.fitting.result import Fit
from pcdyn.fitting.spikes.checks import check_circuit, imposes_every_spike, warn_if_firing_differs
from pcdyn.fitting.spikes.guidance import cells_to_guide
from pcdyn.fitting.spikes.observed import between_spikes, has_spike_times, recorded_spikes
from pcdyn.fitting.temperature import check_noise
from pcdyn.spiking.circuit import Circuit

Observed = Mapping[str, Any]

_RUN_OPTIONS = ["state", "dt", "solver", "stepsize_controller", "rtol", "atol", "max_steps"]
_RUN_OPTIONS += ["seed", "history", "reset_every", "surrogate", "engine"]
_OWN_OPTIONS = [
    "optimizer",
    "separate",
    "weights",
    "steps",
    "readout",
    "priors",
    "bounds",
    "starts",
    "r2_tolerance",
    "spike_window",
]
_DEFAULT_STEPS = 200
_DEFAULT_OPTAX_STEPS = 1000
_MAX_STARTS = 10_000


def fit(
    model: AbstractModel | AbstractSteppedModel,
    inputs: Any,
    ts: Any,
    observed: Observed | Sequence[Observed],
    *,
    free: Patterns = (),
    separate: Patterns = (),
    tied: Patterns = (),
    by: By | None = None,
    design: Any = None,
    data: Any = None,
    readout: Readout | Mapping[str, Readout] | None = None,
    priors: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    starts: int = 1,
    noise: float | Mapping[str, float] | None = None,
    r2_tolerance: float = R2_TOLERANCE,
    weights: Mapping[str, float] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    steps: int | None = None,
    batch: bool = False,
    spike_window: tuple[float, float] | None = None,
    **options: Any,
) -> Fit | Any:
    """Fit named parameters, starting from the model's own values.

    The estimate is that of least squares. With priors or bounds, it is the posterior's mode under
    a fitted model of the noise. Parameters stay inside their domains. Hierarchies are fitted in
    float64. Circuits keep JAX's precision, so that they fire as they do in `simulate`, unless all
    their spikes are observed.

    Observed spike times are imposed on the cell. Its potential is fitted between them, a hazard by
    its likelihood, and a hard threshold by where they began.

    A model with a temperature is fitted by its response without noise, and by its spectrum too if a
    temperature is free or if none of its free parameters moves that response, as at rest.

    Example:
        ```python
        result = pc.fit(model, step, ts, {"u1.state": data}, free=["*.mass", "*.friction"])
        ```

    Args:
        model: Anything that `simulate` runs.
        inputs: As for `simulate`, or a list with one entry for each condition.
        ts: The sample times, which may be uneven, or a list of them for each condition. A hierarchy
            starts at 0, or at the first of them if that is earlier.
        observed: Data by recording path or by the name of a readout, with NaN for a missing sample,
            and an extra first axis for repeated trials. For several conditions, a list of such
            dictionaries. "cell.spike_times" takes the times in ms of one cell's spikes, or the
            times and neurons of a population's.
        free: The parameters to fit, shared by all conditions. `*` is a wildcard. "gain" and
            "offset" scale each observed signal that has no readout.
        separate: Parameters that take a value in each condition. An input's parameters, named
            like "inputs.on", do unless they are `tied` or in `by`.
        tied: Patterns such as "*.mass", for each of which one number is fitted. Every parameter
            that it matches takes that number, starting from the first one's mean.
        by: Parameters that take a value for each label in a column, or in a list of columns, as in
            ``{"gain": "subject", "u1.friction": "condition"}``.
        design: Those columns, with a row for each condition: a DataFrame, or lists by name.
        data: A long table, with a row for each sample and those columns. `ts`, the values of
            `observed` and any text among the `inputs` are then the names of its columns.
        readout: A `Readout` for each signal that the model does not record itself. Its data have
            the shape (times,), (times, channels) or (trials, times, channels).
        priors: NumPyro distributions by pattern, for any free parameters.
        bounds: (low, high) by pattern, with None for an open end. They cut off a prior. Without
            one, two bounds are a uniform prior.
        starts: How many descents to try. The first is from the model's values. The others are
            spread over the priors, or within a factor of 10 for a parameter that has none.
        noise: The standard deviation of white noise, if it is known, or one for each signal.
        r2_tolerance: With priors, how much R² the fitted noise may cost a signal. If it costs more,
            the estimate is the mode under white noise. The evidence is the same either way.
        weights: Without priors, a factor for the loss of each signal, such as 1 / its variance.
        optimizer: An optax optimiser, in place of the trust-region method. It sees coordinates in
            which 1 is a large change, such as a factor e in a mass, so 0.05 is a fair rate.
        loss: With an optimiser: ``loss(predicted, observed)`` for each sample, such as
            `optax.huber_loss`. By default, the squared error.
        steps: The most steps that a descent may take: 200 by default, or 1,000 for optax.
        batch: Whether the first axis of all observed data counts independent recordings. Each
            then gets a fit of its own.
        spike_window: For how many ms before and after each observed spike the potential is left
            out. By default 2 before, and 4 after or the cell's refractory time if that is longer.
        **options: Passed to `simulate`, such as `dt`, `state`, `rtol` or `surrogate`. `seed` names
            the path of a temperature's noise, which the fit then follows.

    Returns:
        A `Fit`, or with `batch`, a list of them.

    Raises:
        InputError: If an argument cannot be used, or if no free parameter has any gradient.
        SimulationError: If the model cannot be run at any start.
    """
    for name in options.keys() - _RUN_OPTIONS:
        raise unknown("option", name, _RUN_OPTIONS + _OWN_OPTIONS)
    if data is not None and (batch or design is not None):
        raise InputError("A long table holds its own design. Leave out design and batch.")
    if not (isinstance(r2_tolerance, int | float) and r2_tolerance >= 0):
        raise InputError(f"r2_tolerance must be a number of at least 0, not {r2_tolerance!r}.")
    if steps is None:
        steps = _DEFAULT_STEPS if optimizer is None else _DEFAULT_OPTAX_STEPS
    if has_spike_times(observed):
        _refuse_beside_spike_times(data=data, batch=batch or None, readout=readout, loss=loss)
    elif spike_window is not None:
        raise InputError('spike_window needs spike times, as in {"cell.spike_times": times}.')
    is_circuit = isinstance(model, AbstractSteppedModel)
    x64 = not is_circuit or is_x64()

    # Idle threads of BLAS spin, and would take the cores from a circuit's kernel.
    with jax.enable_x64(x64), threadpool_limits(1 if is_circuit else None, "blas"):
        if data is not None:
            inputs, ts, observed, design = read_long_table(data, inputs, ts, observed, by or {})
        conditions = as_conditions(model, inputs, ts, observed)
        spikes = recorded_spikes(model, conditions, observed, options)
        if isinstance(model, Circuit):
            conditions = between_spikes(model, conditions, spikes, spike_window)
            check_circuit(model, conditions, spikes, options)
            # Rounding cannot move an imposed spike. A state keeps the precision that it has.
            x64 |= imposes_every_spike(model, spikes) and options.get("state") is None
        signals = signal_names(conditions)
        readouts = as_readouts(readout, signals)
        levels = levels_by(by or {}, design, len(conditions))
        scalable = [name for name in signals if name not in readouts]
        values = free_values(model, conditions, scalable, free, separate, tied, levels)
        check_noise(model, has_seed=options.get("seed") is not None)

        weights = _by_signal(weights, signals, "weights")
        if not isinstance(noise, Mapping | None):
            noise = dict.fromkeys(signals, noise)
        method = Method(
            priors=as_priors(values, priors, bounds),
            starts=as_count(starts, "starts", most=_MAX_STARTS),
            max_steps=as_count(steps, "steps"),
            known_noise=_by_signal(noise, signals, "noise"),
            r2_tolerance=r2_tolerance,
        )

        fits = []
        is_least_squares = loss is None and options.get("surrogate") is None
        for number, own in enumerate(unbatched(conditions) if batch else [conditions]):
            experiment = Experiment(model, own, values, readouts, weights, options, x64, spikes)
            own_method = _with_optimizer(method, experiment, optimizer, loss)
            with naming_recording(number if batch else None):
                fits.append(Fit(experiment, estimate(experiment, own_method), is_least_squares))
            warn_if_firing_differs(fits[-1], cells_to_guide(experiment), spikes)
    return fits if batch else fits[0]


def _refuse_beside_spike_times(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(
                f"{name}= cannot be combined with spike times. Leave it out, and give the cell's "
                "own variables, with a dictionary for each repeat or sweep."
            )


def _by_signal(given: Any, signals: list[str], argument: str) -> dict[str, float]:
    """A number above 0 for any of the observed signals."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f'{argument} must be a dictionary by path, as in {{"u1.state": 400.0}}.')
    for name, number in given.items():
        if name not in signals:
            raise unknown("observed path", name, signals)
        is_number = np.ndim(number) == 0 and np.asarray(number).dtype.kind in "iuf"
        if not (is_number and 0 < number < np.inf):
            raise InputError(f"{argument} for {name} must be one number above 0, not {number!r}.")
    return {name: float(number) for name, number in given.items()}


def _with_optimizer(method: Method, experiment: Experiment, optimizer: Any, loss: Any) -> Method:
    """The method with the user's optimiser and loss, if these can be combined with the rest."""
    fits_spectrum = experiment.is_warm and experiment.temperature_places.size > 0
    if loss is not None:
        if fits_spectrum:
            raise InputError(
                "A temperature is fitted by the likelihood of its spectrum, so it cannot be "
                "combined with a loss of your own. Leave out one or the other."
            )
        if optimizer is None:
            raise InputError("A loss needs an optimiser too, such as optimizer=optax.lbfgs().")
        if experiment.readouts or method.known_noise or method.priors.distributions:
            raise InputError(
                "readout=, priors= and noise= rest on squared errors, so they cannot be combined "
                "with a loss of your own. Leave out one or the other."
            )
    if loss is not None or not experiment.has_room_for_jacobian:
        # With no likelihood to weigh them against, bounds only limit the search.
        method = dataclasses.replace(method, priors=_as_limits(method.priors))
    if experiment.weights and method.needs_likelihood:
        raise InputError(
            "With priors, bounds or noise, each signal is weighed by its noise. Leave out weights."
        )

    needs_jacobian = optimizer is None or method.needs_likelihood or bool(experiment.readouts)
    needs_jacobian = needs_jacobian or fits_spectrum or bool(experiment.spikes)
    if needs_jacobian and not experiment.has_room_for_jacobian:
        raise InputError(
            f"{len(experiment.free.start):,} free numbers are too many for a whole Jacobian of "
            f"these data (at most {MAX_VALUES}, and 10⁸ with samples). Pass "
            "optimizer=optax.adam(0.05), with no readout, priors, noise, spike times or free "
            "temperature."
        )
    if optimizer is None:
        return method
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be one of optax's, like optax.adam(0.05), not {optimizer!r}."
        )

    observed = [data for one in experiment.conditions for data in one.observed.values()]
    samples = sum(int(np.sum(~np.isnan(data))) for data in observed)
    descender = GradientDescent(optimizer, samples + sum(x.cell_steps for x in experiment.spikes))
    loss = None if needs_jacobian else loss or optax.squared_error
    return dataclasses.replace(method, descender=descender, loss=loss)


def _as_limits(priors: Priors) -> Priors:
    return dataclasses.replace(priors, is_uniform=np.zeros_like(priors.is_uniform))
