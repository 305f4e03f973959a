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
from pcdyn.studies.protocols.scenes import sample_photographs

MODULES = {"left": 0, "centre": 5, "right": 10}
"""The first column of a view that each module sees."""
SIDE, VIEW = 16, (16, 26)
_MAX_PATCHES = 200_000

Images = Float[np.ndarray, "images height width"]


@functools.cache  # Each new optimiser compiles again.
def _descent(rate: float, updates: int, decay: float) -> optax.GradientTransformation:
    rates = optax.exponential_decay(rate, updates, 1 / 6)
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rates))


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
        rate: The first learning rate. It falls to a sixth.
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
        if not (0 < self.centre < self.surround <= 10 and self.window > 0 and self.contrast > 0):
            raise pc.InputError(
                "Give 0 < centre < surround ≤ 10 pixels, and a window and a contrast above 0."
            )
        if not 1 <= self.batch_size <= self.patches <= _MAX_PATCHES:
            raise pc.InputError(f"Give 1 ≤ batch_size ≤ patches ≤ {_MAX_PATCHES:,}.")

    def model(self, seed: int = 0) -> pc.Hierarchy:
        """The untrained hierarchy. Its F is half the paper's energy."""
        keys = iter(jax.random.split(jax.random.key(seed), 6))

        def linear(units: int, below: int) -> eqx.nn.Linear:
            return eqx.nn.Linear(units, below, use_bias=False, key=next(keys))

        prior, broad = self.prior or pc.Gaussian(0.0, 1.0), pc.Gaussian(0.0, 0.05**-0.5)
        layers = {
            x: pc.Massive(1.0, size=32, predict=linear(32, 256), below=f"{x}_patch", prior=prior)
            for x in MODULES
        }
        parts = tuple(linear(128, 32) for _ in MODULES)
        cause = pc.Massive(
            1.0, sigma=10**0.5, size=128, predict=parts, below=tuple(MODULES), prior=broad
        )
        return pc.Hierarchy(**layers, cause=cause)

    def train(self, seed: int = 0) -> pc.Learned:
        """Learn from views of the photographs. The seed draws those, and the first weights."""
        optimizer = _descent(self.rate, self.patches // self.batch_size, self.decay)
        options: Any = {"batch_size": self.batch_size, "steps": self.steps, "seed": None}
        data = self.inputs(self.views(seed))
        return pc.learn(self.model(seed), data, optimizer=optimizer, **options)

    def views(self, seed: int = 0) -> Images:
        """Pieces of 16 × 26 pixels, from anywhere in the filtered photographs."""
        images = self.filtered(np.array(sample_photographs()))
        every = np.lib.stride_tricks.sliding_window_view(images, VIEW, axis=(1, 2))
        corners = np.random.default_rng(seed).integers(every.shape[:3], size=(self.patches, 3))
        return every[*corners.T]

    def filtered(self, images: Images) -> Images:
        """Intensities from 0 to 1 as the retina passes them on, at the photographs' gain."""

        def retina(x: Images) -> Images:
            near, far = (gaussian_filter(x, (0, sd, sd)) for sd in (self.centre, self.surround))
            return near - far

        gain = self.contrast / retina(np.array(sample_photographs())).std()
        return (gain * retina(images)).astype("float32")

    def inputs(self, views: Images) -> dict[str, Float[np.ndarray, "images 256"]]:
        """The model's three inputs, from filtered views."""
        profile = np.exp(-((np.arange(SIDE, dtype="float32") - 7.5) ** 2) / (2 * self.window**2))
        window = np.outer(profile, profile)
        return {
            f"{name}_patch": (window * views[..., first : first + SIDE]).reshape(len(views), -1)
            for name, first in MODULES.items()
        }

    @staticmethod
    def fields(model: pc.Hierarchy) -> Images:
        """The receptive fields of the central module: the patch that each unit predicts."""
        return np.asarray(pc.parameters(model)["centre.predict.weight"]).T.reshape(-1, SIDE, SIDE)
