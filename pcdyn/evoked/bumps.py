"""The rival without dynamics: Gaussian bumps at fixed times after each change of the stimulus."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcdyn import AbstractInput, AbstractModel, parameter
from pcdyn.evoked.transients import Events


class Peaks(eqx.Module):
    """The parameters of the bumps, with the meanings that they have in `Transients`."""

    latency: Float[Array, " peaks"] = parameter(at_least=0)
    width: Float[Array, " peaks"] = parameter(above=0)
    height: Float[Array, " peaks"] = parameter()
    offset_size: Float[Array, ""] = parameter(0.0)


class Clock(AbstractInput):
    """What `Bumps` is given: the time, and the changes of the stimulus."""

    events: Events

    def __call__(self, t: Float[Array, ""]) -> dict[str, Any]:
        return {"time": t, "events": self.events}

    @property
    def max_step(self) -> float:
        return 1e6  # Nothing is integrated, so no step can be too long.


class Bumps(AbstractModel):
    """A model with no variables. It records each bump, and a `Readout` adds them up."""

    bumps: Peaks

    def initial_flow(self) -> Float[Array, ""]:
        return jnp.zeros(())  # A solver needs something to step.

    def vector_field(self, flow: Float[Array, ""], drive: Any) -> Float[Array, ""]:
        return jnp.zeros(())

    def observables(self, flow: Float[Array, ""], drive: Any) -> dict[str, Array]:
        peaks = self.bumps
        events = drive["events"]
        shapes = events.gaussians(drive["time"], peaks.latency, peaks.width, peaks.offset_size)
        return {"bumps": peaks.height * shapes}
