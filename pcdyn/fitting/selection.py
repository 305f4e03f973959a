"""Choosing among fitted models, by their evidence or by how they predict held-out data."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import InputError, unknown
from pcdyn.fitting.comparable import Rival, require_same_data, require_same_likelihood
from pcdyn.fitting.ranking import Selection
from pcdyn.fitting.result import Fit
from pcdyn.fitting.validation import validate

_HELD_OUT = ("conditions", "subjects")
_EXAMPLE = '{"massless": first_fit, "massive": second_fit}'


def compare_fits(
    fits: Mapping[str, Fit] | Mapping[str, Sequence[Fit]],
    *,
    held_out: Literal["conditions", "subjects"] | None = None,
) -> Selection:
    """Weigh models that were fitted to the same data.

    Each gets its posterior probability from `Fit.log_evidence`, at equal prior odds. With a fit for
    each subject, subjects may differ in their model, and the result says how frequent each model is
    (random-effects selection). A probability only ranks the models given, which may all be wrong.

    Example:
        ```python
        import numpy as np
        import pcdyn as pc

        ts = np.linspace(0, 10, 200)
        steps = [pc.Step(on=1.0, off=off) for off in (2.0, 4.0, 7.0)]
        truth = pc.Hierarchy(u=pc.Massive(mass=0.5, friction=0.6))
        noise = np.random.default_rng(0).normal(0, 0.05, (3, len(ts)))
        data = [
            {"u.state": pc.simulate(truth, step, ts=ts)["u.state"] + errors}
            for step, errors in zip(steps, noise)
        ]

        def fitted(layer, free):
            model = pc.Hierarchy(u=layer)
            return pc.fit(model, steps, ts, data, free=free, bounds={"*": (0.05, 5)})

        fits = {
            "massless": fitted(pc.Massless(), ["u.friction"]),
            "massive": fitted(pc.Massive(mass=1.0), ["u.mass", "u.friction"]),
        }
        selection = pc.compare_fits(fits, held_out="conditions")
        print(selection)
        ```

    Args:
        fits: For each model's name, its `Fit`, or a list with one for each subject.
        held_out: What to leave out in turn, to score each model by its R² there. This needs no
            priors. Where the evidence is missing or not comparable, the result says why.

            With "conditions", each fit is repeated without one condition, from its fitted values.
            The condition is then predicted with nothing adjusted, so no parameter may have a value
            that belongs to it alone.

            With "subjects", a subject takes the median of the others' estimates. Only its readouts,
            gains and offsets are solved again, by least squares.

    Raises:
        InputError: If the fits are to different data. Without `held_out`, also if one has no
            evidence, or if they differ in their low-pass cutoff, in the noise that was given, or in
            whether a spectrum was fitted.
    """
    if held_out is not None and not (isinstance(held_out, str) and held_out in _HELD_OUT):
        raise unknown("value of held_out", held_out, _HELD_OUT)
    rivals = _as_rivals(fits)
    by_subject = [dict(zip(rivals, own, strict=True)) for own in zip(*rivals.values(), strict=True)]
    for subject in by_subject:
        require_same_data(subject)

    try:
        evidence = _log_evidences(by_subject)
    except InputError as error:
        if held_out is None:
            raise
        evidence = str(error)
    validation = validate(rivals, held_out) if held_out else None
    is_group = not isinstance(next(iter(fits.values())), Fit)
    poor = [name for name, own in rivals.items() if any(x.estimate.set_aside for x in own)]
    return Selection(list(rivals), is_group, evidence, validation, poor)


def _as_rivals(fits: Any) -> dict[str, list[Rival]]:
    """For each model, its fit to each subject."""
    if not isinstance(fits, Mapping) or not all(isinstance(name, str) for name in fits):
        raise InputError(f"Give the fits by name, as in {_EXAMPLE}.")
    if len(fits) < 2:
        raise InputError(f"Give two or more models to compare, as in {_EXAMPLE}.")
    if all(isinstance(given, Fit) for given in fits.values()):
        return {name: [Rival.of(repr(name), given)] for name, given in fits.items()}

    for name, given in fits.items():
        members = given if isinstance(given, list | tuple) else [given]
        strangers = [type(member).__name__ for member in members if not isinstance(member, Fit)]
        if strangers or not members:
            raise InputError(
                f"{name!r} must be what pcdyn.fit returned, or a list of those with one for each "
                f"subject. It holds {f'a {strangers[0]}' if strangers else 'nothing'}."
            )
    counts = {name: "no list" if isinstance(x, Fit) else len(x) for name, x in fits.items()}
    if len(set(counts.values())) > 1:
        listing = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"Give every model a list with one fit for each subject: {listing}.")
    return {
        name: [Rival.of(f"{name!r} (subject {number})", fit) for number, fit in enumerate(given)]
        for name, given in fits.items()
    }


def _log_evidences(subjects: list[dict[str, Rival]]) -> Float[np.ndarray, "subjects models"]:
    for rivals in subjects:
        require_same_likelihood(rivals)
    return np.array([[_log_evidence(rival) for rival in own.values()] for own in subjects])


def _log_evidence(rival: Rival) -> float:
    try:
        log_evidence = rival.fit.log_evidence
    except InputError as error:
        raise InputError(f"{rival.label} has no evidence. {error}") from None
    if not np.isfinite(log_evidence):
        raise InputError(
            f"The log evidence of {rival.label} is {log_evidence}. Fit it from other values, or "
            "with narrower priors."
        )
    return log_evidence
