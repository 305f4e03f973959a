"""A laminar field proxy and its current source density, both differentiable.

A cell is a point, or two where its current returns. The units are relative, and are not volts.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pcdyn.core.errors import InputError
from pcdyn.core.faults import Fault, diagnose
from pcdyn.core.parameters import Numbers, as_floats


def field_sources(
    current: Numbers, spikes: Numbers, *, gain: ArrayLike = 1.0, spike_gain: ArrayLike = 20.0
) -> Float[Array, "..."]:
    """What each neuron emits: q = gain · (current + spike_gain · spikes).

    Args:
        current: A population's recorded input current, at every step.
        spikes: Its spikes, in the same shape.
        gain: Scales the whole source.
        spike_gain: The current that a spike stands for.
    """
    current = as_floats(current, "current")
    spikes = as_floats(spikes, "spikes")
    if current.shape != spikes.shape:
        raise InputError(
            f"Got currents of shape {current.shape} and spikes of shape {spikes.shape}. "
            "Record both from one population."
        )

    scale = as_floats(gain, "gain")
    spike_current = as_floats(spike_gain, "spike_gain") * spikes
    return scale * (current + spike_current)


def laminar_field(
    sources: Numbers,
    depths: Numbers,
    contacts: ArrayLike | int = 16,
    *,
    width: ArrayLike = 0.1,
    returns: Numbers | None = None,
) -> Float[Array, "*time contacts"]:
    """The field at each contact: φ_c = Σ_n q_n exp(−(z_c − z_n)² / (2 width²)).

    Args:
        sources: The sources q, as [*time, neurons]. Neurons at one depth may be summed first.
        depths: The depth of each neuron, or one depth for all.
        contacts: The contacts' depths, or how many to space evenly from 0 to 1.
        width: How far a source reaches, in the units of depth.
        returns: The depth at which each neuron's current returns, or one for all. A source −q_n
            is added there, so each neuron is a dipole with no net current.
    """
    sources = as_floats(sources, "sources")
    spread = as_floats(width, "width")

    def gains_from(given: Numbers, name: str) -> Float[Array, "neurons contacts"]:
        """What each contact picks up from a unit source at each of the `given` depths."""
        source_depths = _depth_of_each_neuron(given, name, sources)
        distances = _contact_depths(contacts) - source_depths[:, None]
        return jnp.exp(-0.5 * (distances / spread) ** 2)

    gains = gains_from(depths, "depths")
    if returns is not None:
        gains = gains - gains_from(returns, "returns")
    # By default, accelerators multiply matrices in less than float32's precision.
    field = jnp.matmul(sources, gains, precision="highest")

    no_width = Fault(spread <= 0, "width must be above 0", "Try 0.1.", error=InputError)
    return diagnose([no_width, _not_finite_fault(field)]).enforce(field)


def current_source_density(
    field: ArrayLike, contacts: ArrayLike | None = None
) -> Float[Array, "*time contacts"]:
    """Minus the field's second derivative over depth, with its end values repeated.

    Args:
        field: The field, as [*time, contacts].
        contacts: The contacts' depths, in order and at any spacing. By default, even from 0 to 1.
    """
    field = jnp.atleast_1d(as_floats(field, "field"))
    depths = _contact_depths(field.shape[-1] if contacts is None else contacts)
    if len(depths) < 3 or field.shape[-1] != len(depths):
        raise InputError(
            f"Got a field of shape {field.shape} and {len(depths)} contacts. "
            "Give the field as [time, contacts], with at least 3 contacts."
        )

    # An imagined contact beyond each end repeats the gap and the field there.
    gaps = jnp.pad(jnp.diff(depths), 1, mode="edge")
    slopes = jnp.diff(field, prepend=field[..., :1], append=field[..., -1:]) / gaps
    # Each slope belongs to the middle of its gap.
    between_middles = (gaps[:-1] + gaps[1:]) / 2
    density = -jnp.diff(slopes) / between_middles

    # The depths may rise or fall, so every gap needs only the sign of the first.
    out_of_order = Fault(
        gaps * gaps[0] <= 0,
        "Contacts must be distinct and in order",
        "Sort them.",
        error=InputError,
    )
    return diagnose([out_of_order, _not_finite_fault(density)]).enforce(density)


def _depth_of_each_neuron(given: Numbers, name: str, sources: Array) -> Float[Array, " neurons"]:
    """The argument `name`, which has one depth for each of the sources or one for all."""
    depths = as_floats(given, name)
    per_neuron = sources.shape[-1:]
    if sources.ndim == 0 or depths.shape not in ((), per_neuron):
        raise InputError(
            f"Got sources of shape {sources.shape} and {name} of shape {depths.shape}. "
            "Give sources as [time, neurons], and one depth for each neuron."
        )
    return jnp.broadcast_to(depths, per_neuron)


def _contact_depths(contacts: ArrayLike | int) -> Float[Array, " contacts"]:
    """The depths as given or, given a count, so many spaced evenly from 0 to 1."""
    if isinstance(contacts, int | np.integer) and contacts > 0:
        return jnp.linspace(0, 1, int(contacts))
    depths = as_floats(contacts, "contacts")
    if depths.ndim != 1:
        raise InputError(f"contacts must be a count or a list of depths, but got {contacts!r}.")
    return depths


def _not_finite_fault(values: Array) -> Fault:
    return Fault(
        ~jnp.isfinite(values),
        "The field is not finite",
        "Check the sources and depths for NaN.",
        error=InputError,
    )
