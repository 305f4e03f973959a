"""Whether learned inhibition gives surround, tuned and cross-orientation suppression."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib.figure import Figure
from scipy.stats import ttest_1samp

import pcdyn as pc
from pcdyn.plot import BLUE, GREEN, GREY, INK, ORANGE, PINK
from pcdyn.studies import (
    Camera,
    Criterion,
    Measure,
    Run,
    Study,
    drifting_bars,
    drifting_gratings,
    drifting_photographs,
)
from pcdyn.studies.protocols import answers
from pcdyn.studies.protocols.column_protocol import ORIENTATIONS
from pcdyn.studies.protocols.figures import dots, entitle, mark_level

Curve = Float[np.ndarray, " values"]

DIFFERENCES = np.arange(-3, 5) * 180 / ORIENTATIONS  # Degrees, so that the last is 90.
_PARALLEL, _DT, _MARGIN = 3, 0.5, 0.1
# Each effect's name, the key of its response curve, and the condition that should lack it.
_EFFECTS = {
    "surround": ("surround", "bars", "local"),
    "tuned": ("orientation-tuned", "surrounded", "local"),
    "near": ("near orientation-tuned", "near", "local"),
    "cross": ("cross-orientation", "overlaid", "none"),
}
# Each condition's label and colour, and the kinds of inhibition that simple cells get in it.
_CONDITIONS = {
    "none": ("None", GREY, ()),
    "local": ("Local", ORANGE, ("local",)),
    "distant": ("Local + distant", GREEN, ("local", "distant")),
    "top_down": ("Local + top-down", PINK, ("local", "top_down")),
    "all": ("All", BLUE, tuple(pc.INHIBITION)),
    "shuffled": ("All, shuffled", INK, tuple(pc.INHIBITION)),
}


def shuffled(column: pc.Circuit, rng: np.random.Generator) -> pc.Circuit:
    """A copy with each simple cell's inhibitory weights of each kind in a random order."""
    weights = {}
    for name in pc.PREDICTIVE:
        weight = np.asarray(pc.parameters(column)[f"{name}.weight"])
        targets = np.asarray(column.synapses(name)[1])
        mixed = weights[f"{name}.weight"] = np.empty_like(weight)
        mixed[np.argsort(targets)] = weight[np.argsort(targets + rng.random(len(targets)))]
    # All positions share the local weights, and no feature inhibits itself.
    name = pc.INHIBITION["local"]
    kernels = np.array(column.kernels(name))
    others = ~np.eye(len(kernels), dtype=bool).reshape(kernels.shape)
    kernels[others] = rng.permuted(kernels[others].reshape(len(kernels), -1), axis=1).ravel()
    weights[f"{name}.weight"] = pc.parameters(pc.column(weights={name: kernels}))[f"{name}.weight"]
    return pc.replace(column, weights)


def preferred_response(
    counts: Float[np.ndarray, "trials orientations values cells"],
    preferred: Int[np.ndarray, " cells"],
) -> Curve:
    """The mean count of a cell at each value, in the trials at its own preferred orientation."""
    return counts.mean(axis=0)[preferred, :, np.arange(len(preferred))].mean(axis=0)


def indices(bars: Curve, surrounded: Curve, near: Curve, overlaid: Curve, alone: float) -> Run:
    """The share of the response that each effect removes, or None if there is no response."""
    pairs = {
        "surround": (bars[-1], bars.max()),
        "tuned": (surrounded[_PARALLEL], surrounded[-1]),
        "near": (near[_PARALLEL], near[-1]),
        "cross": (overlaid[-1], alone),
    }
    return {key: float(1 - left / full) if full else None for key, (left, full) in pairs.items()}


