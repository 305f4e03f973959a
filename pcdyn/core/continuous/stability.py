"""Whether a fixed step amplifies a motion that the model damps."""

from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from pcdyn.core.continuous.flat import Field, Scalar, Span, Vector
from pcdyn.core.faults import Fault

_KRYLOV_SIZE = 32


def instability(
    solver: diffrax.AbstractSolver,
    dt: Scalar,
    span: Span,
    field: Callable[[Scalar, Vector, Span], Vector],
    ends: tuple[Vector, Vector],
) -> Fault:
    """Test `dt` against the model's poles where a run starts and where it ends."""
    y0, y1 = ends
    points = jnp.stack(span), jnp.stack([y0, jnp.where(jnp.isfinite(y1).all(), y1, y0)])
    poles = jax.vmap(lambda t, y: _outer_poles(lambda y: field(t, y, span), y))(*points)
    return Fault(
        _amplifies(solver, dt, (span[1] - span[0]) / dt, poles),
        "The fixed step is unstable: it amplifies a motion that the model does not",
        "Use a smaller dt, or leave dt out so that the step adapts.",
        "dt = {:g}, and the model's fastest time scale is {:.3g}",
        (dt, 1 / abs(poles).max()),
    )


def _amplifies(
    solver: diffrax.AbstractSolver, dt: Scalar, steps: Scalar, poles: Complex[Array, "points poles"]
) -> Bool[Array, ""]:
    """Whether `steps` steps would amplify a mode, given the poles at several points of a run.

    Slow growth counts only if it shows at every point, since a nonlinear model may pass through.
    """
    z = dt * poles
    growth = jnp.log(jnp.vectorize(lambda z: _amplification(solver, z))(z)) - jnp.maximum(z.real, 0)
    worst = jnp.max(jnp.where(z.real <= 1e-3 * abs(z), growth, 0), axis=1)
    rounding = 8 * jnp.finfo(dt.dtype).eps
    return (worst.max() > np.log(1.5)) | ((worst.min() - rounding) * steps > np.log(2))


def _amplification(solver: diffrax.AbstractSolver, z: Complex[Array, ""]) -> Scalar:
    """|R(z)|: what one step of length 1 makes of y = 1 under ẏ = z y."""
    matrix = jnp.array([[z.real, -z.imag], [z.imag, z.real]])
    term, y = diffrax.ODETerm(lambda t, y, _: matrix @ y), jnp.array([1.0, 0.0])
    state = solver.init(term, 0.0, 1.0, y, None)
    size = jnp.linalg.norm(solver.step(term, 0.0, 1.0, y, None, state, True)[0])
    return jnp.nan_to_num(size, nan=jnp.inf)


def _outer_poles(field: Field, y: Vector) -> Complex[Array, " poles"]:
    """The Jacobian's eigenvalues at `y`: all of a small model's, and the outermost of a wide one's.

    They come from Arnoldi's iteration. Estimates that have not converged are returned as 0.
    """
    size = min(y.size, _KRYLOV_SIZE)
    _, multiply = jax.linearize(field, y)

    def extend(basis: Float[Array, "size+1 variables"], index: Array) -> tuple[Array, Array]:
        new, column = multiply(basis[index]), jnp.zeros(size + 1)
        for _ in range(2):  # The second pass removes what rounding left.
            overlap = basis @ new
            new, column = new - overlap @ basis, column + overlap
        length = jnp.linalg.norm(new)
        is_new = length > 100 * jnp.finfo(y.dtype).eps * jnp.linalg.norm(column)
        basis = basis.at[index + 1].set(jnp.where(is_new, new / length, 0))
        return basis, column.at[index + 1].set(length)

    first = np.random.default_rng(0).normal(size=y.size)
    basis = jnp.zeros((size + 1, y.size)).at[0].set(first / np.linalg.norm(first))
    hessenberg = jnp.nan_to_num(jax.lax.scan(extend, basis, jnp.arange(size))[1].T)
    poles, vectors = jnp.linalg.eig(jax.lax.stop_gradient(hessenberg[:-1]))
    residuals = abs(hessenberg[-1, -1] * vectors[-1])
    return jnp.where(residuals <= 0.05 * abs(poles), poles, 0)
