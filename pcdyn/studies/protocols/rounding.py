"""Whether the form in which the rule holds its state matters more than rounding does."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import GREEN, PINK
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often
from pcdyn.studies.protocols.column_protocol import shared_experiment, weights_by_path
from pcdyn.studies.protocols.columns import (
    COLUMN_CRITERIA,
    COLUMN_IZHIKEVICH,
    CONDITIONS,
    MAX_SHARE_KEPT,
    MIN_OSI,
)
from pcdyn.studies.protocols.figures import make_panels, mark_level, plot_seeds, set_titles

_ACCURACY_DECIMALS = 9
_MIN_PLOTTED_CHANGE = 0.01  # In accuracy. The axes need a height even if nothing changes.


class PerSynapsePCL(pc.AbstractRule):
    """The PCL rule with all its state in the synapses, which decay it when a spike visits them.

    It learns what `pcdyn.PCL` does, but for rounding. Each synapse holds:

    - "potentiation": a decaying trace of its source's spikes since its target last fired;
    - "post": a decaying trace of that spike of the target;
    - "depression": the sum of "post" at each of those spikes of the source;
    - "visited": the time in ms up to which the two traces have been decayed.

    Attributes:
        tau: The time constant of the traces, in ms.
        w_max: The weight that potentiation tends to.
        rate: The learning rate, which has no unit.
    """

    tau: Float[Array, ""] = pc.parameter(above=0)
    w_max: Float[Array, ""] = pc.parameter(above=0)
    rate: Float[Array, ""] = pc.parameter(at_least=0)

    variables: ClassVar = ("potentiation", "depression", "post", "visited")

    def on_pre(self, synapse: pc.Synapse) -> dict[str, ArrayLike]:
        decay = self._decay_since_visit(synapse)
        return {
            "potentiation": synapse.potentiation * decay + synapse.count,
            "depression": synapse.depression + synapse.count * synapse.post * decay,
            "post": synapse.post * decay,
            "visited": synapse.time,
        }

    def on_post(self, synapse: pc.Synapse) -> dict[str, ArrayLike]:
        potentiation = synapse.potentiation * self._decay_since_visit(synapse)
        increase = (self.w_max - synapse.weight) * potentiation
        decrease = synapse.weight * synapse.depression
        return {
            "change": self.rate * (increase - decrease),
            "potentiation": 0.0,
            "depression": 0.0,
            "post": 1.0,
            "visited": synapse.time,
        }

    def _decay_since_visit(self, synapse: pc.Synapse) -> Array:
        return jnp.exp((synapse.visited - synapse.time) / self.tau)


def rounding_control(seed: int, **settings: Any) -> Run:
    """Train the column twice more, and compare its decoding with that of the base run.

    The "nudge" starts from weights that are one unit in the last place (ulp) higher. The other
    "form" learns by `PerSynapsePCL`. The settings are `ColumnProtocol`'s.
    """
    experiment = shared_experiment(seed, **settings)
    base = experiment.evaluation

    one_ulp_higher = {
        path: np.nextafter(np.asarray(weight), np.inf)
        for path, weight in weights_by_path(experiment.untrained).items()
    }
    nudged_column = pc.replace(experiment.untrained, one_ulp_higher)
    nudged = experiment.evaluate(experiment.train(nudged_column))

    per_synapse_column = experiment.new_column(rule=PerSynapsePCL)
    per_synapse = experiment.evaluate(experiment.train(per_synapse_column))

    nudge_changes = _decoding_changes(nudged, base)
    form_changes = _decoding_changes(per_synapse, base)
    same_outcomes = all(
        criterion.test(base) == criterion.test(per_synapse) for criterion in COLUMN_CRITERIA
    )
    both_forms = (base, per_synapse)
    return {
        "nudge_difference": np.abs(nudge_changes).max(),
        "form_difference": np.abs(form_changes).max(),
        "nudge_changes": nudge_changes,
        "form_changes": form_changes,
        "same_outcomes": same_outcomes,
        "details": {
            # As floats, so that a None becomes NaN, which an array on disk can hold.
            "osi": np.array([form["osi"] for form in both_forms], float),
            "kept": np.array([form["kept"] for form in both_forms], float),
            "advantage": [form["decoding"] - form["decoding_random"] for form in both_forms],
        },
    }


def _decoding_changes(evaluation: Run, base: Run) -> list[float]:
    """How much more accurate the decoding is than in the base run, in each of the `CONDITIONS`."""
    keys = [f"decoding{condition.suffix}" for condition in CONDITIONS]
    return [evaluation[key] - base[key] for key in keys]


def _largest(runs: Sequence[Run], key: str) -> float:
    """The largest change in accuracy, over all seeds."""
    # Accuracies are multiples of one trial's share, and a tie must not hang on rounding.
    return round(max(run[key] for run in runs), _ACCURACY_DECIMALS)


def _in_both_forms(key: str) -> Callable[[Run], Any]:
    """How a criterion's table gets a pair of values from a run's details."""
    return lambda run: run["details"].get(key)


_WITHIN_ROUNDING = Criterion(
    "R1",
    "The highest change in decoding that the other form makes, in any seed, is no more than "
    "the highest that one unit in the last place (ulp) of the first weights makes.",
    lambda runs: _largest(runs, "form_difference") <= _largest(runs, "nudge_difference"),
    pooled=True,
    numbers={"Change by the form": "form_difference", "By one ulp": "nudge_difference"},
)
_SAME_VERDICTS = Criterion(
    "R2",
    f"Both forms give the column's three verdicts alike: on tuning (OSI from {MIN_OSI}), on "
    f"spikes kept (up to {MAX_SHARE_KEPT}), and on decoding (above random deletion). Each pair is "
    "for the state held per neuron, then per synapse.",
    lambda run: run["same_outcomes"],
    numbers={
        "OSI": _in_both_forms("osi"),
        "Share kept": _in_both_forms("kept"),
        "Accuracy above random": _in_both_forms("advantage"),
    },
)


def _answer(runs: Sequence[Run]) -> str:
    verdict = "No" if _WITHIN_ROUNDING.test(runs) else "In these seeds, yes"
    by_form = _largest(runs, "form_difference")
    by_nudge = _largest(runs, "nudge_difference")
    return (
        f"{verdict}. The other form changes decoding accuracy by up to {by_form:.3g}, and one "
        f"rounding by up to {by_nudge:.3g}. The column's verdicts are the same "
        f"{how_often(runs, _SAME_VERDICTS)}."
    )


def _figure(runs: Sequence[Run]) -> Figure:
    figure, axes = make_panels("abc", height=2.9, width_ratios=(4, 4, 3))
    largest = max(_largest(runs, "nudge_difference"), _largest(runs, "form_difference"))
    y_limit = 1.15 * max(largest, _MIN_PLOTTED_CHANGE)

    _plot_changes(axes["a"], runs, "nudge_changes", y_limit)
    _plot_changes(axes["b"], runs, "form_changes", y_limit)

    keys = {"One ulp": "nudge_difference", "Other form": "form_difference"}
    plot_seeds(axes["c"], runs, keys, colours=(GREEN, PINK))
    axes["c"].set(ylabel="Largest change in accuracy", ylim=(-0.03 * y_limit, y_limit))

    set_titles(axes, a="Weights one ulp higher", b="State held per synapse", c="Compared")
    return figure


def _plot_changes(ax: Axes, runs: Sequence[Run], key: str, y_limit: float) -> None:
    """Each seed's change in accuracy, in each of the `CONDITIONS`."""
    changes = {}
    for index, condition in enumerate(CONDITIONS):
        changes[condition.label] = [run[key][index] for run in runs]

    pc.plot.per_seed(changes, ax, colours=[condition.colour for condition in CONDITIONS])
    mark_level(ax, 0)
    ax.set(ylabel="Change in accuracy", ylim=(-y_limit, y_limit))


ROUNDING = Study(
    name="rounding",
    title="The rounding control",
    question="The rule's state can be held per neuron or per synapse. Do the two forms differ by "
    "more than one float32 rounding of the first weights does?",
    run=rounding_control,
    settings=COLUMN_IZHIKEVICH.settings,
    group=COLUMN_IZHIKEVICH.group,
    measures=(
        Measure("nudge_difference", "A seed's largest change in decoding, one ulp", "up to 0.069"),
        Measure("form_difference", "A seed's largest change in decoding, other form"),
    ),
    answer=_answer,
    criteria=(_WITHIN_ROUNDING, _SAME_VERDICTS),
    figure=_figure,
    caption="Decoding in the Izhikevich column, less that of the same seed's base run. Each dot is "
    "a seed, and each bar a mean. One ulp is one unit in the last place of a float32 number.",
    limits=(
        "Learning can amplify rounding into different spikes. If both changes are only rounding, "
        "either is about as likely to be the larger, so R1 can fail by chance.",
    ),
)
