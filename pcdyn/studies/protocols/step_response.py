"""What mass does to a predictive hierarchy's response to a step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import format_mean
from pcdyn.studies.protocols.common import keyword_defaults
from pcdyn.studies.protocols.figures import make_panels, set_title

_SAMPLES = 1201  # Over the default run, they are 0.005 units of time apart.
_NEGLIGIBLE = 1e-6  # Well above the solver's error, so that rounding cannot pass for a sign.
_RECORDED: tuple[str, ...] = ("input", "u1.state", "u1.velocity", "u1.error")


class _Traces(NamedTuple):
    """The input and the first layer at each sample, in the order of `_RECORDED`."""

    input: np.ndarray
    state: np.ndarray
    velocity: np.ndarray
    error: np.ndarray


def step_response(
    seed: int,
    *,
    mass: float = 0.08,
    friction: float = 1.0,
    ringing_mass: float = 0.5,
    ringing_friction: float = 0.4,
    small_masses: Sequence[float] = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3),
    theta: float = 1.0,
    sigmas: Sequence[float] = (1.0, 1.5),
    on: float = 1.0,
    off: float = 3.5,
    until: float = 6.0,
) -> Run:
    """Run the reference model, a ringing one, and their massless twins.

    Each model has two layers of one unit. All quantities are in the model's own units.

    Args:
        seed: Not used, since nothing is random.
        mass: The mass of both layers in the reference model.
        friction: Their friction.
        ringing_mass: The mass in the ringing model.
        ringing_friction: Its friction.
        small_masses: Falling masses, at which the reference model is compared with its twin.
        theta: The factor by which the first layer's state predicts the input.
        sigmas: The `sigma` of each layer.
        on: When the input steps from 0 to 1.
        off: When it steps back.
        until: When the run ends.
    """
    ts = np.linspace(0, until, _SAMPLES)

    def hierarchy(mass: float, friction: float) -> pc.Hierarchy:
        return pc.Hierarchy(
            u1=pc.Massive(mass, friction, sigmas[0], predict=theta),
            u2=pc.Massive(mass, friction, sigmas[1]),
        )

    def respond(model: pc.Hierarchy) -> _Traces:
        result = pc.simulate(model, pc.Step(on, off), ts=ts, record=_RECORDED)
        return _Traces(*(np.asarray(result[path]) for path in _RECORDED))

    def overshoot(traces: _Traces) -> float:
        """How far the prediction, theta × state, rises above the step of height 1."""
        return max(0.0, traces.state.max() * theta - 1)

    def share_opposed(traces: _Traces) -> float:
        """The share of the time after the onset in which velocity and error differ in sign."""
        is_opposed = traces.velocity * traces.error < -_NEGLIGIBLE
        return float(np.mean(is_opposed[ts > on]))

    reference_model = hierarchy(mass, friction)
    reference = respond(reference_model)
    reference_twin = respond(reference_model.massless())

    ringing_model = hierarchy(ringing_mass, ringing_friction)
    ringing = respond(ringing_model)
    ringing_twin = respond(ringing_model.massless())

    light_states = np.stack([respond(hierarchy(small, friction)).state for small in small_masses])
    gaps = np.abs(light_states - reference_twin.state).max(axis=1)

    return {
        "damping_ratio": reference_model.damping_ratios()["u1"],
        "modal_damping_ratios": np.sort(np.asarray(pc.modes(reference_model).damping_ratios)),
        "ringing_damping_ratio": ringing_model.damping_ratios()["u1"],
        "overshoot": overshoot(ringing),
        "overshoot_massless": overshoot(ringing_twin),
        "opposed": share_opposed(ringing),
        "opposed_massless": share_opposed(ringing_twin),
        "gaps": gaps,
        "details": {
            "reference": np.stack(reference),
            "reference_twin": np.stack(reference_twin),
            "ringing": np.stack(ringing),
            "ringing_twin": np.stack(ringing_twin),
            "ts": ts,
            "small_masses": small_masses,
        },
    }


_CRITERIA = (
    Criterion(
        "S1",
        "The ringing model overshoots, and its massless twin does not.",
        lambda run: run["overshoot"] > _NEGLIGIBLE >= run["overshoot_massless"],
        numbers={"Overshoot, as a share of the step": "overshoot", "Twin": "overshoot_massless"},
    ),
    Criterion(
        "S2",
        "Velocity and error have opposite signs for longer with mass than without.",
        lambda run: run["opposed"] > run["opposed_massless"],
        numbers={"Share of time, with mass": "opposed", "Without": "opposed_massless"},
    ),
    Criterion(
        "S3",
        "The gap to the massless twin shrinks each time that the mass does.",
        lambda run: all(heavy > light for heavy, light in pairwise(run["gaps"])),
        numbers={"Largest gap, from the first mass to the last": "gaps"},
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    opposed = format_mean(runs, "opposed", ".0%")
    twin_opposed = format_mean(runs, "opposed_massless", ".0%")
    overshoot = format_mean(runs, "overshoot", ".1%")
    twin_overshoot = format_mean(runs, "overshoot_massless", ".1%")
    return (
        "The velocity answers each change of the input, but is not the error: in the ringing model "
        f"their signs differ {opposed} of the time, against {twin_opposed} without mass. Its state "
        f"overshoots by {overshoot}, against {twin_overshoot}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    run = runs[0]
    details = run["details"]

    # The caption's panels (a) and (b) are each a column of three axes.
    figure, axes = make_panels("adg;beg;cfg", height=4.8, width_ratios=(3, 3, 2))
    reference_axes = [axes[letter] for letter in "abc"]
    ringing_axes = [axes[letter] for letter in "def"]
    limit_ax = axes["g"]

    _plot_response(reference_axes, details, "reference")
    _plot_response(ringing_axes, details, "ringing")
    for left, right in zip(reference_axes, ringing_axes, strict=True):
        _share_y_axis(left, right)
    handles, _ = reference_axes[0].get_legend_handles_labels()
    reference_axes[0].legend(handles, ["input", "massless", "massive"], loc="upper right")

    limit_ax.loglog(details["small_masses"], run["gaps"], marker="o", markersize=4)
    limit_ax.set(xlabel="Mass (model units)", ylabel="Largest gap to the twin (model units)")

    set_title(reference_axes[0], "a", f"Reference, ζ = {run['damping_ratio']:.2f}")
    set_title(ringing_axes[0], "b", f"Ringing, ζ = {run['ringing_damping_ratio']:.2f}")
    set_title(limit_ax, "c", "The massless limit")
    return figure


def _plot_response(column: list[Axes], details: dict[str, np.ndarray], model: str) -> None:
    """The state, velocity and error of a model and of its twin, over one axis of time."""

    def as_result(key: str) -> pc.Result:
        traces = dict(zip(_RECORDED, details[key], strict=True))
        return pc.Result(details["ts"], traces, pc.State(None), {})

    pc.plot.response(as_result(model), as_result(f"{model}_twin"), column)
    column[0].legend().remove()

    *upper_axes, bottom_ax = column
    for ax in upper_axes:
        ax.sharex(bottom_ax)
        ax.tick_params(labelbottom=False)


def _share_y_axis(left: Axes, right: Axes) -> None:
    """Give two axes one scale that holds the data of both, and label only the left one."""
    left.dataLim.update_from_data_y(right.dataLim.intervaly, ignore=False)
    right.sharey(left)
    right.autoscale(axis="y")
    right.set_ylabel("")


STEP_RESPONSE = Study(
    name="step-response",
    title="The step response, with and without mass",
    question="Can the transient of a state with inertia carry a prediction error, with no "
    "population of error neurons?",
    run=step_response,
    settings=keyword_defaults(step_response),
    x64=True,
    measures=(
        Measure("damping_ratio", "Damping ratio of layer 1"),
        Measure("modal_damping_ratios", "Damping ratio of the fast mode", index=0),
        Measure("modal_damping_ratios", "Damping ratio of the slow mode", index=1),
        Measure("ringing_damping_ratio", "Damping ratio of layer 1, ringing"),
        Measure("overshoot", "Overshoot, ringing"),
        Measure("overshoot_massless", "Overshoot, its massless twin"),
        Measure("opposed", "Share of time with velocity against error, ringing"),
        Measure("opposed_massless", "Share of time with velocity against error, its twin"),
    ),
    answer=_answer,
    criteria=_CRITERIA,
    figure=_figure,
    caption="Layer 1's state, velocity and error during a step of the input, (a) in the reference "
    "model and (b) in one with more mass and less friction. Each massless twin keeps its model's "
    "friction. ζ is the damping ratio, and a state rings where it is under 1. (c) The reference "
    "model approaches its twin as its mass falls.",
    limits=(
        "The model is linear and has no noise, so every seed gives the same result.",
        "The velocity is not the error: with mass it lags the force, and can have the other sign.",
    ),
)
