"""The findings of an analysis in plain words."""

from collections.abc import Mapping

import pcdyn as pc
from pcdyn.evoked.candidates import BUMPS, NOTHING
from pcdyn.evoked.description import Interval
from pcdyn.evoked.held_out import HeldOut
from pcdyn.evoked.subject import Subject

Ratios = Mapping[str, Mapping[str, Interval]]

DECISIVE = 0.95
"""The calibration measures how often a chance above this is wrong."""
_POOR_R2 = 0.75  # As in the comparison of a step response.

_SAME_R2 = 0.01  # A smaller lead does not show in two digits.

_DIFFERENCES = {
    "input": "the size of the input",
    "precision": "the precision of the first error",
    "friction": "the friction of the first layer",
}
_MEANINGS = {
    "input": "In the model, the brain gets an error of another size, and weighs it alike.",
    "precision": "In the model, the brain gets the same input, and weighs its error differently.",
    "friction": "In the model, the brain gets the same input, and follows it at a different pace.",
}


def chances(selection: "pc.Selection") -> dict[str, float]:
    """In a group the protected exceedance probabilities, and otherwise the posterior ones."""
    return selection.protected_exceedance or selection.probabilities


def is_described(models: "pc.Selection", grand_mean: Subject) -> bool:
    """Whether a hierarchy leads and fits well. If not, what differs in it means little."""
    return models.best != BUMPS and grand_mean.models[models.best].r2 >= _POOR_R2


def headline(models: "pc.Selection", differs: "pc.Selection | None", grand_mean: Subject) -> str:
    """A sentence for the models, and one for what differs."""
    if models.best == BUMPS:
        return "The data do not support any of the hierarchies."
    if not is_described(models, grand_mean):
        return "Even the most probable model describes these responses poorly."
    first = "The data do not decide among the models."
    if _is_decisive(models) and models.best == "massless":
        # It has the fewest parameters, so in noise it also wins when another model is true.
        first = "The data show no need for mass or delays, and do not rule them out."
    elif _is_decisive(models):
        first = f"The {models.best} hierarchy describes the responses best."
    if differs is None:
        return first
    if not _is_decisive(differs):
        return f"{first} What differs between the conditions remains open."
    if differs.best == NOTHING:
        return f"{first} No one parameter is shown to differ between the conditions."
    return f"{first} The conditions differ in {_DIFFERENCES[differs.best]}."


def of_models(models: "pc.Selection", leaders: list[str], grand_mean: Subject) -> str:
    """Which model leads, by how much, and how well it describes the average.

    `leaders` has the model with the most evidence in each subject.
    """
    best = models.best
    r2 = grand_mean.models[best].r2
    data = "the grand mean" if models.protected_exceedance else "the data"
    sentences = [
        _lead("the models", models, leaders),
        f"It explains {r2:.1%} of the variance of {data}.",
    ]
    if r2 < _POOR_R2:
        sentences.append("That is a poor fit: the data are noisy, or hold what no model has.")
    if best == BUMPS:
        sentences.append(
            "Bumps have no dynamics, so the hierarchies' estimates and differences only describe "
            "the curves."
        )
    return " ".join(sentences)


def of_differences(
    differs: "pc.Selection", leaders: list[str], ratios: Ratios, reference: str, has_meaning: bool
) -> str:
    """What leads as the one thing that differs, and how large the difference then is."""
    best = differs.best
    sentences = [_lead("what may differ", differs, leaders)]
    if best == NOTHING:
        sentences.append(
            "The responses may still differ: by too little to show in one subject, or in a way "
            "that none of these parameters gives."
        )
        return " ".join(sentences)

    sizes = ", and ".join(f"{ratio} in “{name}”" for name, ratio in ratios[best].items())
    sentences.append(f"If {_DIFFERENCES[best]} is 1 in “{reference}”, it is then {sizes}.")
    if _is_decisive(differs) and has_meaning:
        sentences.append(_MEANINGS[best])
    return " ".join(sentences)


def of_held_out(held_out: HeldOut) -> str:
    """Whether any model predicts better than the average that it was fitted to."""
    best = max(held_out.models, key=held_out.models.__getitem__)
    r2 = held_out.models[best]
    opening = f"Fitted to half of the {held_out.kind},"
    baseline = f"reusing the training average, which gives {held_out.baseline:.2f}."
    if r2 <= 0:
        return (
            f"{opening} no model predicts the other half better than a flat line. The best R² is "
            f"{r2:.2f}, beside {baseline}"
        )
    verdict = "no better than"
    if r2 > held_out.baseline:
        verdict = "better than" if r2 > held_out.baseline + _SAME_R2 else "about as good as"
    return (
        f"{opening} “{best}” predicts the other half best, with an R² of {r2:.2f}. That is "
        f"{verdict} {baseline}"
    )


def _is_decisive(selection: "pc.Selection") -> bool:
    return chances(selection)[selection.best] > DECISIVE


def _lead(rivals: str, selection: "pc.Selection", leaders: list[str]) -> str:
    best = selection.best
    chance = chances(selection)[best]
    size = "above 0.999" if chance > 0.999 else f"of {chance:.3f}"  # Rounding must not make it 1.
    verdict = "" if _is_decisive(selection) else f" It takes {DECISIVE} to decide."
    if not selection.protected_exceedance:
        return f"Of {rivals}, “{best}” leads, with a probability {size}.{verdict}"
    return (
        f"Of {rivals}, “{best}” leads. It has the most evidence in {leaders.count(best)} of "
        f"{len(leaders)} subjects, and a protected exceedance probability {size}.{verdict}"
    )
