"""An ideal event camera, which turns a drifting scene into ON and OFF events."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

import pcdyn as pc
from pcdyn.studies.protocols.common import MS_PER_SECOND

Frames = Float[np.ndarray, "sequences height width"]
"""A value at each pixel of the sensor, for all the sequences at once."""

POLARITIES = 2
"""A pixel has a channel for ON events, and then one for OFF events."""

_MAX_PIXELS = 20_000_000  # In all sequences together, since they are filmed side by side.
_MAX_EVENTS = 200_000_000
_PIXELS_PER_FRAME = 0.25  # How far a scene may drift between two frames.
_MAX_FRAME_SHARE = 0.999  # Keeps an event inside its frame, and so inside its sequence.


class Camera(NamedTuple):
    """An ideal event camera, and the sequences that it records one after another.

    Attributes:
        sensor: The (height, width) in pixels.
        threshold: The change in log intensity that makes an event.
        noise_hz: The rate of spontaneous events in every channel, in Hz.
        speed: How fast the scene drifts, in pixels per ms.
        duration: The length of each sequence in ms.
    """

    sensor: tuple[int, int] = (16, 16)
    threshold: float = 0.15
    noise_hz: float = 2.0
    speed: float = 0.13
    duration: float = 200.0

    def check(self, sequences: int) -> None:
        """Refuse settings that make no sense, or too many events."""
        sizes = np.array([sequences, *self.sensor, self.threshold, self.speed, self.duration])
        if not (np.isfinite(sizes).all() and (sizes > 0).all() and self.noise_hz >= 0):
            raise pc.InputError(f"{self} needs sequences, sizes above 0 and a rate from 0.")

        pixels = sequences * math.prod(self.sensor)
        if pixels > _MAX_PIXELS or self._mean_noise_events(pixels) > _MAX_EVENTS:
            raise pc.InputError(f"{sequences:,} sequences are too many at once. Make fewer.")

    def film(self, scene: Callable[[float], Frames], rng: np.random.Generator) -> pc.Events:
        """The events of ``scene(distance)``, which gives log intensities after drifting that far.

        A pixel fires whenever its log intensity is a threshold away from the level of its last
        event. Between frames, the log intensity is taken to change linearly.
        """
        frames = math.ceil(self.speed * self.duration / _PIXELS_PER_FRAME)
        frame_ms = self.duration / frames

        # All sequences are filmed at once, as one row of pixels. Log intensities are in units of
        # the threshold, and each pixel starts at a random distance from its next event.
        before = scene(0.0).ravel() / self.threshold
        level = before + rng.uniform(-0.5, 0.5, before.size).astype(before.dtype)

        event_count = rng.poisson(self._mean_noise_events(before.size))
        times = [rng.uniform(0, self.duration, event_count)]
        channels = [rng.integers(POLARITIES * before.size, size=event_count)]

        for frame in range(frames):
            distance = (frame + 1) * frame_ms * self.speed
            after = scene(distance).ravel() / self.threshold

            # A pixel may cross several thresholds in one frame. Each pass finds its next one.
            firing = np.flatnonzero(abs(after - level) >= 1)
            while firing.size:
                sign = np.sign(after[firing] - level[firing])
                level[firing] += sign

                frame_share = (level[firing] - before[firing]) / (after[firing] - before[firing])
                frame_share = frame_share.astype(float).clip(0, _MAX_FRAME_SHARE)
                times.append((frame + frame_share) * frame_ms)

                polarity = np.where(sign < 0, 1, 0)
                channels.append(POLARITIES * firing + polarity)

                event_count += firing.size
                if event_count > _MAX_EVENTS:
                    raise pc.InputError(f"That is over {_MAX_EVENTS:,} events. Raise threshold.")
                firing = firing[abs(after[firing] - level[firing]) >= 1]
            before = after

        return self._one_after_another(np.concatenate(times), np.concatenate(channels))

    def _mean_noise_events(self, pixels: int) -> float:
        """How many spontaneous events so many pixels make in the time of a sequence, on average."""
        return POLARITIES * pixels * self.noise_hz * self.duration / MS_PER_SECOND

    def _one_after_another(
        self, times: Float[np.ndarray, " events"], channels: Int[np.ndarray, " events"]
    ) -> pc.Events:
        """Play sequences in turn on one sensor, after they were filmed on channels side by side."""
        sensor_channels = POLARITIES * math.prod(self.sensor)
        sequence, channel = np.divmod(channels, sensor_channels)
        return pc.Events(times + sequence * self.duration, channel, sensor_channels)
