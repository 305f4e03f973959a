"""Whether learned inhibition gives surround, tuned and cross-orientation suppression."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import ttest_1samp

from pcdyn.plot import BLUE, GREEN, GREY, INK, ORANGE, PINK
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import format_seed_count
from pcdyn.studies.protocols.common import keyword_defaults
from pcdyn.studies.protocols.figures import (
    NARROW_WIDTH_INCHES,
    make_panels,
    mark_level,
    mean_detail,
    plot_seeds,
    set_titles,
)
from pcdyn.studies.protocols.suppression_protocol import (
    ANGLE_DIFFERENCES_DEGREES,
    EFFECTS,
    signed_key,
    suppression,
)

_MIN_SHARE = 0.1  # Of the response, that an effect must remove beyond what its control does.


class _Style(NamedTuple):
    """How a condition is shown: in a legend or a table, on an axis, and as a line."""

    label: str
    tick_label: str
    colour: str
    line: str = "-"


_CONDITION_STYLES = {
    "none": _Style("None", "None", GREY),
    "local": _Style("Local", "Local", ORANGE),
    "distant": _Style("Local + distant", "+ distant", GREEN),
    "top_down": _Style("Local + top-down", "+ top-down", PINK),
    "all": _Style("All", "All", BLUE),
    "shuffled": _Style("All, shuffled", "Shuffled", INK, line=":"),
}


def _appears(effect: str, run: Run) -> bool:
    """Whether an effect removes at least `_MIN_SHARE`, and that much more than in its control."""
    share = run[signed_key(effect, "all")]
    control_share = run[signed_key(effect, EFFECTS[effect].control)]
    if share is None or control_share is None:
        return False
    return share >= max(control_share, 0) + _MIN_SHARE


def _is_learned(effect: str, runs: Sequence[Run]) -> bool:
    """Whether learned weights give more of an effect than shuffled ones, by a paired t test."""
    differences = []
    for run in runs:
        learned = run[signed_key(effect, "all")]
        shuffled = run[signed_key(effect, "shuffled")]
        if learned is not None and shuffled is not None:
            differences.append(learned - shuffled)

    if len(set(differences)) < 2:
        return False  # Without any spread, there is no interval.
    interval = ttest_1samp(differences, popmean=0).confidence_interval(confidence_level=0.95)
    return bool(interval.low > 0)


def _criteria() -> list[Criterion]:
    """U1 to U4 say that each effect appears, and U5 to U8 that it is learned."""

    def shares_against(effect: str, control: str) -> dict[str, str]:
        numbers = {}
        for condition in ("all", control):
            label = _CONDITION_STYLES[condition].label.lower()
            numbers[f"Inhibition: {label}"] = signed_key(effect, condition)
        return numbers

    appears = []
    is_learned = []
    for number, (name, effect) in enumerate(EFFECTS.items(), start=1):
        control_text = "none" if effect.control == "none" else "local inhibition alone"
        appears.append(
            Criterion(
                f"U{number}",
                f"With all inhibition, {effect.label} suppression is at least {_MIN_SHARE}, and "
                f"that much more than with {control_text}.",
                partial(_appears, name),
                numbers=shares_against(name, effect.control),
            )
        )
        is_learned.append(
            Criterion(
                f"U{number + len(EFFECTS)}",
                f"The learned weights give more {effect.label} suppression than shuffled ones: the "
                "95 % interval of the difference is above 0.",
                partial(_is_learned, name),
                pooled=True,
                numbers=shares_against(name, "shuffled"),
            )
        )
    return appears + is_learned


def _answer(runs: Sequence[Run]) -> str:
    seeds_with = {}  # By an effect's label, in how many seeds it appears.
    learned = []
    for name, effect in EFFECTS.items():
        seeds_with[effect.label] = len([run for run in runs if _appears(name, run)])
        if _is_learned(name, runs):
            learned.append(effect.label)

    if min(seeds_with.values()) == len(runs) and len(learned) == len(EFFECTS):
        verdict = "Yes"
    elif any(seeds_with.values()):
        verdict = "In part"
    else:
        verdict = "No"

    if len(runs) == 1:
        shuffling = "One seed cannot show whether the learned weights do better than shuffled ones."
    else:
        which = f"{' and '.join(learned)} suppression" if learned else "none of these"
        shuffling = f"The learned weights do measurably better than shuffled ones for {which}."

    seen = ", ".join(f"{label} suppression in {count}" for label, count in seeds_with.items())
    return f"{verdict}: of {format_seed_count(runs)}, inhibition gives {seen}. {shuffling}"


def _figure(runs: Sequence[Run]) -> Figure:
    figure, axes = make_panels("ab;cd;ef;gh", width=NARROW_WIDTH_INCHES, height=9.6)

    # Each effect has a row, with its responses on the left and its shares on the right.
    surround_label = "Surround minus centre angle (°)"
    _plot_responses(axes["a"], runs, "surround", "Bar length (pixels)")
    _plot_responses(axes["c"], runs, "tuned", surround_label)
    _plot_responses(axes["e"], runs, "near", surround_label)
    _plot_responses(axes["g"], runs, "cross", "Angle between the gratings (°)")
    for letter, effect in zip("bdfh", EFFECTS, strict=True):
        _plot_shares(axes[letter], runs, effect)

    lines, labels = axes["a"].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside upper center", ncols=3)
    set_titles(
        axes,
        a="A bar",
        b="Surround",
        c="A grating in a wide surround",
        d="Orientation-tuned",
        e="A grating in a near surround",
        f="Near orientation-tuned",
        g="Two superimposed gratings",
        h="Cross-orientation",
    )
    return figure


def _plot_responses(ax: Axes, runs: Sequence[Run], effect: str, xlabel: str) -> None:
    """The mean response over seeds to an effect's stimulus, with a line for each condition."""
    stimulus = EFFECTS[effect].stimulus
    is_bars = stimulus == "bars"
    x = runs[0]["details"]["lengths"] if is_bars else ANGLE_DIFFERENCES_DEGREES

    for condition, style in _CONDITION_STYLES.items():
        response = mean_detail(runs, f"{stimulus}_{condition}")
        ax.plot(x, response, style.line, color=style.colour, label=style.label)

    ax.set(xlabel=xlabel, ylabel="Spikes per cell and trial", ylim=0)
    if not is_bars:
        ax.set_xticks([-45, 0, 45, 90])


