"""The next experiment: the stimulus that best tells the fitted mass from the fitted loop."""

import io
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.fft import dct
from jaxtyping import Array, Float
from scipy import fft
from threadpoolctl import threadpool_limits

from pcdyn.core.errors import InputError
from pcdyn.core.files import atomic_write
from pcdyn.inertia.comparison import Comparison
from pcdyn.inertia.landscape import READOUTS, Candidate
from pcdyn.inertia.pooled import Pooled
from pcdyn.inertia.propagator import propagate
from pcdyn.inertia.recording import Protocol, Recording
from pcdyn.inertia.search import search

if TYPE_CHECKING:
    import pandas as pd

_MAX_SAMPLES = 16_384
_ROUNDS = 3


@dataclass(frozen=True, repr=False)
class Proposal:
    """A stimulus to record next.

    Attributes:
        time: Even times that span the recording.
        stimulus: Its value from each time to the next, within the range that was used.
        deviance: If "massive" or "delayed" is the truth, by how much it should beat the other once
            that is fitted again, in noise like this recording's. 25 gives a clear verdict.
        present: The same for the stimulus that was recorded.
    """

    time: Float[np.ndarray, " n"]
    stimulus: Float[np.ndarray, " n"]
    deviance: dict[str, float]
    present: dict[str, float]

    def to_pandas(self) -> "pd.DataFrame":
        """The columns time and stimulus."""
        import pandas as pd

        return pd.DataFrame({"time": self.time, "stimulus": self.stimulus})

    def save(
        self, path: str | os.PathLike[str], header: tuple[str, str] = ("time", "stimulus")
    ) -> None:
        """Write it as CSV."""
        text = io.StringIO()
        self.to_pandas().to_csv(text, header=list(header), index=False, float_format="%.10g")
        with atomic_write(path) as file:
            file.write(text.getvalue().encode())

    def __repr__(self) -> str:
        new, old = self.deviance, self.present
        return (
            f"This stimulus should separate the two by a deviance of {new['massive']:.0f} if the "
            f"truth is mass, and {new['delayed']:.0f} if it is the loop. The recorded one gives "
            f"{old['massive']:.1f} and {old['delayed']:.1f}."
        )


