"""Finding the stiffest moment of a modulator's run, so that its step can be tested there.

A test of stability needs eigenvalues, which are too slow for every step. So each step only
estimates the stiffness, and the variables of the stiffest step are kept for one test at the end.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pcdyn.spiking.engine.step.copies import Copies
from pcdyn.spiking.engine.step.keys import Arrays, Key
from pcdyn.spiking.engine.step.part import Part
from pcdyn.spiking.engine.step.stages import AbstractContext, Stage
from pcdyn.spiking.modulators import AbstractModulator
from pcdyn.spiking.neurons import Flow

# A step that changes the variables by less than this share shows rounding, and not stiffness.
_MIN_RELATIVE_CHANGE = 1e-4
# The stiffest step is tested at its two Gauss points, this far before its end. If the step is
# unstable on average along its length, it is at one of them.
_GAUSS_POINTS = 1 / 2 - 1 / math.sqrt(12), 1 / 2 + 1 / math.sqrt(12)


class StiffnessWatch:
    """Watches a modulator's variables, in scratch arrays that it adds to the modulator's part.

    Attributes:
        names: The variables whose stability can change. Without any, it does nothing.
        last_changes: For each of those, the key of how far the last step moved it.
        peak: The key of each copy's highest stiffness so far.
        peak_flow: For every variable, the key of its value at the end of that step.
        peak_changes: `last_changes`, as they were after that step.
    """

    def __init__(
        self, part: Part, modulator: AbstractModulator, first: Flow, copies: Copies, dt: float
    ) -> None:
        self.part = part
        self.copies = copies
        self.shapes = {name: value.shape for name, value in first.items()}
        self.next_changes = partial(modulator.watched_changes, dt=dt)
        self.names = tuple(jax.eval_shape(self.next_changes, first))
        self.last_changes = self._add_scratch("last change", self.names)
        if not self.names:
            return
        self.peak = part.add_scratch("peak stiffness", copies.count)
        self.peak_changes = self._add_scratch("change at peak", self.names)
        self.peak_flow = self._add_scratch("value at peak", first)
        for name, key in self.peak_flow.items():
            part.scratch[key] = part.flow[part.key(name)]

    def _add_scratch(self, label: str, names: Iterable[str]) -> dict[str, Key]:
        sizes = {name: self.copies.total_size(self.shapes[name]) for name in names}
        return {name: self.part.add_scratch(label, sizes[name], detail=name) for name in sizes}

    def note_changes(self, at: AbstractContext, start: Flow, end: Flow) -> None:
        """Called in the modulator's step, with its variables at both ends."""
        for name, key in self.last_changes.items():
            self.copies.write(at, key, lax.stop_gradient(end[name] - start[name]))

    def stages(self, read_flow: Callable[[AbstractContext], Flow]) -> list[Stage]:
        """What must follow the modulator's step."""
        return [Stage(self.copies.loop, partial(self._keep_peak, read_flow))] if self.names else []

    def _keep_peak(self, read_flow: Callable[[AbstractContext], Flow], at: AbstractContext) -> None:
        end = lax.stop_gradient(read_flow(at))
        last = {name: self._read(at, key, name) for name, key in self.last_changes.items()}
        stiffness = self._stiffness(at, end, last)

        peak = self.copies.read(at, self.peak, ())
        is_peak = stiffness > peak
        self.copies.write(at, self.peak, jnp.where(is_peak, stiffness, peak))
        for name, key in self.peak_flow.items():
            self.copies.write(at, key, jnp.where(is_peak, end[name], self._read(at, key, name)))
        for name, key in self.peak_changes.items():
            self.copies.write(at, key, jnp.where(is_peak, last[name], self._read(at, key, name)))

    def _stiffness(self, at: AbstractContext, end: Flow, last: Flow) -> Array:
        """How much the slope differs between the two ends of a step, for the distance moved.

        This is the square of the estimate in Hairer and Wanner's detection of stiffness.
        """

        def squared_norm(values: Iterable[Any]) -> Any:
            return sum(x * x if self.copies.is_per_cell else jnp.sum(x * x) for x in values)

        following = self.copies.over_context(at, self.next_changes)(end)
        bend = squared_norm(following[name] - last[name] for name in self.names)
        rounding = squared_norm(_MIN_RELATIVE_CHANGE * end[name] for name in self.names)
        distance = squared_norm(last.values()) + rounding
        return lax.stop_gradient(jnp.where(distance > 0, bend / distance, 0))

    def _read(self, at: AbstractContext, key: Key, name: str) -> Array:
        return self.copies.read(at, key, self.shapes[name])

    def stiffest_moments(self, variables: Arrays) -> list[Arrays]:
        """After a run: the modulator's variables at the points that are to be tested."""
        if not self.names:
            return []
        moments = []
        for share in _GAUSS_POINTS:
            moment = {self.part.key(name): variables[key] for name, key in self.peak_flow.items()}
            for name, key in self.peak_changes.items():
                moment[self.part.key(name)] -= share * variables[key]
            moments.append(moment)
        return moments
