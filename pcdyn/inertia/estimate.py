"""One model's fit to a recording, in the units of the data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from pcdyn.core.parameters import as_floats, parameters, replace
from pcdyn.inertia.landscape import READOUTS, Candidate
from pcdyn.inertia.propagator import unfiltered_motion
from pcdyn.inertia.recording import Averages, Protocol, checked
from pcdyn.inertia.rivals import Rival
from pcdyn.predictive.hierarchy import Hierarchy

Intervals = dict[str, tuple[float, float]]
_WITHOUT = {"mass": 0.0, "damping_ratio": np.inf, "loop_delay": 0.0, "loop_share": 0.0}


@dataclass(frozen=True)
class Estimate:
    """One model's least-squares fit, in the units of the data.

    A massive or a delayed model that can do no better than the massless one has that one's values.

    Attributes:
        values: Its own quantities by name. A rival of your own has its free parameters' paths.
        delay: From the stimulus to the response's first movement.
        r2: The share of the response's variance that the fit explains.
        baseline: The fitted response at rest, under the stimulus's first value.
        gains: The readout's gains by name, for a state in the units of the stimulus.
        fitted: The fitted response, shaped like `Comparison.response`.
    """

    values: dict[str, float]
    delay: float
    r2: float
    baseline: float
    gains: dict[str, float]
    fitted: Float[np.ndarray, "conditions n"] = field(repr=False)
    candidate: Candidate = field(repr=False)
    _rest: float = field(repr=False)
    _intervals: Callable[[], Intervals] = field(repr=False)

    @classmethod
    def of(
        cls, data: Averages, model: Rival, fit: Candidate, intervals: Callable[[], Intervals]
    ) -> "Estimate":
        """Give a fit its units back. It is the model's own, or that of its massless limit."""
        rival, recording = fit.landscape.rival, fit.landscape.recording
        dt, (mean, deviation) = recording.protocol.interval, data.moments
        known = _WITHOUT | dict(zip(rival.quantities, rival.values(fit.point[:-1]), strict=True))
        fitted = np.full(data.response.shape, np.nan)
        fitted[data.count > 0] = mean + deviation * fit.curve
        terms = READOUTS[fit.landscape.readout](np.ones(1), np.ones(1))
        gains = fit.gains[1:] * deviation / np.ptp(data.stimulus) * np.r_[1, dt, dt][: len(terms)]
        delay = fit.point[-1] * dt * (fit.point[-1] > 2e-3)  # Less only puts a jump after a sample.
        return cls(
            {name: float(known[name]) for name in model.quantities},
            float(delay),
            max(0.0, 1 - fit.cost / recording.total),
            float(mean + deviation * fit.gains[0]),
            dict(zip(terms, gains.tolist(), strict=True)),
            fitted,
            fit,
            float(data.stimulus[0, 0]),
            intervals,
        )

    @cached_property
    def intervals(self) -> Intervals:
        """95 % intervals of the values and the delay, worked out when they are first asked for.

        An end that the data leave open is 0 or infinite.
        """
        with threadpool_limits(1):
            return self._intervals()

    @property
    def mass(self) -> float:
        """In units of time squared."""
        return self._value("mass")

    @property
    def friction(self) -> float:
        """In units of time."""
        return self._value("friction")

    @property
    def damping_ratio(self) -> float:
        """The first layer's local ζ. Infinite without mass."""
        return self._value("damping_ratio")

    @property
    def loop_delay(self) -> float:
        """D, the time that feedback takes to go round the loop."""
        return self._value("loop_delay")

    @property
    def loop_share(self) -> float:
        """s, the share of the feedback that goes round the loop."""
        return self._value("loop_share")

    @property
    def layers(self) -> int:
        """The number of layers."""
        return len(self.model().parts)

    def model(self) -> Hierarchy:
        """The fitted hierarchy, without the readout and the `delay`. Ours have layers u1, u2, …

        A layer with a conduction delay hears its input that much later, which is part of `delay`:
        the delayed loop's response starts `loop_delay` / 2 after its input.
        """
        rival = self.candidate.landscape.rival
        model = rival.build(rival.values(self.candidate.point[:-1]))
        return replace(model, {path: as_floats(x) for path, x in parameters(model).items()})

    def predict(self, time: ArrayLike, stimulus: ArrayLike) -> Float[np.ndarray, "*trials n"]:
        """The response to another stimulus, with this fit's delay, readout and filters.

        Args:
            time: Increasing sample times.
            stimulus: Its value at each time, as one row or several.
        """
        fit, given = self.candidate, self.candidate.landscape.recording.protocol
        time, rows, _ = checked(time, stimulus, stimulus)
        protocol = Protocol.of(time, rows - self._rest, given.filters)
        rates = fit.rates[:1] * protocol.interval / given.interval
        state, velocity = unfiltered_motion(
            rates, fit.amplitudes[:1], protocol, fit.point[-1] * given.interval / protocol.interval
        )[0]
        terms = READOUTS[fit.landscape.readout](state, velocity / protocol.interval)
        response = protocol.filtered(sum(self.gains[name] * x for name, x in terms.items()))  # pyright: ignore[reportArgumentType]
        return self.baseline + response[:, protocol.places].reshape(np.shape(stimulus))

    def to_dict(self) -> dict[str, Any]:
        """The values and the rest, without the curve."""
        rest = "delay", "r2", "intervals", "baseline", "gains"
        return self.values | {name: getattr(self, name) for name in rest}

    def _value(self, name: str) -> float:
        return (_WITHOUT | self.values).get(name, np.nan)
