"""One condition's recording beside what a model, at some values, says of its mean and spectrum."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.fitting.evaluator import Response, Values
from pcdyn.fitting.free import Places
from pcdyn.fitting.spectral.folding import FoldedSpectrum
from pcdyn.fitting.spectral.linearised import Expansion
from pcdyn.fitting.spectral.recording import Recording, Stretch
from pcdyn.fitting.spectral.sensors import Sensors
from pcdyn.fitting.spectral.whittle import Deviance, deviance

MIN_POWER = 1e-10
"""The share of the data's variance that is added to any spectrum, to keep it invertible."""

ByChannel = Float[np.ndarray, "*rows channels"]


class Moments(NamedTuple):
    """Rough sizes for a start, by channel, in the unit of the data.

    Attributes:
        data_mean: That of the samples.
        response_mean: That of the model's response, before any gain.
        covariance: That of the two.
        response_variance: That of the response over time.
        fluctuation: The variance that the temperature adds to it.
        unexplained: The variance of the data less the response, with the present gain.
    """

    data_mean: ByChannel
    response_mean: ByChannel
    covariance: ByChannel
    response_variance: ByChannel
    fluctuation: ByChannel
    unexplained: ByChannel


class Observed:
    """The model's part is computed once here, and serves any nuisance values.

    Args:
        number: The condition's.
        places: Those of the values that its run depends on.
    """

    def __init__(
        self,
        number: int,
        places: Places,
        recording: Recording,
        sensors: Sensors,
        response: Response,
        expansion: Expansion,
    ) -> None:
        self.number = number
        self.recording = recording
        self.spectrum = FoldedSpectrum(
            expansion, recording.units, recording.filters, recording.rate
        )
        self._places = places
        self._sensors = sensors
        units = np.concatenate(list(response.signals.values()), axis=1)
        self._means = units[:, recording.units].swapaxes(1, 2)  # [1 + own values, times, channels]

    def deviances(self, values: Values, first: int) -> Iterator[tuple[Places, Deviance]]:
        """That of each stretch, with the places from `first` on that it has derivatives by."""
        sensors = [self._sensors.of(name, self.number) for name in self.recording.names]
        table = np.array([[-1 if x is None else x for x in sensor] for sensor in sensors])
        places = np.union1d(self._places, table[table >= 0])
        places = places[places >= first]
        setting_changes = (table.T[:, None] == places[:, None]).astype(float)
        for stretch in self.recording.stretches:
            yield places, self._deviance(stretch, values, places, setting_changes)

    def moments(self, values: Values) -> Moments:
        """Those under the gains in `values`."""
        data = self.recording.data * self.recording.scales
        response = self._means[0]
        varying = response - response.mean(axis=0)
        gains = self._settings(values)[0]

        # The lowest frequency is left out, since the data vary about their own mean.
        longest = max(self.recording.stretches, key=lambda stretch: stretch.circle.length)
        power = self.spectrum.powers(longest.circle.length)
        return Moments(
            data_mean=np.nanmean(data, axis=(0, 1)),
            response_mean=response.mean(axis=0),
            covariance=np.nanmean(data * varying, axis=(0, 1)),
            response_variance=response.var(axis=0),
            fluctuation=np.mean((power * abs(longest.gains) ** 2)[1:], axis=0),
            unexplained=np.nanvar(data - gains * response, axis=(0, 1)),
        )

    def _settings(self, values: Values) -> Float[np.ndarray, "3 channels"]:
        names = self.recording.names
        return np.array([self._sensors.settings(x, self.number, values) for x in names]).T

    def _deviance(
        self, stretch: Stretch, values: Values, places: Places, setting_changes: ByChannel
    ) -> Deviance:
        gain, offset, noise = self._settings(values)
        gain_changes, offset_changes, noise_changes = setting_changes
        scales = self.recording.scales
        is_of_run = np.isin(places, self._places)
        rows = 1 + np.nonzero(places[:, None] == self._places)[1]

        response = self._means[0, stretch.samples]
        mean = (gain * response + offset) / scales
        mean_changes = gain_changes[:, None] * response + offset_changes[:, None]
        mean_changes[is_of_run] += gain * self._means[rows][:, stretch.samples]

        model = self.spectrum(stretch.circle.length)
        identity = np.eye(len(gain))
        products = np.outer(gain / scales, gain / scales)
        product_changes = (gain_changes / scales)[:, :, None] * gain / scales
        product_changes = product_changes + product_changes.swapaxes(1, 2)
        spectrum = products * model[0] + noise * identity
        changes = product_changes[:, None] * model[0] + noise_changes[:, None, None] * identity
        changes[is_of_run] += products * model[rows]

        # The noise went through the filters too.
        filtering = stretch.gains[:, :, None] * stretch.gains[:, None].conj()
        spectrum = filtering * spectrum + (stretch.filling[:, None] + MIN_POWER) * identity
        is_seen = ~stretch.circle.is_missing
        residuals = is_seen * (stretch.data - mean)
        mean_changes = is_seen * mean_changes / scales
        return deviance(stretch.circle, residuals, mean_changes, spectrum, filtering * changes)
