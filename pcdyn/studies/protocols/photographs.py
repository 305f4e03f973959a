"""What an event camera sees of drifting photographs."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

import pcdyn as pc
from pcdyn.studies.protocols.common import Seed
from pcdyn.studies.protocols.event_camera import Camera, Frames

Image = Float[np.ndarray, "height width"]

_WHITE = 255  # In an image of 8 bits.
_DARK_CURRENT = 0.02  # Added to intensities from 0 to 1, so that black has a logarithm.
_MAX_FILTER_PIXELS = 100  # The widest blur or surround.
_SPARE_PIXELS = 2  # That a photograph needs beyond a patch and its drift, for interpolation.


@functools.cache
def sample_photographs() -> list[Image]:
    """scikit-learn's two photographs, as grey intensities from 0 to 1.

    They are by danielbuechele and vultilion, under CC BY 2.0.
    """
    from sklearn.datasets import load_sample_image

    in_colour = [load_sample_image(name) for name in ("china.jpg", "flower.jpg")]
    return [image.mean(axis=2) / _WHITE for image in in_colour]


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
    rng = np.random.default_rng(seed)
    patch_shape = np.array(camera.sensor)
    drift_pixels = camera.speed * camera.duration

    if photographs is None:
        images = sample_photographs()
    else:
        images = [np.asarray(photograph) for photograph in photographs]
    _check_photographs(images, patch_shape, drift_pixels)
    images = _log_intensities(images, blur, surround)
    shapes = np.array([image.shape for image in images])

    # One tall sheet of all the images lets a single lookup serve all the sequences. A window on it
    # has one more row and column than a patch, to interpolate between.
    sheet = _stack_vertically(images)
    top_rows = np.cumsum(shapes[:, 0]) - shapes[:, 0]
    windows = np.lib.stride_tricks.sliding_window_view(sheet, patch_shape + 1)

    chosen = rng.integers(len(images), size=sequences)
    angle = rng.uniform(0, 2 * np.pi, sequences)
    heading = np.stack([np.sin(angle), np.cos(angle)], axis=1)

    # The (y, x) of each patch's top left corner, halfway through its drift. It lies far enough
    # from the borders for the patch to stay inside its own image.
    margin = drift_pixels / 2
    halfway = rng.uniform(margin, shapes[chosen] - patch_shape - 1 - margin)
    halfway[:, 0] += top_rows[chosen]

    def scene(distance: float) -> Frames:
        corners = halfway + (distance - margin) * heading
        return _interpolate_patches(windows, corners)

    return camera.film(scene, rng)


def _check_photographs(images: list[Image], patch_shape: np.ndarray, drift_pixels: float) -> None:
    def is_usable(image: Image) -> bool:
        if image.ndim != 2:
            return False
        is_large_enough = all(image.shape > patch_shape + drift_pixels + _SPARE_PIXELS)
        return is_large_enough and 0 <= image.min() <= image.max() <= 1

    if not images or not all(is_usable(image) for image in images):
        needed = patch_shape + math.ceil(drift_pixels) + _SPARE_PIXELS
        raise pc.InputError(
            "Photographs must be 2-D arrays of intensities from 0 to 1, with more than "
            f"{needed.tolist()} pixels, so that a patch can drift."
        )


def _log_intensities(images: list[Image], blur: float, surround: float | None) -> list[Image]:
    """The log intensities of the blurred images, less their local means if there is a surround."""
    is_blur_valid = 0 <= blur <= _MAX_FILTER_PIXELS
    is_surround_valid = surround is None or 0 < surround <= _MAX_FILTER_PIXELS
    if not (is_blur_valid and is_surround_valid):
        raise pc.InputError(
            f"blur and surround go up to {_MAX_FILTER_PIXELS} pixels, not {blur} and {surround}."
        )

    filtered = []
    for image in images:
        blurred = gaussian_filter(image.astype(np.float32), blur)
        log_intensity = np.log(blurred + _DARK_CURRENT)
        if surround is not None:
            log_intensity = log_intensity - gaussian_filter(log_intensity, surround)
        filtered.append(log_intensity)
    return filtered


def _stack_vertically(images: list[Image]) -> Image:
    """The images one below another, with the narrower ones padded on the right."""
    width = max(image.shape[1] for image in images)
    padded = [np.pad(image, [(0, 0), (0, width - image.shape[1])]) for image in images]
    return np.vstack(padded)


def _interpolate_patches(
    windows: Float[np.ndarray, "y x height+1 width+1"], corners: Float[np.ndarray, "sequences 2"]
) -> Frames:
    """The patches whose top left corners lie at these (y, x), by bilinear interpolation."""
    whole_pixels, fractions = np.divmod(corners, 1)
    y, x = whole_pixels.astype(int).T
    y_fraction, x_fraction = fractions.T.astype(np.float32)[..., None, None]

    window = windows[y, x]
    shifted_down = window[:, :-1] + y_fraction * np.diff(window, axis=1)
    return shifted_down[..., :-1] + x_fraction * np.diff(shifted_down, axis=2)