def separating_stimulus(result: Comparison | Pooled) -> Proposal:
    """Find the stimulus of the same length and range that best separates mass from delay.

    It climbs the gradient of both deviances: that by which each fitted model, if true, would beat
    the other after a new fit. The stimulus keeps its resting level until the recorded one's onset.

    Args:
        result: From `compare`, usually where mass has not beaten the loop. From
            `compare_groups`, the group with the median damping ratio stands for all.
    """
    from scipy.optimize import minimize

    each = list(result.groups.values()) if isinstance(result, Pooled) else [result]
    each = [
        x for x in each if isinstance(x, Comparison) and x.massive.mass and x.delayed.loop_share
    ]
    if not each:
        raise InputError("There is nothing to separate: it takes a fitted mass and a fitted loop.")
    result = sorted(each, key=lambda x: x.massive.damping_ratio)[len(each) // 2]
    truths = [result.massive.candidate, result.delayed.candidate]
    data, noise = truths[0].landscape.recording, min(truths, key=lambda x: x.cost).noise
    given, width = data.protocol, np.ceil(data.protocol.time[-1] / _MAX_SAMPLES)
    steps = np.arange(int(given.time[-1] / width) + 1.0)
    recorded = given.stimulus[np.ptp(given.stimulus, axis=1).argmax()]
    recorded = recorded[np.searchsorted(given.time, width * steps + 1e-7) - 1]
    filters = replace(given.filters, decimated=False)
    blank = Protocol(
        steps, recorded[None], steps.astype(int), given.interval * width, True, filters
    )
    power = noise.power(steps / len(steps) / width) / (width * data.weight.mean())
    impulse = 1.0 * (blank.unfiltered.time == len(steps) // 2)
    passed = abs(np.fft.rfft(blank.filtered(impulse), 2 * len(steps)))[:-1]

    def refitted(stimulus: np.ndarray) -> tuple[list[float], list[Candidate]]:
        """Each truth's deviance, and the other model's fit to its response."""
        protocol, found = replace(blank, stimulus=stimulus[None]), []
        for truth, other in zip(truths, truths[::-1], strict=True):
            curve = protocol.filtered(
                np.tensordot(truth.gains[1:], _terms(truth, protocol)[:, 0], 1)
            )[0]
            clean = Recording(
                protocol, steps.astype(int), curve - curve.mean(), np.ones(len(steps))
            )
            found.append(search(replace(other.landscape, recording=clean))[0])
        return [float(_deviance(fft.dct(x.residuals, norm="ortho"), power)) for x in found], found

    # It changes a few times within the fits' time scale at most, which apparatus can follow.
    onset, hold = np.argmax(recorded != recorded[0]), max(int(truths[0].scales[-1] / width / 4), 1)
    block = np.where(steps < onset, 0, 1 + (steps - onset) // hold).astype(int)
    limits = [(recorded[0],) * 2] + [(given.stimulus.min(), given.stimulus.max())] * block[-1]
    levels = np.array([np.mean(x) for x in limits]) + np.random.default_rng(0).normal(
        0, 0.1, len(limits)
    )
    step = replace(blank, stimulus=1.0 * (steps[None] > 0))
    with threadpool_limits(1), jax.enable_x64():
        (present, _), others = refitted(recorded), truths[::-1]
        tried = [(present, recorded)]
        for _ in range(_ROUNDS):
            pairs = [
                [(_motion(x, step)[:, :, 0, 1:], x.gains[1:]) for x in pair]
                for pair in zip(truths, others, strict=True)
            ]
            at = block, pairs, passed, power, result.readout
            objective = lambda x, at=at: jax.device_get(_closeness(x, *at))  # noqa: E731
            levels = minimize(
                objective, levels, jac=True, bounds=limits, options={"maxiter": 100}
            ).x
            deviances, others = refitted(levels[block])
            tried.append((deviances, levels[block]))
    deviances, stimulus = max(tried, key=lambda x: np.prod(x[0]))
    return Proposal(
        result.time[0] + steps * blank.interval,
        (result.stimulus[0, 0] + stimulus * np.ptp(result.stimulus)).clip(
            result.stimulus.min(), result.stimulus.max()
        ),
        {"massive": deviances[0], "delayed": deviances[1]},
        {"massive": present[0], "delayed": present[1]},
    )


def _motion(fit: Candidate, protocol: Protocol) -> Float[np.ndarray, "nudges 2 1 times"]:
    """A fit's state and velocity on another protocol, as it is and with each coordinate nudged."""
    ratio = protocol.interval / fit.landscape.recording.protocol.interval
    motion = propagate(fit.rates * ratio, fit.amplitudes, protocol, fit.point[-1] / ratio)
    return motion / np.array([1, ratio])[:, None, None]


def _terms(fit: Candidate, protocol: Protocol) -> np.ndarray:
    motion = _motion(fit, protocol.unfiltered)
    return np.stack(list(READOUTS[fit.landscape.readout](motion[:, 0], motion[:, 1]).values()))


def _deviance(misfit: Any, power: Any) -> Any:
    """The squared z-score that a misfit would get, from its cosine transform."""
    return (misfit @ misfit) ** 2 / (misfit**2 @ power + 1e-300)


def _loss(
    levels: Array, block: Array, pairs: Any, passed: Array, power: Array, readout: str
) -> Array:
    """−log of both deviances, where the wrong model is fitted again along its tangents."""
    count, total = len(block), jnp.zeros(())
    jumps = jnp.fft.rfft(jnp.diff(levels[block], prepend=levels[0]), 2 * count)

    def terms(responses: Array) -> Array:
        motion = jnp.fft.irfft(jnp.fft.rfft(responses, 2 * count) * jumps)[..., :count]
        rows = jnp.stack(list(READOUTS[readout](motion[:, 0], motion[:, 1]).values()))
        return (dct(rows, norm="ortho") * passed)[..., 1:]  # The baseline takes the first cosine.

    for (true, true_gains), (wrong, gains) in pairs:
        target, features = true_gains @ terms(true[:1])[:, 0], terms(wrong)
        curves = jnp.tensordot(gains, features, 1)
        rows = jnp.vstack([features[:, 0], curves[1:] - curves[0]])
        rows /= jnp.sqrt(jnp.sum(rows**2, 1, keepdims=True) + 1e-100)
        moves = jnp.linalg.solve(rows @ rows.T + 1e-7 * jnp.eye(len(rows)), rows @ target)
        total -= jnp.log(_deviance(target - moves @ rows, power[1:]))
    return total


_closeness = jax.jit(jax.value_and_grad(_loss), static_argnums=5)
