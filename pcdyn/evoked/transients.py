"""What the senses pass on of a stimulus: a brief Gaussian transient after each of its changes."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pcdyn import AbstractInput, EvokedResponse, parameter


class Events(eqx.Module):
    """The changes of a stimulus in one condition.

    Attributes:
        times: When each happens.
        onsets: The size of each rise, and 0 for a fall.
        offsets: The size of each fall, and 0 for a rise.
    """

    times: Float[np.ndarray, " changes"]
    onsets: Float[np.ndarray, " changes"]
    offsets: Float[np.ndarray, " changes"]

    def gaussians(
        self,
        t: Float[Array, ""],
        latency: Float[Array, "*peaks"],
        width: Float[Array, "*peaks"],
        offset_size: Float[Array, ""],
    ) -> Float[Array, "*peaks"]:
        """For each latency and width, the sum of a Gaussian after every change."""
        distances = (t - self.times - latency[..., None]) / width[..., None]
        sizes = self.onsets + offset_size * self.offsets
        return jnp.sum(sizes * jnp.exp(-(distances**2) / 2), axis=-1)


def events_of(data: EvokedResponse) -> list[Events]:
    """Those of each condition. All have one length, so that they share compiled code."""
    length = max(len(changes.times) for changes in data.changes.values())
    found = []
    for changes in data.changes.values():
        padding = (0, length - len(changes.times))
        sizes = np.pad(changes.sizes, padding)
        found.append(Events(np.pad(changes.times, padding), sizes.clip(0), (-sizes).clip(0)))
    return found


class Transients(AbstractInput):
    """The input of a hierarchy.

    Attributes:
        latency: The time from a change to the peak of its transient, in seconds.
        width: The transient's standard deviation, in seconds.
        size: Its height, for the largest change.
        offset_size: The height after a fall, as a multiple of that after an equal rise.
    """

    events: Events
    latency: Float[Array, ""] = parameter(at_least=0)
    width: Float[Array, ""] = parameter(above=0)
    size: Float[Array, ""] = parameter(1.0)
    offset_size: Float[Array, ""] = parameter(0.0)

    def __call__(self, t: Float[Array, ""]) -> Float[Array, ""]:
        return self.size * self.events.gaussians(t, self.latency, self.width, self.offset_size)

    @property
    def max_step(self) -> Float[Array, ""]:
        return self.width
