"""The models that compete for an evoked response, with their priors. Times are in seconds.

"DCM" below is dynamic causal modelling of evoked responses, with the defaults that SPM gives it in
spm_dcm_erp, spm_erp_priors and spm_fx_erp.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import pcdyn as pc
from pcdyn.evoked.bumps import Bumps, Peaks
from pcdyn.support import option_error, unknown

Priors = Mapping[str, dist.Distribution]
OwnModels = Mapping[str, "pc.Hierarchy | tuple[pc.Hierarchy, Priors]"]

BUMPS = "bumps"
NOTHING = "nothing"
MAX_LAYERS = 6
"""A deeper hierarchy has more parameters than an evoked response can determine."""

# DCM's input peaks at 60 ms. This covers 30 to 190 ms, from touch to vision.
_LATENCY = 0.07
_WIDTH = 0.02  # DCM's is 16 ms.
_FRICTION = 0.04  # A layer's time constant, if its precision is 1. Peaks are some 100 ms apart.
_MASS = 1e-3  # With that friction, a layer in the chain rings at 7 Hz, with ζ near 0.45.
_DELAY = 0.016  # DCM's between cortical areas.
_CHANGE = np.sqrt(1 / 8)  # The SD of the log of DCM's effects of a condition.

# The bumps lie from the time of a P1 to that of a P3, unless the recording ends sooner.
_FIRST_TO_LAST_BUMP = 1 / 6
_LAST_BUMP = 0.36
_LAST_BUMP_IN_RECORDING = 0.75
_BUMP_WIDTH_IN_LATENCIES = 0.2  # Later components of evoked responses are broader.


class Difference(NamedTuple):
    """Something that may differ between conditions. It is this power of a free parameter."""

    path: str
    power: float = 1.0


@dataclass(frozen=True)
class Candidate:
    """A model, and what may be fitted in it.

    Attributes:
        model: With its starting values.
        readout: The recordings that each channel is a weighted sum of.
        priors: By path, for all that may be free.
        differences: By name, what may differ between conditions.
    """

    model: Any
    readout: tuple[str, ...]
    priors: dict[str, Any]
    differences: dict[str, Difference]


def log_normal(median: Any, spread: float) -> dist.Distribution:
    """The prior of a positive number. `spread` is the standard deviation of its logarithm."""
    return dist.LogNormal(np.log(median), np.asarray(spread))


def candidates(
    layers: int, duration: float, priors: Priors | None, own_models: OwnModels | None
) -> dict[str, Candidate]:
    """The built-in models and the user's, for a response that is recorded for this long."""
    if not (type(layers) is int and 1 <= layers <= MAX_LAYERS):
        raise option_error("layers= must be from 1 to {}, not {!r}.", MAX_LAYERS, layers)
    if duration < _LATENCY and not priors:
        raise option_error(
            "The response is recorded for {:.3g} s, and the priors are for a cortical one, which "
            "begins later. Check time_unit=, or give priors of your own to fit_evoked.",
            duration,
        )
    found = {name: _of_hierarchy(model) for name, model in _built_in(layers).items()}
    found[BUMPS] = _of_bumps(layers + 1, duration)

    own = dict(_checked(own_models, taken=list(found)))
    for name, (model, _) in own.items():
        found[name] = _of_hierarchy(model)
    found = _with_priors(found, priors)
    for name, (_, own_priors) in own.items():
        found |= _with_priors({name: found[name]}, own_priors)
    return found


def _built_in(layers: int) -> dict[str, "pc.Hierarchy"]:
    names = [f"u{number}" for number in range(1, layers + 1)]
    # The transient's latency holds the time to the first layer. So that has a delay only if there
    # is no other layer to close a loop with.
    delayed = {name: pc.Massless(friction=_FRICTION, delay=_DELAY) for name in names[1:] or names}
    massless = {name: pc.Massless(friction=_FRICTION) for name in names}
    massive = {name: pc.Massive(mass=_MASS, friction=_FRICTION) for name in names}
    return {
        "massless": pc.Hierarchy(**massless),
        "massive": pc.Hierarchy(**massive),
        "delayed": pc.Hierarchy(**(massless | delayed)),
    }


