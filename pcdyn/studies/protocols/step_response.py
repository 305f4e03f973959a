"""What mass does to a predictive hierarchy's response to a step."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import mean
from pcdyn.studies.protocols.figures import entitle, panels

_TRACES = ("input", "u1.state", "u1.velocity", "u1.error")
_ZERO = 1e-6  # Well above the solver's error, so that rounding cannot pass for a sign.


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
    """Run the reference model, a ringing one, and their massless twins. Nothing is random."""

    def hierarchy(mass: float, friction: float) -> pc.Hierarchy:
        return pc.Hierarchy(
            u1=pc.Massive(mass, friction, sigmas[0], predict=theta),
            u2=pc.Massive(mass, friction, sigmas[1]),
        )

    ts = np.linspace(0, until, 1201)

    def traces(model: pc.Hierarchy) -> np.ndarray:
        run = pc.simulate(model, pc.Step(on, off), ts=ts, record=_TRACES)
        return np.stack([np.asarray(run[path]) for path in _TRACES])

    reference, ringing = hierarchy(mass, friction), hierarchy(ringing_mass, ringing_friction)
    details = {
        "reference": traces(reference),
        "reference_twin": traces(reference.massless()),
        "ringing": traces(ringing),
        "ringing_twin": traces(ringing.massless()),
    }
    light = np.stack([traces(hierarchy(small, friction))[1] for small in small_masses])

    def overshoot(name: str) -> float:
        return max(0.0, details[name][1].max() * theta - 1)

    def opposed(name: str) -> float:
        _, _, velocity, error = details[name][:, ts > on]
        return float(np.mean(velocity * error < -_ZERO))

    return {
        "damping_ratio": reference.damping_ratios()["u1"],
        "modal_damping_ratios": np.sort(np.asarray(pc.modes(reference).damping_ratios)),
        "ringing_damping_ratio": ringing.damping_ratios()["u1"],
        "overshoot": overshoot("ringing"),
        "overshoot_massless": overshoot("ringing_twin"),
        "opposed": opposed("ringing"),
        "opposed_massless": opposed("ringing_twin"),
        "gaps": np.abs(light - details["reference_twin"][1]).max(axis=1),
        "details": details | {"ts": ts, "small_masses": small_masses},
    }


def _figure(runs: Sequence[Run]) -> Figure:
    run, details = runs[0], runs[0]["details"]
    figure, axes = panels("adg;beg;cfg", 4.8, width_ratios=(3, 3, 2))

    def result(name: str) -> pc.Result:
        return pc.Result(
            details["ts"], dict(zip(_TRACES, details[name], strict=True)), pc.State(None), {}
        )

    for name, letters in {"reference": "abc", "ringing": "def"}.items():
        column = [axes[letter] for letter in letters]
        pc.plot.response(result(name), result(f"{name}_twin"), column)
        for ax in column[:-1]:
            ax.sharex(column[-1])
            ax.tick_params(labelbottom=False)
        column[0].legend().remove()
    for left, right in ("ad", "be", "cf"):
        axes[left].dataLim.update_from_data_y(axes[right].dataLim.intervaly, ignore=False)
        axes[right].sharey(axes[left])
        axes[right].autoscale(axis="y")
        axes[right].set_ylabel("")
    handles, _ = axes["a"].get_legend_handles_labels()
    axes["a"].legend(handles, ["input", "massless", "massive"], loc="upper right")
    axes["g"].loglog(details["small_masses"], run["gaps"], marker="o", markersize=4)
    axes["g"].set(xlabel="Mass (model units)", ylabel="Largest gap to the twin (model units)")
    entitle(
        {"a": axes["a"], "b": axes["d"], "c": axes["g"]},
        f"Reference, ζ = {run['damping_ratio']:.2f}",
        f"Ringing, ζ = {run['ringing_damping_ratio']:.2f}",
        "The massless limit",
    )
    return figure


_CRITERIA = (
    Criterion(
        "S1",
        "The ringing model overshoots, and its massless twin does not.",
        lambda run: run["overshoot"] > _ZERO >= run["overshoot_massless"],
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
    return (
        "The velocity answers each change of the input, but is not the error: in the ringing model "
        f"their signs differ {mean(runs, 'opposed', '.0%')} of the time, against "
        f"{mean(runs, 'opposed_massless', '.0%')} without mass. Its state overshoots by "
        f"{mean(runs, 'overshoot', '.1%')}, against {mean(runs, 'overshoot_massless', '.1%')}."
    )


STEP_RESPONSE = Study(
    name="step-response",
    title="The step response, with and without mass",
    question="Can the transient of a state with inertia carry a prediction error, with no "
    "population of error neurons?",
    run=step_response,
    settings=step_response.__kwdefaults__ or {},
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
