"""One model's fit to a recording, in the units of the data."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from pcdyn.core.parameters import as_floats, parameters, replace
from pcdyn.inertia.averages import Averages, checked
from pcdyn.inertia.candidate import Candidate
from pcdyn.inertia.protocol import Protocol
from pcdyn.inertia.rivals import Rival

Intervals = dict[str, tuple[float, float]]
_WITHOUT = {"mass": 0.0, "damping_ratio": np.inf, "loop_delay": 0.0, "loop_share": 0.0}
_MIN_DELAY = 2e-3  # In sampling intervals. A shorter delay only puts a jump after a sample.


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
    _moments: tuple[float, float] = field(repr=False)
    _intervals: Callable[[], Intervals] = field(repr=False)

    @classmethod
    def of(
        cls, data: Averages, model: Rival, fit: Candidate, intervals: Callable[[], Intervals]
    ) -> "Estimate":
        """Give a fit its units back. It is the model's own, or that of its massless limit."""
        recording = fit.objective.recording
        protocol = recording.protocol
        mean, deviation = data.moments
        fitted = np.full(data.response.shape, np.nan)
        fitted[data.count > 0] = mean + deviation * fit.curve

        known = _WITHOUT | fit.values
        _, *gains = fit.details.gains * deviation / protocol.size
        # A model that is not linear has a state at rest, which its fitted baseline leaves out.
        at_rest = fit.details.gains[0]
        if fit.details.poles is None:
            resting = dataclasses.replace(protocol, stimulus=0 * protocol.stimulus)
            at_rest = fit.response_to(resting)[0, 0]
        return cls(
            values={name: known[name] for name in model.quantities},
            delay=fit.delay if fit.delay > _MIN_DELAY * protocol.interval else 0.0,
            r2=max(0.0, 1 - fit.cost / recording.total),
            baseline=float(mean + deviation * at_rest),
            gains=dict(zip(_term_names(fit), map(float, gains), strict=True)),
            fitted=fitted,
            candidate=fit,
            _moments=data.moments,
            _intervals=intervals,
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

    def model(self) -> Any:
        """The fitted model, without the readout and the `delay`. Ours have layers u1, u2, …

        A layer with a conduction delay hears its input that much later, which is part of `delay`:
        the delayed loop's response starts `loop_delay` / 2 after its input.
        """
        model = self.candidate.objective.rival.build(np.array([*self.candidate.values.values()]))
        return replace(model, {path: as_floats(x) for path, x in parameters(model).items()})

    def predict(self, time: ArrayLike, stimulus: ArrayLike) -> Float[np.ndarray, "*trials n"]:
        """The response to another stimulus, with this fit's delay, readout and filters.

        Args:
            time: Increasing sample times.
            stimulus: Its value at each time, as one row or several.
        """
        recorded = self.candidate.objective.recording.protocol
        time, rows, _ = checked(time, stimulus, stimulus)
        protocol = Protocol.of(time, rows, recorded.filters, recorded.rest, recorded.size)
        mean, deviation = self._moments
        response = mean + deviation * self.candidate.response_to(protocol)
        return response[:, protocol.places].reshape(np.shape(stimulus))

    def to_dict(self) -> dict[str, Any]:
        """The values and the rest, without the curve."""
        rest = "delay", "r2", "intervals", "baseline", "gains"
        return self.values | {name: getattr(self, name) for name in rest}

    def _value(self, name: str) -> float:
        return (_WITHOUT | self.values).get(name, np.nan)


def _term_names(fit: Candidate) -> list[str]:
    """Those of the readout, with an index for each unit if the state has several."""
    names = fit.objective.readout.names
    units = (len(fit.details.gains) - 1) // len(names)
    if units == 1:
        return list(names)
    return [f"{name}[{unit}]" for name in names for unit in range(units)]
