"""What an event camera sees of drifting photographs and gratings."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

import pcdyn as pc
from pcdyn.studies.protocols.stimuli import Seed, drawn_directions, on_sensor, one_each
from pcdyn.support import as_doubles

Frames = Float[np.ndarray, "sequences height width"]
_MAX_PIXELS = 20_000_000
_MAX_EVENTS = 200_000_000
_DARK = 0.02  # Added to intensities from 0 to 1, as a pixel's dark current is.
_PIXELS_PER_FRAME = 0.25


class Camera(NamedTuple):
    """An ideal event camera, and the sequences that it records one after another.

    Attributes:
        sensor: The (height, width) in pixels.
        threshold: The change in log intensity that makes an event.
        noise_hz: The rate of spontaneous events in every channel.
        speed: How fast the scene drifts, in pixels per ms.
        duration: The length of each sequence in ms.
    """

    sensor: tuple[int, int] = (16, 16)
    threshold: float = 0.15
    noise_hz: float = 2.0
    speed: float = 0.13
    duration: float = 200.0

    def check(self, sequences: int) -> None:
        """Refuse settings that make no sense, or too many events."""
        sizes = np.array([sequences, *self.sensor, self.threshold, self.speed, self.duration])
        if not (np.isfinite(sizes).all() and (sizes > 0).all() and self.noise_hz >= 0):
            raise pc.InputError(f"{self} needs sequences, sizes above 0 and a rate from 0.")
        pixels = sequences * math.prod(self.sensor)
        if pixels > _MAX_PIXELS or pixels * self.noise_hz * self.duration > 500 * _MAX_EVENTS:
            raise pc.InputError(f"{sequences:,} sequences are too many at once. Make fewer.")

    def film(self, scene: Callable[[float], Frames], rng: np.random.Generator) -> pc.Events:
        """The events of ``scene(distance)``, which gives log intensities after drifting that far.

        A pixel fires whenever its log intensity is a threshold away from the level of its last
        event. Between frames, the log intensity is taken to change linearly.
        """
        frames = math.ceil(self.speed * self.duration / _PIXELS_PER_FRAME)
        pixels, interval = math.prod(self.sensor), self.duration / frames
        before = scene(0.0).ravel() / self.threshold
        level = before + rng.uniform(-0.5, 0.5, before.size).astype(before.dtype)
        spontaneous = rng.poisson(2 * before.size * self.noise_hz * self.duration / 1000)
        times = [rng.uniform(0, self.duration, spontaneous)]
        units, count = [rng.integers(2 * before.size, size=spontaneous)], spontaneous
        for frame in range(frames):
            after = scene((frame + 1) * interval * self.speed).ravel() / self.threshold
            firing = np.flatnonzero(abs(after - level) >= 1)
            while firing.size:
                sign = np.sign(after[firing] - level[firing])
                level[firing] += sign
                share = (level[firing] - before[firing]) / (after[firing] - before[firing])
                times.append((frame + share.astype(float).clip(0, 0.999)) * interval)
                units.append(2 * firing + (sign < 0))
                if (count := count + firing.size) > _MAX_EVENTS:
                    raise pc.InputError(f"That is over {_MAX_EVENTS:,} events. Raise threshold.")
                firing = firing[abs(after[firing] - level[firing]) >= 1]
            before = after
        sequence, channel = np.divmod(np.concatenate(units), 2 * pixels)
        return pc.Events(np.concatenate(times) + sequence * self.duration, channel, 2 * pixels)


@functools.cache
def sample_photographs() -> list[np.ndarray]:
    """scikit-learn's two, in grey. They are by danielbuechele and vultilion, under CC BY 2.0."""
    from sklearn.datasets import load_sample_image

    return [load_sample_image(name).mean(axis=2) / 255 for name in ("china.jpg", "flower.jpg")]


