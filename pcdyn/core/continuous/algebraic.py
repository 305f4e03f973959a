"""Variables that follow the others at once. See `AbstractModel.algebraic_paths`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from pcdyn.core.continuous.flat import Flat, Vector
from pcdyn.core.model import AbstractModel
from pcdyn.core.paths import leaves_by_path


@dataclasses.dataclass(frozen=True, eq=False)
class Algebraic:
    """A model's algebraic variables. A step holds them still, and then sets them to their values.

    Attributes:
        flat: The model, whose slope for each of them is its true value minus its present one.
        mask: Which entries of the variables they are.
    """

    flat: Flat
    mask: Bool[np.ndarray, " variables"]

    @classmethod
    def of(cls, model: Any, flat: Flat) -> "Algebraic | None":
        """Those of a model, or None if it has none."""
        paths = model.algebraic_paths() if isinstance(model, AbstractModel) else ()
        if not paths:
            return None
        variables = leaves_by_path(flat.unravel(flat.y))
        sizes = [variable.size for variable in variables.values()]
        return cls(flat, np.repeat([path in paths for path in variables], sizes))

    def slope_of_others(self, y: Vector, drive: Any) -> Vector:
        """The vector field, with 0 for the algebraic variables."""
        return jnp.where(self.mask, 0, self.flat.slope(y, drive))

    def settled(self, y: Vector, drive: Any) -> Vector:
        """The variables, with the true values of the algebraic ones."""
        others = jnp.where(self.mask, 0, y)
        return jnp.where(self.mask, self.flat.slope(others, drive), y)