def like_to_like(
    weights: Float[np.ndarray, "targets positions sources"], preferred: Int[np.ndarray, " cells"]
) -> float | None:
    """The mean weight between cells of one preference, over that between orthogonal ones."""
    turns, means = (preferred[:, None] - preferred) % ORIENTATIONS, weights.mean(axis=1)
    across = means[turns == ORIENTATIONS // 2]
    return float(means[turns == 0].mean() / across.mean()) if across.size else None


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

    `far` and `near` are the side of a centre grating and the width of its surround, in pixels.
    """
    if side % 6 != 1:
        raise pc.InputError(f"side must be 13, 19, 25, … so that a field is central, not {side}.")
    camera, rate = Camera((side, side), threshold), "input_simple.rule.rate"
    column = pc.column(sensor=camera.sensor, seed=seed)
    column = pc.replace(column, {rate: input_speedup * pc.parameters(column)[rate]})
    first, second = (
        drifting_photographs(count, camera, blur=1.0, surround=2.0, seed=[seed, stream])
        for stream, count in enumerate((phase1, phase2), 1)
    )
    column = pc.train_column(column, first, second, reset_every=camera.duration, dt=_DT).freeze()

    def stimulus(stream: int, values: Any, draw: Any) -> tuple[pc.Events, tuple[int, ...]]:
        """Every orientation with every value, in trials whose directions alternate."""
        orientations = np.arange(ORIENTATIONS) * np.pi / ORIENTATIONS
        grid = np.meshgrid((-1) ** np.arange(trials), orientations, values, indexing="ij")
        return draw(grid[1], grid[2], directions=grid[0], seed=[seed, stream]), grid[0].shape

    def bars(angles: Any, length: Any, **drift: Any) -> pc.Events:
        middle = (side // 2, side // 2)
        return drifting_bars(angles, sensor=camera.sensor, length=length, centre=middle, **drift)

    def gratings(angles: Any, _: Any = None, size: int = far[0], **options: Any) -> pc.Events:
        middle = side // 2 - (1 - size % 2) / 2
        options |= {"amplitude": amplitude, "size": size, "centre": (middle, middle)}
        return drifting_gratings(angles, camera, **options)

    def surrounded(sizes: tuple[int, int], angles: Any, turn: Any, **drift: Any) -> pc.Events:
        surround = {"surround_angles": angles + turn, "surround_width": sizes[1]}
        return gratings(angles, size=sizes[0], **surround, **drift)

    def overlaid(angles: Any, turn: Any, **drift: Any) -> pc.Events:
        return gratings(angles, overlay_angles=angles + turn, **drift)

    def central(circuit: pc.Circuit, events: pc.Events, shape: tuple[int, ...]) -> np.ndarray:
        times: Any = {"reset_every": camera.duration, "every": camera.duration, "dt": _DT}
        duration = int(np.prod(shape)) * camera.duration
        run = pc.simulate(circuit, events, duration=duration, record="simple.spikes", **times)
        counts = np.asarray(run["simple.spikes"])
        return counts[:, counts.shape[1] // 2, counts.shape[2] // 2].reshape(*shape, -1)

    # Preferences come from trials of their own, so that choosing them biases no response.
    tuning = central(column.without(*pc.PREDICTIVE), *stimulus(3, range(2), gratings))
    tuning = tuning.mean(axis=(0, 2))
    preferred, turns = tuning.argmax(axis=0), np.radians(DIFFERENCES)
    stimuli = {
        "bars": stimulus(4, lengths, bars),
        "surrounded": stimulus(5, turns, partial(surrounded, far)),
        "near": stimulus(6, turns, partial(surrounded, near)),
        "overlaid": stimulus(7, turns, overlaid),
        "alone": stimulus(8, range(2), gratings),
    }
    distant, features = np.asarray(column.weights(pc.INHIBITION["distant"])), len(preferred)
    distant = distant.reshape(-1, features, len(distant) // features, features)
    found: dict[str, Any] = {
        "osi": float(np.median(pc.analysis.osi(tuning))),
        "like_to_like": like_to_like(distant[len(distant) // 2], preferred),
    }
    details: dict[str, Any] = {"lengths": lengths}
    for condition, (*_, kinds) in _CONDITIONS.items():
        absent = [name for kind, name in pc.INHIBITION.items() if kind not in kinds]
        circuit = column.without(absent)
        if condition == "shuffled":
            circuit = shuffled(circuit, np.random.default_rng([seed, 9]))
        curves: dict[str, Any] = {
            name: preferred_response(central(circuit, *shown), preferred)
            for name, shown in stimuli.items()
        }
        curves["alone"] = curves["alone"].mean()
        found |= {f"signed_{key}_{condition}": x for key, x in indices(**curves).items()}
        details |= {f"{name}_{condition}": curve for name, curve in curves.items()}
    for effect, (*_, control) in _EFFECTS.items():
        for key, condition in {effect: "all", f"{effect}_{control}": control}.items():
            share = found[f"signed_{effect}_{condition}"]
            found[key] = None if share is None else max(share, 0.0)
    found["response_alone"] = float(details["alone_all"])
    found["response_surrounded"] = float(details["surrounded_all"].mean())
    return found | {"details": details}


def _appears(effect: str, run: Run) -> bool:
    """Whether the effect is at least the margin, and that much larger than in its control."""
    share, control = (run[f"signed_{effect}_{x}"] for x in ("all", _EFFECTS[effect][2]))
    return None not in (share, control) and share >= max(control, 0) + _MARGIN


def _is_learned(effect: str, runs: Sequence[Run]) -> bool:
    """Whether the 95 % interval of the learned weights' lead over shuffled ones is above 0."""
    pairs = ([run[f"signed_{effect}_{x}"] for x in ("all", "shuffled")] for run in runs)
    leads = [pair[0] - pair[1] for pair in pairs if None not in pair]
    return len(set(leads)) > 1 and bool(ttest_1samp(leads, 0).confidence_interval().low > 0)


def _answer(runs: Sequence[Run]) -> str:
    counts = {name: sum(_appears(x, run) for run in runs) for x, (name, *_) in _EFFECTS.items()}
    learned = [name for effect, (name, *_) in _EFFECTS.items() if _is_learned(effect, runs)]
    is_whole = min(counts.values()) == len(runs) and len(learned) == len(_EFFECTS)
    verdict = "Yes" if is_whole else "In part" if any(counts.values()) else "No"
    seen = ", ".join(f"{name} suppression in {count}" for name, count in counts.items())
    if len(runs) == 1:
        shuffling = "One seed cannot show whether the learned weights do better than shuffled ones."
    else:
        which = f"{' and '.join(learned)} suppression" if learned else "none of these"
        shuffling = f"The learned weights do measurably better than shuffled ones for {which}."
    return f"{verdict}: of {answers.seeds(runs)}, inhibition gives {seen}. {shuffling}"


def _figure(runs: Sequence[Run]) -> Figure:
    figure = Figure(figsize=(6.4, 9.6))
    axes = figure.subplot_mosaic("ab;cd;ef;gh")
    surround = "Surround minus centre angle (°)"
    labels = ("Bar length (pixels)", surround, surround, "Angle between the gratings (°)")
    for row, (effect, (_, curve, _)) in enumerate(_EFFECTS.items()):
        left, right = (axes[letter] for letter in "abcdefgh"[2 * row : 2 * row + 2])
        values = DIFFERENCES if row else runs[0]["details"]["lengths"]
        for condition, (label, colour, _) in _CONDITIONS.items():
            mean = np.mean([run["details"][f"{curve}_{condition}"] for run in runs], axis=0)
            style = ":" if condition == "shuffled" else "-"
            left.plot(values, mean, style, color=colour, label=None if row else label)
        left.set(xlabel=labels[row], ylabel="Spikes per cell and trial", ylim=0)
        if row:
            left.set_xticks([-45, 0, 45, 90])
        keys = {x[0]: f"signed_{effect}_{condition}" for condition, x in _CONDITIONS.items()}
        colours = (colour for _, colour, _ in _CONDITIONS.values())
        dots(right, runs, keys, *colours, ylabel="Share suppressed")
        right.set_xticks(
            range(len(keys)),
            [x.replace("Local +", "+").replace("All, s", "S") for x in keys],
            rotation=35,
            ha="right",
        )
        mark_level(right, 0, "")
    figure.legend(loc="outside upper center", ncols=3)
    entitle(
        axes,
        *("A bar", "Surround"),
        *("A grating in a wide surround", "Orientation-tuned"),
        *("A grating in a near surround", "Near orientation-tuned"),
        *("Two superimposed gratings", "Cross-orientation"),
    )
    return figure


def _numbers(effect: str, control: str) -> dict[str, str]:
    return {
        f"Inhibition: {_CONDITIONS[x][0].lower()}": f"signed_{effect}_{x}" for x in ("all", control)
    }


SUPPRESSION = Study(
    name="suppression",
    title="Suppression by learned inhibition",
    question="Does learned inhibition give surround, orientation-tuned and cross-orientation "
    "suppression?",
    answer=_answer,
    run=suppression,
    settings=suppression.__kwdefaults__ or {},
    measures=(
        *(
            Measure(f"signed_{effect}_{key}", f"{name.capitalize()} suppression: {label.lower()}")
            for effect, (name, *_) in _EFFECTS.items()
            for key, (label, *_) in _CONDITIONS.items()
        ),
        Measure("response_alone", "Spikes per trial for the grating alone, with all inhibition"),
        Measure("response_surrounded", "The same, in the wide surround"),
        Measure("osi", "Median orientation selectivity index of the central cells"),
        Measure("like_to_like", "Distant weights: same preference / orthogonal preference"),
    ),
    criteria=(
        *(
            Criterion(
                f"U{number}",
                f"With all inhibition, {name} suppression is at least {_MARGIN}, and that much "
                f"more than with {'none' if control == 'none' else 'local inhibition alone'}.",
                partial(_appears, effect),
                numbers=_numbers(effect, control),
            )
            for number, (effect, (name, _, control)) in enumerate(_EFFECTS.items(), 1)
        ),
        *(
            Criterion(
                f"U{number}",
                f"The learned weights give more {name} suppression than shuffled ones: the 95 % "
                "interval of the difference is above 0.",
                partial(_is_learned, effect),
                pooled=True,
                numbers=_numbers(effect, "shuffled"),
            )
            for number, (effect, (name, *_)) in enumerate(_EFFECTS.items(), 5)
        ),
    ),
    figure=_figure,
    caption="The central simple cells, each at its preferred orientation, with different kinds of "
    "inhibition. Left: the mean over seeds. Right: dots are seeds, and bars means. The share "
    "suppressed is (b) 1 − longest bar / peak, (d, f) 1 − parallel / orthogonal surround, and (h) "
    "1 − with an orthogonal grating / alone. Below 0, the response grows. The shuffled control "
    "puts each cell's inhibitory weights of each kind in a random order, which keeps their sum.",
    limits=(
        "This is the small column of leaky integrate-and-fire cells, with 16 features on fields of "
        "7 × 7 pixels, and it learns from two photographs. The paper's has 64 on 10 × 10.",
        "The column learns once, with all its inhibition. Each condition then leaves some out.",
        "Without any inhibition, the pilot's cells fired alike for gratings of every orientation. "
        "So that control lacks the tuning as well as the suppression.",
        "The wide surround reaches the sensor's edge, whose cells get less inhibition. In the "
        "pilot, one that stopped 2 pixels short of it silenced the central cells at every angle. "
        "The near surround, which is not the paper's, was added for that reason.",
        "Cells fire a few spikes in a trial or fewer, so one seed's shares are noisy. The peak of "
        "a noisy curve is too high, which gives some surround suppression without any inhibition.",
    ),
)
