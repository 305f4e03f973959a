"""The checks and defaults of the arguments that bars and gratings have in common."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

import pcdyn as pc
from pcdyn.support import as_doubles


def per_sequence(values: ArrayLike, count: int, name: str) -> Float[np.ndarray, " count"]:
    """A value for each of `count` sequences, from as many or from one. `name` is for errors."""
    values = np.ravel(as_doubles(values, name))
    if len(values) not in (1, count):
        raise pc.InputError(f"Give one {name}, or one for each of the {count} angles.")
    return np.broadcast_to(values, count)


def checked_centre(centre: ArrayLike | None, sensor: tuple[int, int]) -> Float[np.ndarray, " 2"]:
    """The (y, x) of a stimulus's centre in pixels, which by default is the sensor's."""
    last_pixel = np.array(sensor) - 1
    point = last_pixel / 2 if centre is None else as_doubles(centre, "centre")

    is_on_sensor = point.shape == (2,) and ((point >= 0) & (point <= last_pixel)).all()
    if not is_on_sensor:
        raise pc.InputError(
            f"centre must be a (y, x) from 0 to {last_pixel.tolist()}, not {centre!r}."
        )
    return point


def drift_directions(
    given: ArrayLike | None, count: int, rng: np.random.Generator
) -> Float[np.ndarray, " count"]:
    """Each sequence's direction of drift, 1 or -1: as given, or else at random."""
    # These are drawn in any case, so that giving directions changes no later random number.
    drawn = rng.choice([-1, 1], count)

    directions = per_sequence(drawn if given is None else given, count, "direction")
    if (abs(directions) != 1).any():
        raise pc.InputError("Each of the directions must be 1 or -1.")
    return directions
