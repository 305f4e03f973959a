"""How a column that has learned from photographs responds to bars, surrounds and overlays.

The response is the spike count of the central simple cells, each at the orientation that it
prefers. Four `EFFECTS` are measured in six `CONDITIONS`. A run's key "signed_<effect>_<condition>"
is the share of the response that the effect removes, which is negative if the response grows.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

import pcdyn as pc
from pcdyn.studies import Camera, Run, drifting_bars, drifting_gratings, drifting_photographs
from pcdyn.studies.protocols.common import ORIENTATIONS, orientation_angles
from pcdyn.studies.protocols.photograph_protocol import (
    STEP_MS,
    count_simple_spikes,
    with_faster_input,
    with_kernels,
)

Curve = Float[np.ndarray, " values"]
"""The mean response at each value of a stimulus, such as each length of a bar."""

ANGLE_DIFFERENCES_DEGREES = np.arange(-3, 5) * 180 / ORIENTATIONS
"""The angles between two gratings, from −67.5 to 90."""

_PARALLEL = 3  # The index of 0° among those angles.
_ORTHOGONAL = -1  # The index of 90°.

_BLUR_PIXELS = 1.0  # Of the photographs, as in the study natural-tuning.
_SURROUND_PIXELS = 2.0
_SIDE_STEP_PIXELS = 6  # Two strides between fields, which keeps their number in a row odd.
_LONE_GRATING_REPEATS = 2  # In each trial, at each orientation.

# Each use of random numbers has a stream of its own.
_STREAMS = {
    "phase1": 1,
    "phase2": 2,
    "preference": 3,
    "bars": 4,
    "surrounded": 5,
    "near": 6,
    "overlaid": 7,
    "alone": 8,
    "shuffle": 9,
}


class Effect(NamedTuple):
    """A kind of suppression.

    Attributes:
        label: Its name for a reader.
        stimulus: The name of the stimulus that shows it.
        control: The condition that should lack it.
    """

    label: str
    stimulus: str
    control: str


EFFECTS = {
    "surround": Effect("surround", stimulus="bars", control="local"),
    "tuned": Effect("orientation-tuned", stimulus="surrounded", control="local"),
    "near": Effect("near orientation-tuned", stimulus="near", control="local"),
    "cross": Effect("cross-orientation", stimulus="overlaid", control="none"),
}

CONDITIONS = {
    "none": (),
    "local": ("local",),
    "distant": ("local", "distant"),
    "top_down": ("local", "top_down"),
    "all": tuple(pc.INHIBITION),
    "shuffled": tuple(pc.INHIBITION),
}
"""The kinds of `pcdyn.INHIBITION` that simple cells get in each condition."""


def suppression(
    seed: int,
    *,
    side: int = 31,
    phase1: int = 600,
    phase2: int = 600,
    input_speedup: float = 50.0,
    threshold: float = 0.08,
    lengths: tuple[int, ...] = (1, 3, 5, 7, 9, 13, 17, 23, 31),
    far: tuple[int, int] = (10, 10),
    near: tuple[int, int] = (7, 3),
    amplitude: float = 0.18,
    trials: int = 8,
) -> Run:
    """Train the small LIF column on photographs, and test its central simple cells.

    Args:
        seed: Draws the first weights, the stimuli and the shuffled control.
        side: The side of the square sensor, in pixels.
        phase1: The patches of photographs from which the features learn.
        phase2: Those from which the predictive inhibition learns.
        input_speedup: The factor on the learning rate of the simple cells' input weights.
        threshold: The change in log intensity at which the camera makes an event.
        lengths: The bars' lengths in pixels, with the longest last.
        far: The side of a central grating and the width of its wide surround, in pixels. Lone and
            superimposed gratings have that side too.
        near: The same for the near surround.
        amplitude: The gratings' amplitude, in log intensity.
        trials: How often each stimulus is shown.
    """
    if side % _SIDE_STEP_PIXELS != 1:
        raise pc.InputError(f"side must be 13, 19, 25, … so that a field is central, not {side}.")
    camera = Camera((side, side), threshold)
    column = _trained_column(camera, seed, phase1, phase2, input_speedup)

    maker = _StimulusMaker(camera, seed, trials, amplitude)
    far_side, far_width = far
    near_side, near_width = near
    stimuli = {
        "bars": maker.bars("bars", lengths),
        "surrounded": maker.surrounded_gratings("surrounded", far_side, far_width),
        "near": maker.surrounded_gratings("near", near_side, near_width),
        "overlaid": maker.overlaid_gratings("overlaid", far_side),
        "alone": maker.lone_gratings("alone", far_side),
    }

    # Preferences come from trials of their own, so that choosing them biases no response.
    preference_gratings = maker.lone_gratings("preference", far_side)
    counts = _central_counts(column.without(*pc.PREDICTIVE), preference_gratings, camera)
    tuning = counts.mean(axis=(0, 2))  # [orientation, cell]
    preferred = tuning.argmax(axis=0)

    values: dict[str, Any] = {
        "osi": float(np.median(pc.analysis.osi(tuning))),
        "like_to_like": like_to_like(_central_distant_weights(column, len(preferred)), preferred),
    }
    details: dict[str, Any] = {"lengths": lengths}
    for condition in CONDITIONS:
        circuit = _column_in_condition(column, condition, seed)
        responses: dict[str, Any] = {
            name: preferred_response(_central_counts(circuit, stimulus, camera), preferred)
            for name, stimulus in stimuli.items()
        }
        responses["alone"] = responses["alone"].mean()  # Its values are only repeats.

        for name, response in responses.items():
            details[f"{name}_{condition}"] = response
        for effect, share in suppressed_shares(**responses).items():
            values[signed_key(effect, condition)] = share

    values |= _shares_cut_off_at_zero(values)
    values["response_alone"] = float(details["alone_all"])
    values["response_surrounded"] = float(details["surrounded_all"].mean())
    return values | {"details": details}


def signed_key(effect: str, condition: str) -> str:
    """The key in a run of the share that an effect removes in a condition."""
    return f"signed_{effect}_{condition}"


def _shares_cut_off_at_zero(values: Run) -> dict[str, float | None]:
    """Each effect with all inhibition, as in "cross", and in its control, as in "cross_none"."""

    def cut_off(effect: str, condition: str) -> float | None:
        share = values[signed_key(effect, condition)]
        return None if share is None else max(share, 0.0)

    shares = {}
    for name, effect in EFFECTS.items():
        shares[name] = cut_off(name, "all")
        shares[f"{name}_{effect.control}"] = cut_off(name, effect.control)
    return shares


def _trained_column(
    camera: Camera, seed: int, phase1: int, phase2: int, input_speedup: float
) -> pc.Circuit:
    """The column after so many patches of photographs in each phase, with its weights frozen."""

    def photographs(sequences: int, phase: str) -> pc.Events:
        return drifting_photographs(
            sequences,
            camera,
            blur=_BLUR_PIXELS,
            surround=_SURROUND_PIXELS,
            seed=[seed, _STREAMS[phase]],
        )

    untrained = with_faster_input(pc.column(sensor=camera.sensor, seed=seed), input_speedup)
    trained = pc.train_column(
        untrained,
        photographs(phase1, "phase1"),
        photographs(phase2, "phase2"),
        reset_every=camera.duration,
        dt=STEP_MS,
    )
    return trained.freeze()


def _column_in_condition(column: pc.Circuit, condition: str, seed: int) -> pc.Circuit:
    """The column with only the inhibition that one of the `CONDITIONS` has."""
    kinds = CONDITIONS[condition]
    absent = [projection for kind, projection in pc.INHIBITION.items() if kind not in kinds]
    circuit = column.without(absent)
    if condition == "shuffled":
        return shuffle_inhibition(circuit, np.random.default_rng([seed, _STREAMS["shuffle"]]))
    return circuit


def shuffle_inhibition(column: pc.Circuit, rng: np.random.Generator) -> pc.Circuit:
    """A copy with each simple cell's inhibitory weights of each kind in a random order."""
    changes = {}
    for name in pc.PREDICTIVE:
        path = f"{name}.weight"
        weights = np.asarray(pc.parameters(column)[path])
        _, targets = column.synapses(name)
        targets = np.asarray(targets)

        # Both orders sort the synapses by their target. The second breaks the ties at random.
        by_target = np.argsort(targets)
        shuffled_by_target = np.argsort(targets + rng.random(len(targets)))
        changes[path] = np.empty_like(weights)
        changes[path][by_target] = weights[shuffled_by_target]

    # All positions share the local weights, and no feature inhibits itself.
    local = pc.INHIBITION["local"]
    kernels = np.array(column.kernels(local))
    features = len(kernels)
    from_others = ~np.eye(features, dtype=bool).reshape(kernels.shape)
    by_feature = kernels[from_others].reshape(features, -1)
    kernels[from_others] = rng.permuted(by_feature, axis=1).ravel()

    return with_kernels(pc.replace(column, changes), local, kernels)


