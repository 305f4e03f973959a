"""What an event camera sees of drifting gratings."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

import pcdyn as pc
from pcdyn.studies.protocols.common import Seed
from pcdyn.studies.protocols.event_camera import Camera, Frames
from pcdyn.studies.protocols.stimulus_arguments import (
    checked_centre,
    drift_directions,
    per_sequence,
)
from pcdyn.support import as_doubles


class _Grating(NamedTuple):
    """One of the gratings that add up to a scene.

    Attributes:
        position: How far each pixel lies along the direction of drift, in pixels.
        is_shown: The pixels that the grating covers.
    """

    position: Frames
    is_shown: Bool[np.ndarray, "sequences height width"]


def drifting_gratings(
    angles: ArrayLike,
    camera: Camera = Camera(),  # noqa: B008
    *,
    period: float = 8.0,
    amplitude: float = 0.4,
    size: ArrayLike | None = None,
    centre: tuple[float, float] | None = None,
    directions: ArrayLike | None = None,
    overlay_angles: ArrayLike | None = None,
    surround_angles: ArrayLike | None = None,
    surround_width: float = math.inf,
    seed: Seed = 0,
) -> pc.Events:
    """The events of gratings, each drifting one way or the other along its normal.

    Sizes, directions and further angles are one for all, or one for each grating. An overlay or a
    surround has its grating's period, amplitude and direction, and at the same angle its phase.

    Args:
        angles: Each grating's orientation in radians, from the x axis towards the y axis.
        camera: The sensor, the speed and the duration of each sequence.
        period: The distance between bright stripes, in pixels.
        amplitude: Of the sinusoid in log intensity.
        size: Show the grating only in a square with sides of this many pixels, on a still ground.
        centre: The (y, x) of that square's middle, by default the sensor's. The first pixel is at
            (0, 0). An even size needs a centre between pixels, and an odd size one on a pixel.
        directions: 1 for horizontal stripes to move towards larger y, or -1. By default random.
        overlay_angles: Superimpose a second grating at these orientations, in log intensity.
        surround_angles: Put a grating at these orientations around the square.
        surround_width: That surround's width in pixels. By default it fills the sensor.
        seed: Draws the directions, the phases and the noise.
    """
    count = np.size(as_doubles(angles, "angles"))
    camera.check(count)

    # Values of each sequence are [sequence, 1, 1], so that they broadcast over the pixels.
    sizes = per_sequence(math.inf if size is None else size, count, "size")
    half_side = sizes[:, None, None] / 2
    if not (0 < period < math.inf and 0 <= amplitude < math.inf and (half_side > 0).all()):
        raise pc.InputError("Gratings need a period and a size above 0, and an amplitude.")
    if surround_angles is not None and (size is None or not surround_width > 0):
        raise pc.InputError("A surround needs the size of its centre, and a width above 0.")

    # The pixels within some Chebyshev distance of the centre form a square.
    y, x = np.indices(camera.sensor)
    centre_y, centre_x = checked_centre(centre, camera.sensor)
    from_centre = np.maximum(abs(y - centre_y), abs(x - centre_x))
    in_square = from_centre < half_side
    if not in_square.any(axis=(1, 2)).all():
        raise pc.InputError("A grating's square holds no pixel. Give a larger size.")

    rng = np.random.default_rng(seed)
    phase_pixels = rng.uniform(0, period, (count, 1, 1))
    direction = drift_directions(directions, count, rng)[:, None, None]

    def make_grating(given_angles: ArrayLike, is_shown: np.ndarray) -> _Grating:
        angle = per_sequence(given_angles, count, "angle")[:, None, None]
        if not np.isfinite(angle).all():
            raise pc.InputError("Gratings need finite angles.")

        across_stripes = y * np.cos(angle) - x * np.sin(angle)
        position = direction * (across_stripes + phase_pixels)
        return _Grating(position.astype(np.float32), is_shown)

    gratings = [make_grating(angles, in_square)]
    if overlay_angles is not None:
        gratings.append(make_grating(overlay_angles, in_square))
    if surround_angles is not None:
        in_surround = ~in_square & (from_centre < half_side + surround_width)
        gratings.append(make_grating(surround_angles, in_surround))

    radians_per_pixel = 2 * np.pi / period

    def scene(distance: float) -> Frames:
        waves = []
        for grating in gratings:
            wave = np.sin(radians_per_pixel * (grating.position - distance))
            waves.append(np.where(grating.is_shown, wave, 0))
        return amplitude * np.sum(waves, axis=0)

    return camera.film(scene, rng)
