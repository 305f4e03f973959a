"""NumPyro's distributions as priors, cut off where a value's domain or its bounds end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn.core.errors import InputError
from pcdyn.fitting.compiled import Compiled
from pcdyn.fitting.evaluator import Values
from pcdyn.fitting.family import in_precision
from pcdyn.fitting.free import Free, Places

# Not every distribution has quantiles or a cumulative function, but all can be drawn from. So many
# draws give the mass of half a distribution to 0.8 %.
_DRAWS = 16_384
_MIN_MASS = 0.02  # With less inside the bounds, a prior is surely a mistake.
_LEVELS = (np.arange(256) + 0.5) / 256  # The quantiles that are kept.

Shapes = list[tuple[int, ...]]


class Prior(NamedTuple):
    """A distribution for each number of one free parameter, and the ends of its support."""

    name: str
    places: Places
    distribution: Any
    support: tuple[Any, Any]


def as_prior(parameter: Free, given: Any) -> Prior:
    """Check what the user gave."""
    from numpyro.distributions import Distribution

    name = parameter.name
    shape = parameter.places.shape
    if not isinstance(given, Distribution):
        raise InputError(
            f"The prior of {name} must be one of numpyro.distributions, such as LogNormal(-2, 1), "
            f"not {given!r}. A range goes in bounds=."
        )
    support: Any = given.support
    if support is None or support.is_discrete or given.event_shape:
        raise InputError(
            f"The prior of {name} must be a continuous distribution of one number, which "
            f"{type(given).__name__} is not."
        )
    try:
        np.broadcast_to(np.empty(given.batch_shape), shape)
    except ValueError:
        raise InputError(
            f"The prior of {name} has shape {given.batch_shape}, but {name} has {shape}."
        ) from None
    ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    return Prior(name, parameter.places, given, (np.asarray(ends[0]), np.asarray(ends[1])))


class Distributions:
    """All of a fit's priors, between `low` and `high`.

    Attributes:
        covers: Which values have one.
    """

    def __init__(self, priors: list[Prior], low: Values, high: Values) -> None:
        self._places = np.concatenate([prior.places.ravel() for prior in priors])
        self.covers = np.isin(np.arange(len(low)), self._places)
        distributions = [prior.distribution for prior in priors]
        shapes = [prior.places.shape for prior in priors]
        self._log_density = Compiled(_log_density, distributions, shapes)

        with jax.enable_x64():
            try:
                draws = np.asarray(Compiled(_draws, distributions, shapes)())
            except NotImplementedError:
                raise InputError(
                    "A prior must be proper, so that it can be drawn from. Leave out an improper "
                    "one, or give bounds in its place."
                ) from None
        names = [prior.name for prior in priors for _ in range(prior.places.size)]
        self._log_masses = np.zeros(len(names))
        self._quantiles = np.zeros((len(names), len(_LEVELS)))
        for row, place in enumerate(self._places):
            inside = draws[row, (draws[row] >= low[place]) & (draws[row] <= high[place])]
            if len(inside) < _MIN_MASS * _DRAWS:
                raise InputError(
                    f"{names[row]} lies from {low[place]:g} to {high[place]:g}, where its prior "
                    f"has {len(inside) / _DRAWS:.1%} of its mass. Change the prior or the bounds."
                )
            self._log_masses[row] = np.log(len(inside) / _DRAWS)
            self._quantiles[row] = np.quantile(inside, _LEVELS)

    def log_density(self, values: Values) -> Float[np.ndarray, "3 values"]:
        """That of each value, and its first two derivatives. They are 0 where there is no prior."""
        found = np.zeros((3, len(values)))
        with jax.enable_x64():
            found[:, self._places] = self._log_density(values[self._places])
        found[0, self._places] -= self._log_masses
        return found

    def quantiles(self, levels: Float[np.ndarray, "n values"]) -> Float[np.ndarray, "n values"]:
        """Those of each value, and 0 where there is no prior."""
        found = np.zeros(levels.shape)
        for place, quantiles in zip(self._places, self._quantiles, strict=True):
            found[:, place] = np.interp(levels[:, place], _LEVELS, quantiles)
        return found


def _draws(distributions: list[Any], shapes: Shapes) -> Float[Array, "values draws"]:
    keys = jax.random.split(jax.random.key(0), len(distributions))
    parts = []
    for distribution, shape, key in zip(distributions, shapes, keys, strict=True):
        draws = jax.tree.map(in_precision, distribution).expand(shape).sample(key, (_DRAWS,))
        parts.append(draws.reshape(_DRAWS, -1).T)
    return jnp.concatenate(parts)


def _log_density(
    distributions: list[Any], shapes: Shapes, values: Float[Array, " values"]
) -> Float[Array, "3 values"]:
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])

    def each(values: Array) -> Array:
        parts = zip(distributions, shapes, jnp.split(values, ends[:-1]), strict=True)
        return jnp.concatenate(
            [
                jax.tree.map(in_precision, distribution).log_prob(part.reshape(shape)).ravel()
                for distribution, shape, part in parts
            ]
        )

    # Each density depends on its own value alone, so one tangent gives all the derivatives.
    ones = jnp.ones_like(values)

    def with_slope(values: Array) -> tuple[Array, Array]:
        return jax.jvp(each, (values,), (ones,))

    (density, first), (_, second) = jax.jvp(with_slope, (values,), (ones,))
    return jnp.stack([density, first, second])
