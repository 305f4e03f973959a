"""Stimuli, as events: drifting bars, and spike trains that copy one another."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

import pcdyn as pc
from pcdyn.support import as_doubles

Seed = int | Sequence[int]
_MAX_EVENTS = 500_000_000
_ROUNDING = 1e-12  # Pixels. Sines round, and a pixel on a bar's very end counts as lit.


def drifting_bars(
    angles: ArrayLike,
    *,
    seed: Seed = 0,
    sensor: tuple[int, int] = (16, 16),
    length: ArrayLike | None = None,
    centre: tuple[float, float] | None = None,
    directions: ArrayLike | None = None,
    width: float = 2.0,
    speed: float = 0.13,
    burst: float = 3.0,
    noise_hz: float = 2.0,
    duration: float = 200.0,
    dt: float = 0.5,
    quiet_end: float = 0.0,
) -> pc.Events:
    """What an event camera sees of bright bars that drift across it, one after another.

    Each bar moves along its normal. By default it crosses the sensor's centre halfway through its
    sequence, give or take a pixel. The channels are (y, x, ON/OFF), row-major.

    Args:
        angles: Each bar's orientation in radians, from the x axis towards the y axis.
        seed: Draws the directions, offsets and events.
        sensor: The (height, width) in pixels.
        length: Cut the bars to segments of this many pixels: one length, or one for each. Without
            `centre`, their middles lie at random in the central three quarters of the sensor.
        centre: The (y, x) that each bar's middle crosses, exactly halfway through its sequence.
            The first pixel is at (0, 0).
        directions: 1 for a horizontal bar to move towards larger y, or -1: one for all, or one
            for each. By default they are random.
        width: The bars' width in pixels.
        speed: In pixels per ms.
        burst: The mean number of ON events when the bar reaches a pixel, and of OFF events when
            it leaves.
        noise_hz: The rate of spontaneous events in every channel.
        duration: The length of each sequence in ms.
        dt: Events fall at the start of steps of this many ms.
        quiet_end: Leave out the events in this many ms at the end of each sequence.
    """
    angles = np.ravel(as_doubles(angles, "angles"))[:, None]
    lengths = one_each(1 if length is None else length, len(angles), "length")[:, None]
    sizes = np.append([*sensor, width, speed, duration, dt], lengths)
    if not (np.isfinite(angles).all() and (sizes > 0).all() and min(burst, noise_hz) >= 0):
        raise pc.InputError("Bars need finite angles, sizes and times above 0, and rates from 0.")
    count, channels, steps = len(angles), 2 * sensor[0] * sensor[1], round(duration / dt)
    noise = count * channels * noise_hz * duration / 1000
    if not count * channels * max(burst, 1) + noise <= _MAX_EVENTS:
        raise pc.InputError(f"That could be over {_MAX_EVENTS:,} events. Make fewer bars at once.")
    rng = np.random.default_rng(seed)

    y, x = (np.indices(sensor).reshape(2, -1).T - on_sensor(centre, sensor)).T
    across = y * np.cos(angles) - x * np.sin(angles)
    along = x * np.cos(angles) + y * np.sin(angles)
    direction = drawn_directions(directions, count, rng)[:, None]
    offset = rng.uniform(-1, 1, (count, 1)) * (centre is None)
    centred = duration / 2 + direction * (across - offset) / speed
    edges = np.ceil((centred[..., None] + np.array([-0.5, 0.5]) * width / speed) / dt).astype(int)
    lit = (edges >= 0) & (edges < steps)
    if length is not None:
        middle = rng.uniform(-3 / 8, 3 / 8, (count, 1)) * min(sensor) * (centre is None)
        lit &= (np.abs(along - middle) <= lengths / 2 + _ROUNDING)[..., None]

    # One integer for each event, which sorts by step and then by channel.
    edges += np.arange(count)[:, None, None] * steps
    codes = (edges * channels + np.arange(channels).reshape(-1, 2))[lit]
    bursts = np.repeat(codes, rng.poisson(burst, len(codes)))
    spontaneous = rng.integers(count * steps * channels, size=rng.poisson(noise))
    step, channel = np.divmod(np.sort(np.concatenate([bursts, spontaneous])), channels)
    heard = step % steps < steps - round(quiet_end / dt)
    return pc.Events(step[heard] * dt, channel[heard], channels)


def one_each(values: ArrayLike, count: int, name: str) -> Float[np.ndarray, " count"]:
    """A value for each sequence, from as many or from one."""
    values = np.ravel(as_doubles(values, name))
    if len(values) not in (1, count):
        raise pc.InputError(f"Give one {name}, or one for each of the {count} angles.")
    return np.broadcast_to(values, count)


def on_sensor(centre: ArrayLike | None, sensor: tuple[int, int]) -> Float[np.ndarray, " 2"]:
    """The (y, x) of a stimulus's centre, which by default is the sensor's."""
    last = np.array(sensor) - 1
    point = last / 2 if centre is None else as_doubles(centre, "centre")
    if point.shape != (2,) or not ((point >= 0) & (point <= last)).all():
        raise pc.InputError(f"centre must be a (y, x) from 0 to {last.tolist()}, not {centre!r}.")
    return point


def drawn_directions(
    given: ArrayLike | None, count: int, rng: np.random.Generator
) -> Float[np.ndarray, " count"]:
    """Each sequence's direction of drift: as given, or at random."""
    drawn = rng.choice([-1, 1], count)
    directions = one_each(drawn if given is None else given, count, "direction")
    if (abs(directions) != 1).any():
        raise pc.InputError("Each of the directions must be 1 or -1.")
    return directions


def copied_trains(
    samples: int,
    fractions: Sequence[float],
    *,
    seed: Seed,
    rate_hz: float,
    lag: float,
    duration: float,
    pause: float,
) -> tuple[Float[np.ndarray, " events"], Float[np.ndarray, "targets events"]]:
    """The times of a leading Poisson train, and of as many events for each target.

    In each sample, a target's fraction of its events are the leader's, `lag` ms later. The rest
    come from an independent train of the same rate. Where that train has too few, more copies
    make up the number, as in the replication's own inputs. A pause follows each sample.
    """
    rng = np.random.default_rng(seed)
    mean = rate_hz * duration / 1000
    counts = rng.poisson(mean, samples)
    sample = np.repeat(np.arange(samples), counts)
    start = sample * (duration + pause)
    lead = start + rng.uniform(0, duration, len(sample))
    targets = []
    for fraction in fractions:
        shuffled = np.lexsort((rng.random(len(sample)), sample))
        rank = np.arange(len(sample)) - (np.cumsum(counts) - counts)[sample]
        spare = rng.poisson(mean, samples)
        copied = rank < np.maximum(np.round(fraction * counts), counts - spare)[sample]
        independent = start + rng.uniform(0, duration, len(sample))
        targets.append(np.where(copied, lead[shuffled] + lag, independent))
    return lead, np.stack(targets)