class _Stimulus(NamedTuple):
    """A sequence for every trial, orientation and value, in row-major order of that `shape`."""

    events: pc.Events
    shape: tuple[int, ...]


class _Design(NamedTuple):
    """The settings of each sequence of a stimulus, as arrays of [trial, orientation, value]."""

    directions: np.ndarray
    angles: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class _StimulusMaker:
    """Makes the test stimuli, at the centre of a square sensor. `name` picks one of `_STREAMS`."""

    camera: Camera
    seed: int
    trials: int
    amplitude: float

    def bars(self, name: str, lengths: tuple[int, ...]) -> _Stimulus:
        """A bar of each length."""
        design = self._design(lengths)
        middle = self.camera.sensor[0] // 2
        events = drifting_bars(
            design.angles,
            sensor=self.camera.sensor,
            length=design.values,
            centre=(middle, middle),
            directions=design.directions,
            seed=[self.seed, _STREAMS[name]],
        )
        return _Stimulus(events, design.angles.shape)

    def lone_gratings(self, name: str, side: int) -> _Stimulus:
        """A square of grating, whose values are only repeats."""
        design = self._design(np.arange(_LONE_GRATING_REPEATS))
        return self._gratings(name, design, side)

    def surrounded_gratings(self, name: str, side: int, width: int) -> _Stimulus:
        """A square of grating, in a surround at each angle to it."""
        design = self._design(np.radians(ANGLE_DIFFERENCES_DEGREES))
        angles = design.angles + design.values
        return self._gratings(name, design, side, surround_angles=angles, surround_width=width)

    def overlaid_gratings(self, name: str, side: int) -> _Stimulus:
        """A square of grating, with a second superimposed at each angle to it."""
        design = self._design(np.radians(ANGLE_DIFFERENCES_DEGREES))
        return self._gratings(name, design, side, overlay_angles=design.angles + design.values)

    def _design(self, values: ArrayLike) -> _Design:
        """Every orientation with every value, in trials whose directions alternate."""
        directions = (-1) ** np.arange(self.trials)
        angles = orientation_angles(np.arange(ORIENTATIONS))
        return _Design(*np.meshgrid(directions, angles, values, indexing="ij"))

    def _gratings(
        self,
        name: str,
        design: _Design,
        side: int,
        *,
        overlay_angles: np.ndarray | None = None,
        surround_angles: np.ndarray | None = None,
        surround_width: float = math.inf,
    ) -> _Stimulus:
        middle = self.camera.sensor[0] // 2
        if side % 2 == 0:
            middle -= 0.5  # A square with an even side has its centre between pixels.

        events = drifting_gratings(
            design.angles,
            self.camera,
            amplitude=self.amplitude,
            size=side,
            centre=(middle, middle),
            directions=design.directions,
            overlay_angles=overlay_angles,
            surround_angles=surround_angles,
            surround_width=surround_width,
            seed=[self.seed, _STREAMS[name]],
        )
        return _Stimulus(events, design.angles.shape)