def _of_hierarchy(model: "pc.Hierarchy") -> Candidate:
    first, *higher = model.parts
    top = [first, *higher][-1]

    priors = {
        "inputs.latency": log_normal(_LATENCY, 0.5),
        "inputs.width": log_normal(_WIDTH, 0.4),
        "inputs.offset_size": dist.Normal(0.0, 1.0),  # An off-response may have either sign.
        "inputs.size": log_normal(1.0, _CHANGE),
        # A precision is 1 / σ².
        f"{first}.sigma.factor": log_normal(1.0, _CHANGE / 2),
        f"{first}.friction.factor": log_normal(1.0, _CHANGE),
    }
    by_field = {
        "friction": log_normal(_FRICTION, 1.0),
        "mass": log_normal(_MASS, 1.0),
        "delay": log_normal(_DELAY, 0.5),
        "error_time": log_normal(_DELAY, 0.5),  # DCM's synapses take 8 and 16 ms.
        "sigma": log_normal(1.0, 0.5),  # Precisions differ by a factor of about e.
    }
    known = pc.parameters(model)
    for layer in model.parts:
        for field, prior in by_field.items():
            if f"{layer}.{field}" in known:
                priors[f"{layer}.{field}"] = prior
    # Scaling all masses, frictions and precisions together changes nothing, so one is held.
    priors.pop(f"{first}.sigma", None)

    differences = {
        "input": Difference("inputs.size"),
        "precision": Difference(f"{first}.sigma.factor", power=-2),
        "friction": Difference(f"{first}.friction.factor"),
    }
    errors = [f"{layer}.error*" for layer in model.parts]
    return Candidate(model, (*errors, f"{top}.state"), priors, differences)


def _of_bumps(count: int, duration: float) -> Candidate:
    last = min(_LAST_BUMP, _LAST_BUMP_IN_RECORDING * duration)
    latencies = np.geomspace(_FIRST_TO_LAST_BUMP * last, last, count)
    widths = _BUMP_WIDTH_IN_LATENCIES * latencies
    # Each bump has a place of its own. Under one prior they could swap, and the evidence would be
    # spread over more minima than a search finds.
    priors = {
        "bumps.latency": log_normal(latencies, 0.4),
        "bumps.width": log_normal(widths, 0.5),
        "bumps.offset_size": dist.Normal(0.0, 1.0),
        "bumps.height": dist.Normal(1.0, 0.5),  # So a bump can be absent in one condition.
    }
    model = Bumps(Peaks(jnp.asarray(latencies), jnp.asarray(widths), jnp.ones(count)))
    return Candidate(model, ("bumps",), priors, {"heights": Difference("bumps.height")})


def _checked(own_models: Any, taken: list[str]) -> dict[str, tuple["pc.Hierarchy", Any]]:
    """The user's hierarchies by name, each with its own priors or None."""
    if own_models is None:
        return {}
    example = '{"mine": hierarchy} or {"mine": (hierarchy, priors)}'
    if not (isinstance(own_models, Mapping) and all(isinstance(x, str) for x in own_models)):
        raise pc.InputError(f"Give models by name, as in {example}.")
    found = {}
    for name, given in own_models.items():
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        model, priors = given if is_pair else (given, None)
        if name in taken:
            raise pc.InputError(f"A built-in model is called {name!r}. Give yours another name.")
        if not isinstance(model, pc.Hierarchy):
            raise pc.InputError(f"Model {name!r} must be a Hierarchy, as in {example}.")
        if list(model.input_shapes()) != ["input"]:
            raise pc.InputError(f"Model {name!r} must take one input, which the transients drive.")
        found[name] = model, priors
    return found


def _with_priors(found: dict[str, Candidate], priors: Any) -> dict[str, Candidate]:
    """The candidates with the user's priors. One for a parameter that had none sets it free."""
    if priors is None:
        return found
    if not isinstance(priors, Mapping):
        raise pc.InputError('Give priors by pattern, as in {"*.mass": dist.LogNormal(-7, 1)}.')
    paths = {name: [*one.priors, *pc.parameters(one.model)] for name, one in found.items()}
    changed = {name: dict(one.priors) for name, one in found.items()}
    for pattern, prior in priors.items():
        if not isinstance(prior, dist.Distribution):
            raise pc.InputError(
                f"The prior of {pattern} must be one of numpyro.distributions, not {prior!r}."
            )
        matches = [
            (name, path)
            for name, one in found.items()
            for path in paths[name]
            if _selects(str(pattern), path, one)
        ]
        if not matches:
            raise unknown("parameter", pattern, sorted(set().union(*paths.values())))
        for name, path in matches:
            changed[name][path] = prior
    return {
        name: Candidate(one.model, one.readout, changed[name], one.differences)
        for name, one in found.items()
    }


def _selects(pattern: str, path: str, candidate: Candidate) -> bool:
    """Whether a pattern means this path. A wildcard passes over the factors and the held sigma."""
    if path.endswith(".factor") and not pattern.endswith(".factor"):
        return False
    is_held = path not in candidate.priors and f"{path}.factor" in candidate.priors
    return pattern == path if is_held else fnmatchcase(path, pattern)
