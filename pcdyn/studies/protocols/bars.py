"""What an event camera sees of drifting bars."""

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

import pcdyn as pc
from pcdyn.studies.protocols.common import MS_PER_SECOND, Seed
from pcdyn.studies.protocols.event_camera import POLARITIES
from pcdyn.studies.protocols.stimulus_arguments import (
    checked_centre,
    drift_directions,
    per_sequence,
)
from pcdyn.support import as_doubles

_MAX_EVENTS = 500_000_000
_MAX_OFFSET_PIXELS = 1  # How far from the sensor's centre a bar may be, halfway through.
_MAX_MIDDLE_SHIFT = 3 / 8  # How far a segment may lie from that centre, as a share of the sensor.
_ROUNDING_PIXELS = 1e-12  # Sines round, and a pixel on a bar's very end counts as lit.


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
        noise_hz: The rate of spontaneous events in every channel, in Hz.
        duration: The length of each sequence in ms.
        dt: Events fall at the start of steps of this many ms.
        quiet_end: Leave out the events in this many ms at the end of each sequence.
    """
    # Values of each bar are columns, [bar, 1], so that they broadcast over the pixels.
    angles = np.ravel(as_doubles(angles, "angles"))[:, None]
    bar_count = len(angles)
    lengths = per_sequence(1 if length is None else length, bar_count, "length")[:, None]

    sizes = np.append([*sensor, width, speed, duration, dt], lengths)
    if not (np.isfinite(angles).all() and (sizes > 0).all() and min(burst, noise_hz) >= 0):
        raise pc.InputError("Bars need finite angles, sizes and times above 0, and rates from 0.")

    channels = POLARITIES * sensor[0] * sensor[1]
    steps = round(duration / dt)
    mean_noise_events = bar_count * channels * noise_hz * duration / MS_PER_SECOND
    if not bar_count * channels * max(burst, 1) + mean_noise_events <= _MAX_EVENTS:
        raise pc.InputError(f"That could be over {_MAX_EVENTS:,} events. Make fewer bars at once.")

    # Each pixel's position relative to the centre, across each bar and along it: [bar, pixel].
    pixels = np.indices(sensor).reshape(2, -1).T
    y, x = (pixels - checked_centre(centre, sensor)).T
    across = y * np.cos(angles) - x * np.sin(angles)
    along = x * np.cos(angles) + y * np.sin(angles)

    rng = np.random.default_rng(seed)
    direction = drift_directions(directions, bar_count, rng)[:, None]

    def random_shift(limit: float) -> np.ndarray:
        """A shift of each bar, by up to ±limit. A bar with a given centre has none."""
        shift = rng.uniform(-limit, limit, (bar_count, 1))
        return shift if centre is None else np.zeros_like(shift)

    # When each bar's leading (ON) and trailing (OFF) edge reach a pixel: [bar, pixel, polarity].
    offset = random_shift(_MAX_OFFSET_PIXELS)
    midline_times = duration / 2 + direction * (across - offset) / speed
    edge_delays = np.array([-0.5, 0.5]) * width / speed
    edge_steps = np.ceil((midline_times[..., None] + edge_delays) / dt).astype(int)

    is_seen = (edge_steps >= 0) & (edge_steps < steps)
    if length is not None:
        middle = random_shift(_MAX_MIDDLE_SHIFT) * min(sensor)
        is_on_segment = np.abs(along - middle) <= lengths / 2 + _ROUNDING_PIXELS
        is_seen &= is_on_segment[..., None]

    step, channel = _draw_events(edge_steps, is_seen, steps, burst, mean_noise_events, rng)
    is_kept = step % steps < steps - round(quiet_end / dt)
    return pc.Events(step[is_kept] * dt, channel[is_kept], channels)


def _draw_events(
    edge_steps: Int[np.ndarray, "bars pixels 2"],
    is_seen: Bool[np.ndarray, "bars pixels 2"],
    steps: int,
    burst: float,
    mean_noise_events: float,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, " events"], Int[np.ndarray, " events"]]:
    """The step and the channel of each event, in order: a Poisson burst at each edge, and noise.

    Args:
        edge_steps: The step of its own sequence at which each edge reaches each pixel.
        is_seen: Whether it does so at all.
        steps: The steps in a sequence. The steps returned count from the first sequence's start.
        burst: The mean number of events at an edge.
        mean_noise_events: The mean number of spontaneous events, in all sequences together.
        rng: Draws both kinds.
    """
    bar_count, pixel_count, _ = edge_steps.shape
    channels = POLARITIES * pixel_count
    sequence_starts = np.arange(bar_count)[:, None, None] * steps
    edge_channels = np.arange(channels).reshape(pixel_count, POLARITIES)

    # An event is coded as one integer, step × channels + channel, so that one sort orders them.
    edge_codes = ((edge_steps + sequence_starts) * channels + edge_channels)[is_seen]
    burst_codes = np.repeat(edge_codes, rng.poisson(burst, len(edge_codes)))
    noise_codes = rng.integers(bar_count * steps * channels, size=rng.poisson(mean_noise_events))

    codes = np.sort(np.concatenate([burst_codes, noise_codes]))
    return np.divmod(codes, channels)