def _central_counts(
    column: pc.Circuit, stimulus: _Stimulus, camera: Camera
) -> Float[np.ndarray, "trials orientations values cells"]:
    """The spike counts of the simple cells at the column's central position."""
    counts = count_simple_spikes(column, stimulus.events, math.prod(stimulus.shape), camera)
    _, rows, columns, _ = counts.shape
    return counts[:, rows // 2, columns // 2].reshape(*stimulus.shape, -1)


def preferred_response(
    counts: Float[np.ndarray, "trials orientations values cells"],
    preferred: Int[np.ndarray, " cells"],
) -> Curve:
    """The mean count of a cell at each value, in the trials at its own preferred orientation."""
    cells = np.arange(len(preferred))
    at_preferred = counts.mean(axis=0)[preferred, :, cells]  # [cell, value]
    return at_preferred.mean(axis=0)


def suppressed_shares(
    bars: Curve, surrounded: Curve, near: Curve, overlaid: Curve, alone: float
) -> dict[str, float | None]:
    """The share of the response that each effect removes, or None if there is no response."""

    def share_removed(suppressed: float, reference: float) -> float | None:
        return float(1 - suppressed / reference) if reference else None

    longest_bar = bars[-1]
    return {
        "surround": share_removed(longest_bar, bars.max()),
        "tuned": share_removed(surrounded[_PARALLEL], surrounded[_ORTHOGONAL]),
        "near": share_removed(near[_PARALLEL], near[_ORTHOGONAL]),
        "cross": share_removed(overlaid[_ORTHOGONAL], alone),
    }


def _central_distant_weights(
    column: pc.Circuit, features: int
) -> Float[np.ndarray, "targets positions sources"]:
    """The distant inhibition of each central simple cell, from each feature at each position."""
    matrix = np.asarray(column.weights(pc.INHIBITION["distant"]))  # [target cell, source cell]
    positions = len(matrix) // features
    return matrix.reshape(positions, features, positions, features)[positions // 2]


def like_to_like(
    weights: Float[np.ndarray, "targets positions sources"], preferred: Int[np.ndarray, " cells"]
) -> float | None:
    """The mean weight between cells of one preference, over that between orthogonal ones.

    It is None if no two cells have orthogonal preferences.
    """
    between_features = weights.mean(axis=1)
    preference_differences = (preferred[:, None] - preferred) % ORIENTATIONS

    same = between_features[preference_differences == 0]
    orthogonal = between_features[preference_differences == ORIENTATIONS // 2]
    return float(same.mean() / orthogonal.mean()) if orthogonal.size else None