def _plot_shares(ax: Axes, runs: Sequence[Run], effect: str) -> None:
    """The share that an effect removes, in each seed and condition."""
    keys = {
        style.tick_label: signed_key(effect, condition)
        for condition, style in _CONDITION_STYLES.items()
    }
    plot_seeds(ax, runs, keys, colours=[style.colour for style in _CONDITION_STYLES.values()])
    ax.set_ylabel("Share suppressed")
    ax.set_xticks(range(len(keys)), list(keys), rotation=35, ha="right")
    mark_level(ax, 0)


def _share_measures() -> list[Measure]:
    """A measure for each effect in each condition."""
    measures = []
    for name, effect in EFFECTS.items():
        for condition, style in _CONDITION_STYLES.items():
            label = f"{effect.label.capitalize()} suppression: {style.label.lower()}"
            measures.append(Measure(signed_key(name, condition), label))
    return measures


SUPPRESSION = Study(
    name="suppression",
    title="Suppression by learned inhibition",
    question="Does learned inhibition give surround, orientation-tuned and cross-orientation "
    "suppression?",
    answer=_answer,
    run=suppression,
    settings=keyword_defaults(suppression),
    measures=(
        *_share_measures(),
        Measure("response_alone", "Spikes per trial for the grating alone, with all inhibition"),
        Measure("response_surrounded", "The same, in the wide surround"),
        Measure("osi", "Median orientation selectivity index of the central cells"),
        Measure("like_to_like", "Distant weights: same preference / orthogonal preference"),
    ),
    criteria=_criteria(),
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
