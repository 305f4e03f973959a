"""Rao and Ballard's (1999) model of visual cortex, and how it learns from photographs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float
from scipy.ndimage import gaussian_filter

import pcdyn as pc
from pcdyn.studies.protocols.photographs import sample_photographs

PATCH_SIDE = 16
"""The side of the square that a module sees, in pixels."""

VIEW_SHAPE = (16, 26)
"""The (height, width) of what the three modules see together, in pixels."""

MODULE_OFFSETS = {"left": 0, "centre": 5, "right": 10}
"""The first column of a view that each module sees."""

MODULE_UNITS = 32
"""The units in each of those three modules."""

_TOP_UNITS = 128
_TOP_DOWN_VARIANCE = 10  # The paper's σ² of the top module's prediction errors.
_TOP_PRIOR_PRECISION = 0.05  # The paper's α for the top module.
_FINAL_RATE_SHARE = 1 / 6  # What is left of the learning rate after the last update.
_MAX_SURROUND_PIXELS = 10
_MAX_PATCHES = 200_000

Images = Float[np.ndarray, "images height width"]


@functools.cache  # Each new optimiser compiles again.
def _optimizer(rate: float, updates: int, decay: float) -> optax.GradientTransformation:
    """Gradient descent with weight decay, at a rate that falls exponentially."""
    schedule = optax.exponential_decay(rate, updates, _FINAL_RATE_SHARE)
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(schedule))


@dataclass(frozen=True, kw_only=True)
class RaoBallard:
    """Three modules that each predict a 16 × 16 patch, under one that predicts them all.

    The photographs are scikit-learn's two, by danielbuechele and vultilion (CC BY 2.0).

    Attributes:
        prior: The energy on the three modules' states. By default Gaussian(0, 1).
        centre: The SD of the centre of the retina's difference of Gaussians, in pixels.
        surround: The SD of its surround.
        window: The SD of the Gaussian that weights each patch.
        contrast: The SD to which the filtered photographs are scaled.
        patches: How many views to learn from, up to 200,000.
        batch_size: The views in each update.
        steps: The force evaluations in which the states settle before an update.
        rate: The first learning rate, per update. It falls to a sixth.
        decay: The weight decay λ.
    """

    prior: Callable[[Array], Any] | None = None
    centre: float = 1.3
    surround: float = 2.6
    window: float = 4.8
    contrast: float = 10.0
    patches: int = 50_000
    batch_size: int = 50
    steps: int = 60
    rate: float = 0.5
    decay: float = 0.02

    def __post_init__(self) -> None:
        is_filter_valid = 0 < self.centre < self.surround <= _MAX_SURROUND_PIXELS
        if not (is_filter_valid and self.window > 0 and self.contrast > 0):
            raise pc.InputError(
                f"Give 0 < centre < surround ≤ {_MAX_SURROUND_PIXELS} pixels, and a window and a "
                "contrast above 0."
            )
        if not 1 <= self.batch_size <= self.patches <= _MAX_PATCHES:
            raise pc.InputError(f"Give 1 ≤ batch_size ≤ patches ≤ {_MAX_PATCHES:,}.")

    def model(self, seed: int = 0) -> pc.Hierarchy:
        """The untrained hierarchy. Its free energy F is half the paper's energy."""
        # Each module has two matrices: by one it predicts, and by the other it is predicted.
        keys = iter(jax.random.split(jax.random.key(seed), 2 * len(MODULE_OFFSETS)))

        def linear(units: int, units_below: int) -> eqx.nn.Linear:
            return eqx.nn.Linear(units, units_below, use_bias=False, key=next(keys))

        module_prior = self.prior or pc.Gaussian(0.0, 1.0)
        modules = {}
        for name in MODULE_OFFSETS:
            modules[name] = pc.Massive(
                mass=1.0,
                size=MODULE_UNITS,
                predict=linear(MODULE_UNITS, PATCH_SIDE**2),
                below=f"{name}_patch",
                prior=module_prior,
            )

        top = pc.Massive(
            mass=1.0,
            sigma=_TOP_DOWN_VARIANCE**0.5,
            size=_TOP_UNITS,
            predict=tuple(linear(_TOP_UNITS, MODULE_UNITS) for _ in modules),
            below=tuple(modules),
            prior=pc.Gaussian(0.0, _TOP_PRIOR_PRECISION**-0.5),
        )
        return pc.Hierarchy(**modules, cause=top)

    def train(self, seed: int = 0) -> pc.Learned:
        """Learn from views of the photographs. The seed draws those, and the first weights."""
        updates = self.patches // self.batch_size
        return pc.learn(
            self.model(seed),
            self.inputs(self.views(seed)),
            optimizer=_optimizer(self.rate, updates, self.decay),
            batch_size=self.batch_size,
            steps=self.steps,
            seed=None,  # No shuffling: the views are in a random order already.
        )

    def views(self, seed: int = 0) -> Images:
        """Pieces of 16 × 26 pixels, from anywhere in the filtered photographs."""
        images = self.filtered(np.array(sample_photographs()))
        all_views = np.lib.stride_tricks.sliding_window_view(images, VIEW_SHAPE, axis=(1, 2))

        rng = np.random.default_rng(seed)
        image, top, left = rng.integers(all_views.shape[:3], size=(self.patches, 3)).T
        return all_views[image, top, left]

    def filtered(self, images: Images) -> Images:
        """Intensities from 0 to 1 as the retina passes them on, at the photographs' gain."""

        def difference_of_gaussians(images: Images) -> Images:
            centre = gaussian_filter(images, (0, self.centre, self.centre))
            surround = gaussian_filter(images, (0, self.surround, self.surround))
            return centre - surround

        photographs = np.array(sample_photographs())
        gain = self.contrast / difference_of_gaussians(photographs).std()
        return (gain * difference_of_gaussians(images)).astype("float32")

    def inputs(self, views: Images) -> dict[str, Float[np.ndarray, "images 256"]]:
        """The model's three inputs, from filtered views: flattened patches in a Gaussian window."""
        from_middle = np.arange(PATCH_SIDE, dtype="float32") - (PATCH_SIDE - 1) / 2
        profile = np.exp(-(from_middle**2) / (2 * self.window**2))
        window = np.outer(profile, profile)

        inputs = {}
        for name, offset in MODULE_OFFSETS.items():
            patches = views[..., offset : offset + PATCH_SIDE]
            inputs[f"{name}_patch"] = (window * patches).reshape(len(views), -1)
        return inputs

    @staticmethod
    def fields(model: pc.Hierarchy) -> Images:
        """The receptive fields of the central module: the patch that each unit predicts."""
        pixels_by_unit = np.asarray(pc.parameters(model)["centre.predict.weight"])
        return pixels_by_unit.T.reshape(-1, PATCH_SIDE, PATCH_SIDE)
