"""One transition of NumPyro's No-U-Turn sampler, on a density that the host computes.

The density runs compiled code of its own, which can deadlock inside a callback from other compiled
code. So nothing calls back. The host takes the leapfrog steps and writes them in a table, in which
NumPyro builds its tree. If the tree runs off one end, the host extends that end, and the tree is
built again from the same random numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

Vector = Float[np.ndarray, " values"]
Potential = Callable[[Vector], tuple[float, Vector]]
"""−log density and its gradient. The first is infinite where the model fails."""

# These are as in Stan and NumPyro.
_MAX_TREE_DEPTH = 10
_MAX_ENERGY_ERROR = 1000.0
_START = 2**_MAX_TREE_DEPTH  # The start's row in the table, which leaves room for any tree.


class Position(NamedTuple):
    """A point, with the potential and its gradient there."""

    point: Vector
    potential: float
    gradient: Vector


class Transition(NamedTuple):
    """Where a trajectory led.

    Attributes:
        acceptance: The mean of the Metropolis probabilities along it.
        has_diverged: Whether it lost track of the energy, or met a point where the model fails.
        visited: Where it computed the potential.
    """

    position: Position
    acceptance: float
    has_diverged: bool
    visited: list[Position]


def transition(
    potential: Potential, start: Position, step_size: float, generator: np.random.Generator
) -> Transition:
    """The next draw, under a unit mass matrix."""
    momentum = generator.standard_normal(len(start.point))
    key = generator.integers(2**32, size=2, dtype=np.uint32)
    trajectory = _Trajectory(potential, start, momentum)
    while True:
        with jax.enable_x64():
            found = np.asarray(_tree(trajectory.table, key))
        first, last, chosen, acceptance, has_diverged = found.tolist()
        if first not in trajectory.positions:
            trajectory.double(-step_size)
        elif last not in trajectory.positions:
            trajectory.double(step_size)
        else:
            visited = [one for row, one in trajectory.positions.items() if row != _START]
            position = trajectory.positions[int(chosen)]
            return Transition(position, acceptance, bool(has_diverged), visited)


class _Trajectory:
    """Leapfrog steps forwards and backwards from a start.

    Attributes:
        table: In each row, the potential and then the momentum. A row that has not been computed
            has an infinite potential, at which a tree stops.
        positions: By row.
    """

    def __init__(self, potential: Potential, start: Position, momentum: Vector) -> None:
        self._potential = potential
        self.table = np.zeros((2 * _START, 1 + len(momentum)))
        self.table[:, 0] = np.inf
        self.positions: dict[int, Position] = {}
        self._write(_START, start, momentum)
        self._max_energy = start.potential + momentum @ momentum / 2 + _MAX_ENERGY_ERROR

    def double(self, step: float) -> None:
        """Add as many steps as there are, unless they diverge. The step's sign says where."""
        row = max(self.positions) if step > 0 else min(self.positions)
        point, _, gradient = self.positions[row]
        momentum = self.table[row, 1:]
        for _ in range(len(self.positions)):
            momentum = momentum - step / 2 * gradient
            point = point + step * momentum
            potential, gradient = self._potential(point)
            momentum = momentum - step / 2 * gradient
            row += 1 if step > 0 else -1
            self._write(row, Position(point, potential, gradient), momentum)
            if not potential + momentum @ momentum / 2 <= self._max_energy:
                return

    def _write(self, row: int, position: Position, momentum: Vector) -> None:
        self.positions[row] = position
        self.table[row, 0] = position.potential
        self.table[row, 1:] = momentum


@jax.jit
def _tree(table: Float[Array, "rows 1+values"], key: UInt32[Array, "2"]) -> Float[Array, "5"]:
    """Its first, last and chosen rows, its acceptance, and whether it diverged."""
    from numpyro.infer.hmc_util import IntegratorState, build_tree, euclidean_kinetic_energy

    # To NumPyro, a position is the number of its row. It looks only at momenta and energies.
    def state_at(row: Int[Array, ""]) -> Any:
        return IntegratorState(row, table[row, 1:], table[row, 0], jnp.zeros(()))

    def step(direction: Array, _: Array, state: Any) -> Any:
        return state_at(state[0] + direction.astype(int))

    tree: Any = build_tree(
        step,
        euclidean_kinetic_energy,
        state_at(jnp.array(_START, int)),
        inverse_mass_matrix=jnp.ones(table.shape[1] - 1),
        step_size=1.0,
        rng_key=jax.random.wrap_key_data(key, impl="threefry2x32"),
        max_delta_energy=_MAX_ENERGY_ERROR,
        max_tree_depth=_MAX_TREE_DEPTH,
    )
    acceptance = tree.sum_accept_probs / tree.num_proposals
    return jnp.hstack([tree.z_left, tree.z_right, tree.z_proposal, acceptance, tree.diverging])