def drifting_photographs(
    sequences: int,
    camera: Camera = Camera(),  # noqa: B008
    *,
    photographs: Sequence[ArrayLike] | None = None,
    blur: float = 0.0,
    surround: float | None = None,
    seed: Seed = 0,
) -> pc.Events:
    """The events of patches of photographs, each drifting in a random direction.

    Args:
        sequences: How many patches to show, one after another.
        camera: The sensor, the speed and the duration of each sequence.
        photographs: Grey images with intensities from 0 to 1. By default, scikit-learn's two.
        blur: The standard deviation of the lens's Gaussian blur, in pixels.
        surround: Subtract the local mean log intensity, over a Gaussian this wide, as a retina's
            surround does. It weakens the broad shading that dominates photographs.
        seed: Draws the patches, the directions and the noise.
    """
    camera.check(sequences)
    rng, size = np.random.default_rng(seed), np.array(camera.sensor)
    images = sample_photographs() if photographs is None else list(map(np.asarray, photographs))
    reach = camera.speed * camera.duration
    if not images or not all(
        x.ndim == 2 and (x.shape > size + reach + 2).all() and 0 <= x.min() <= x.max() <= 1
        for x in images
    ):
        raise pc.InputError(
            "Photographs must be 2-D arrays of intensities from 0 to 1, with more than "
            f"{(size + math.ceil(reach) + 2).tolist()} pixels, so that a patch can drift."
        )
    if not (0 <= blur <= 100 and (surround is None or 0 < surround <= 100)):
        raise pc.InputError(f"blur and surround go up to 100 pixels, not {blur} and {surround}.")
    images = [np.log(gaussian_filter(image.astype("f4"), blur) + _DARK) for image in images]
    if surround is not None:
        images = [image - gaussian_filter(image, surround) for image in images]
    # One tall sheet lets a single lookup serve all the sequences.
    shapes = np.array([image.shape for image in images])
    sheet = np.vstack([np.pad(x, [(0, 0), (0, shapes[:, 1].max() - x.shape[1])]) for x in images])
    patches = np.lib.stride_tricks.sliding_window_view(sheet, size + 1)
    chosen, angle = rng.integers(len(images), size=sequences), rng.uniform(0, 2 * np.pi, sequences)
    heading = np.stack([np.sin(angle), np.cos(angle)], axis=1)
    middle = rng.uniform(reach / 2, shapes[chosen] - size - 1 - reach / 2)
    middle[:, 0] += (np.cumsum(shapes[:, 0]) - shapes[:, 0])[chosen]

    def scene(distance: float) -> Frames:
        corner, rest = np.divmod(middle + (distance - reach / 2) * heading, 1)
        patch, (down, right) = patches[*corner.astype(int).T], rest.T.astype("f4")[..., None, None]
        rows = patch[:, :-1] + down * np.diff(patch, axis=1)
        return rows[..., :-1] + right * np.diff(rows, axis=2)

    return camera.film(scene, rng)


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
    half = one_each(math.inf if size is None else size, count, "size")[:, None, None] / 2
    if not (0 < period < math.inf and 0 <= amplitude < math.inf and (half > 0).all()):
        raise pc.InputError("Gratings need a period and a size above 0, and an amplitude.")
    if surround_angles is not None and (size is None or not surround_width > 0):
        raise pc.InputError("A surround needs the size of its centre, and a width above 0.")
    rng, (y, x) = np.random.default_rng(seed), np.indices(camera.sensor)
    middle = on_sensor(centre, camera.sensor)
    distance = np.maximum(abs(y - middle[0]), abs(x - middle[1]))
    inside = distance < half
    if not inside.any(axis=(1, 2)).all():
        raise pc.InputError("A grating's square holds no pixel. Give a larger size.")
    phase = rng.uniform(0, period, (count, 1, 1))
    direction = drawn_directions(directions, count, rng)[:, None, None]

    def across(given: ArrayLike) -> Frames:
        turned = one_each(given, count, "angle")[:, None, None]
        if not np.isfinite(turned).all():
            raise pc.InputError("Gratings need finite angles.")
        return (direction * (y * np.cos(turned) - x * np.sin(turned) + phase)).astype("f4")

    layers = [(across(angles), inside)]
    if overlay_angles is not None:
        layers.append((across(overlay_angles), inside))
    if surround_angles is not None:
        layers.append((across(surround_angles), ~inside & (distance < half + surround_width)))

    def scene(moved: float) -> Frames:
        waves = [shown * np.sin(2 * np.pi / period * (place - moved)) for place, shown in layers]
        return amplitude * np.sum(waves, axis=0)

    return camera.film(scene, rng)
