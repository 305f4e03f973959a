"""Whether the form in which the rule holds its state matters more than rounding does."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.plot import BLUE, GREEN, GREY, ORANGE, PINK
from pcdyn.studies import Criterion, Measure, Run, Study
from pcdyn.studies.protocols.answers import how_often
from pcdyn.studies.protocols.column_protocol import experiment
from pcdyn.studies.protocols.columns import COLUMN_IZHIKEVICH, CONDITIONS, CRITERIA, MIN_OSI
from pcdyn.studies.protocols.figures import dots, entitle, mark_level, panels


class PerSynapsePCL(pc.AbstractRule):
    """The PCL rule with all its state in the synapses, which decay it when a spike visits them."""

    tau: Float[Array, ""] = pc.parameter(above=0)
    w_max: Float[Array, ""] = pc.parameter(above=0)
    rate: Float[Array, ""] = pc.parameter(at_least=0)

    variables: ClassVar = ("potentiation", "depression", "post", "visited")

    def on_pre(self, synapse: pc.Synapse) -> dict[str, ArrayLike]:
        decay = jnp.exp((synapse.visited - synapse.time) / self.tau)
        return {
            "potentiation": synapse.potentiation * decay + synapse.count,
            "depression": synapse.depression + synapse.count * synapse.post * decay,
            "post": synapse.post * decay,
            "visited": synapse.time,
        }

    def on_post(self, synapse: pc.Synapse) -> dict[str, ArrayLike]:
        potentiation = synapse.potentiation * jnp.exp((synapse.visited - synapse.time) / self.tau)
        w = synapse.weight
        return {
            "change": self.rate * ((self.w_max - w) * potentiation - w * synapse.depression),
            "potentiation": 0.0,
            "depression": 0.0,
            "post": 1.0,
            "visited": synapse.time,
        }


def rounding_control(seed: int, **settings: Any) -> Run:
    """Train the column twice more: from weights one ulp higher, and with the other form."""
    shared = experiment(seed, **settings)
    higher = {
        path: np.nextafter(np.asarray(weight), np.inf)
        for path, weight in pc.parameters(shared.untrained).items()
        if path.endswith(".weight")
    }
    base = shared.outcome
    nudged = shared.evaluate(shared.train(pc.replace(shared.untrained, higher)))
    other = shared.evaluate(shared.train(shared.column(rule=PerSynapsePCL)))
    keys = [f"decoding{end}" for end in CONDITIONS.values()]
    nudge, form = ([run[key] - base[key] for key in keys] for run in (nudged, other))
    return {
        "nudge_difference": np.abs(nudge).max(),
        "form_difference": np.abs(form).max(),
        "nudge_changes": nudge,
        "form_changes": form,
        "same_outcomes": all(claim.test(base) == claim.test(other) for claim in CRITERIA),
        "details": {
            "osi": np.array([base["osi"], other["osi"]], float),
            "kept": np.array([base["kept"], other["kept"]], float),
            "advantage": [run["decoding"] - run["decoding_random"] for run in (base, other)],
        },
    }


def _largest(runs: Sequence[Run], key: str) -> float:
    # Accuracies are multiples of one trial's share, and a tie must not hang on rounding.
    return round(max(run[key] for run in runs), 9)


def _figure(runs: Sequence[Run]) -> Figure:
    figure, axes = panels("abc", 2.9, width_ratios=(4, 4, 3))
    for letter, key in {"a": "nudge_changes", "b": "form_changes"}.items():
        changes = {label: [run[key][i] for run in runs] for i, label in enumerate(CONDITIONS)}
        pc.plot.per_seed(changes, axes[letter], colours=(BLUE, ORANGE, GREY))
        mark_level(axes[letter], 0, "")
    limit = 1.15 * max(_largest(runs, "nudge_difference"), _largest(runs, "form_difference"), 0.01)
    for letter in "ab":
        axes[letter].set(ylabel="Change in accuracy", ylim=(-limit, limit))
    largest = {"One ulp": "nudge_difference", "Other form": "form_difference"}
    dots(axes["c"], runs, largest, GREEN, PINK)
    axes["c"].set(ylabel="Largest change in accuracy", ylim=(-0.03 * limit, limit))
    entitle(axes, "Weights one ulp higher", "State held per synapse", "Compared")
    return figure


def _in_both_forms(key: str) -> Callable[[Run], Any]:
    return lambda run: run["details"].get(key)


_CRITERIA = (
    Criterion(
        "R1",
        "The highest change in decoding that the other form makes, in any seed, is no more than "
        "the highest that one unit in the last place (ulp) of the first weights makes.",
        lambda runs: _largest(runs, "form_difference") <= _largest(runs, "nudge_difference"),
        pooled=True,
        numbers={"Change by the form": "form_difference", "By one ulp": "nudge_difference"},
    ),
    Criterion(
        "R2",
        f"Both forms give the column's three verdicts alike: on tuning (OSI from {MIN_OSI}), on "
        "spikes kept (up to 0.9), and on decoding (above random deletion). Each pair is for the "
        "state held per neuron, then per synapse.",
        lambda run: run["same_outcomes"],
        numbers={
            "OSI": _in_both_forms("osi"),
            "Share kept": _in_both_forms("kept"),
            "Accuracy above random": _in_both_forms("advantage"),
        },
    ),
)


def _answer(runs: Sequence[Run]) -> str:
    no_further, alike = _CRITERIA
    return (
        f"{'No' if no_further.test(runs) else 'In these seeds, yes'}. The other form changes "
        f"decoding accuracy by up to {_largest(runs, 'form_difference'):.3g}, and one rounding by "
        f"up to {_largest(runs, 'nudge_difference'):.3g}. The column's verdicts are the same "
        f"{how_often(runs, alike)}."
    )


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
    criteria=_CRITERIA,
    figure=_figure,
    caption="Decoding in the Izhikevich column, less that of the same seed's base run. Each dot is "
    "a seed, and each bar a mean. One ulp is one unit in the last place of a float32 number.",
    limits=(
        "Learning can amplify rounding into different spikes. If both changes are only rounding, "
        "either is about as likely to be the larger, so R1 can fail by chance.",
    ),
)
