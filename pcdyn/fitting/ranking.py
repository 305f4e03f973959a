"""What `compare_fits` returns."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy import special

from pcdyn.core.printing import aligned
from pcdyn.fitting.random_effects import random_effects
from pcdyn.fitting.table import paragraph
from pcdyn.fitting.validation import Validation

if TYPE_CHECKING:
    import pandas as pd

_DECISIVE = 0.95  # The calibration measures how often a probability above this is wrong.


class Selection:
    """How some models compare. Print it for a table, and for what that means in words.

    Each dictionary is by the models' names. It is empty where it does not apply.

    Attributes:
        best: The name of the model that leads by the evidence, or else by held-out R². The lead may
            be slight.
        log_evidence: In a group, the sum over the subjects.
        probabilities: For a single subject, each model's posterior probability.
        frequencies: In a group, the expected share of the population that has each model.
        exceedance: In a group, the probability that a model is more frequent than any other.
        protected_exceedance: The same, allowing that all may be equally frequent. Report this one.
        omnibus_risk: The probability that they are, or NaN if there is no group.
        held_out_r2: The share of the held-out data's variance, about each condition's mean, that a
            model predicts. It is the mean over the signals and the subjects.
        baseline_r2: The same for the average of the other conditions, or of the other subjects. The
            latter gets a gain and an offset in each channel if the first model has a readout, a
            gain or an offset. It is NaN if the times or the channels differ.
    """

    def __init__(
        self,
        names: list[str],
        is_group: bool,
        evidence: Float[np.ndarray, "subjects models"] | str,
        validation: Validation | None,
        poor: list[str],
    ) -> None:
        """`evidence` holds its logarithms, or says why there are none.

        The `poor` models describe the data much less well under fitted noise than they could.
        """
        self._poor = poor
        self._names = names
        self._is_group = is_group
        self._validation = validation
        self._why_no_evidence = evidence if isinstance(evidence, str) else None
        self._posteriors = np.zeros((0, len(names)))

        self.log_evidence: dict[str, float] = {}
        self.probabilities: dict[str, float] = {}
        self.frequencies: dict[str, float] = {}
        self.exceedance: dict[str, float] = {}
        self.protected_exceedance: dict[str, float] = {}
        self.omnibus_risk: float = np.nan
        if not isinstance(evidence, str):
            self._weigh(evidence)

        scores = validation.models if validation else {}
        self.held_out_r2: dict[str, float] = {name: x.overall for name, x in scores.items()}
        self.baseline_r2: float = validation.baseline.overall if validation else np.nan
        self.best: str = _leader(self.frequencies or self.probabilities or self.held_out_r2)

    @property
    def subjects(self) -> "pd.DataFrame":
        """A row for each subject's posterior over the models, given the group's frequencies."""
        import pandas as pd

        table = pd.DataFrame(self._posteriors, columns=pd.Index(self._names))
        return table.rename_axis("subject")

    @property
    def folds(self) -> "pd.DataFrame":
        """A row for each condition of each subject, with each model's held-out R² there."""
        import pandas as pd

        if self._validation is None:
            return pd.DataFrame(columns=pd.Index(self._names))
        index = pd.MultiIndex.from_tuples(self._validation.folds, names=["subject", "condition"])
        columns = {name: score.folds for name, score in self._validation.models.items()}
        table = pd.DataFrame(columns, index=index)
        return table if self._is_group else table.droplevel("subject")

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each model, and a column for each score that applies."""
        import pandas as pd

        columns = {
            "log_evidence": self.log_evidence,
            "probability": self.probabilities,
            "frequency": self.frequencies,
            "exceedance": self.exceedance,
            "protected_exceedance": self.protected_exceedance,
            "held_out_r2": self.held_out_r2,
            "baseline_r2": dict.fromkeys(self.held_out_r2, self.baseline_r2),
        }
        table = pd.DataFrame({name: scores for name, scores in columns.items() if scores})
        return table.rename_axis("model")

    def __repr__(self) -> str:
        notes = [self._evidence_in_words(), self._prediction_in_words()]
        if self._poor and self.log_evidence:
            notes.append(
                f"For {' and '.join(self._poor)}, the noise model takes much of the data for slow "
                "noise, so the evidence rests on finer detail. Compare R² and the residuals too."
            )
        return "\n\n".join([self._table(), *(paragraph(note) for note in notes if note)])

    def _weigh(self, log_evidences: Float[np.ndarray, "subjects models"]) -> None:
        self.log_evidence = self._by_name(log_evidences.sum(axis=0))
        if not self._is_group:
            self._posteriors = special.softmax(log_evidences, axis=1)
            self.probabilities = self._by_name(self._posteriors[0])
            return
        group = random_effects(log_evidences)
        self._posteriors = group.subjects
        self.frequencies = self._by_name(group.frequencies)
        self.exceedance = self._by_name(group.exceedance)
        self.protected_exceedance = self._by_name(group.protected_exceedance)
        self.omnibus_risk = group.omnibus_risk

    def _by_name(self, scores: Float[np.ndarray, " models"]) -> dict[str, float]:
        return dict(zip(self._names, scores.tolist(), strict=True))

    def _table(self) -> str:
        # In a group, one outlier can decide the summed evidence, so the table leaves it out.
        columns = {
            "log evidence": ({} if self._is_group else self.log_evidence, ".2f"),
            "probability": (self.probabilities, ".3f"),
            "frequency": (self.frequencies, ".3f"),
            "exceedance": (self.exceedance, ".3f"),
            "protected exceedance": (self.protected_exceedance, ".3f"),
            "held-out R²": (self.held_out_r2, ".4f"),
        }
        shown = {title: column for title, column in columns.items() if column[0]}
        rows = [["", *shown]]
        for name in self._names:
            rows.append([name, *(format(scores[name], style) for scores, style in shown.values())])
        if np.isfinite(self.baseline_r2):
            blanks = [""] * (len(shown) - 1)
            rows.append(["(the others' average)", *blanks, f"{self.baseline_r2:.4f}"])
        return aligned(rows, left=1)

    def _evidence_in_words(self) -> str:
        if self._why_no_evidence is not None:
            return f"The models are not weighed by their evidence: {self._why_no_evidence}"
        best = self.best
        if not self._is_group:
            probability = _probability_in_words(self.probabilities[best])
            if self.probabilities[best] > _DECISIVE:
                return f"Of these models, the data favour {best}, with a probability {probability}."
            return f"The data do not decide. {best} leads, with a probability {probability}."

        count = len(self._posteriors)
        leads = np.sum(self._posteriors.argmax(axis=1) == self._names.index(best))
        protected = self.protected_exceedance[best]
        verdict = f"Of these models, {best} is the most frequent in the population."
        if protected <= _DECISIVE:
            verdict = "The group does not show which model is the most frequent."
        return (
            f"{verdict} {best} is the most probable in {leads} of {count} subjects, and has a "
            f"protected exceedance probability {_probability_in_words(protected)}."
        )

    def _prediction_in_words(self) -> str:
        if self._validation is None:
            return ""
        held_out = self._validation.held_out
        best = _leader(self.held_out_r2)
        sentences = [f"On held-out {held_out}, {best} predicts best."]
        if self.held_out_r2[best] <= 0:
            sentences.append("But no model predicts better than a flat line at the data's mean.")
        if np.isnan(self.baseline_r2):
            sentences.append(
                f"The {held_out} differ in their times or channels, so the average of the others "
                "gives no baseline."
            )
        elif self.held_out_r2[best] <= self.baseline_r2:
            sentences.append(f"No model beats reusing the average of the other {held_out}.")
        for name, count in self._validation.unconverged.items():
            if count:
                sentences.append(f"{count} of the refits of {name} did not converge.")
        return " ".join(sentences)


def _leader(scores: dict[str, float]) -> str:
    return max(scores, key=scores.__getitem__)


def _probability_in_words(probability: float) -> str:
    """Rounding must not turn it into certainty."""
    return "above 0.999" if probability > 0.999 else f"of {probability:.3f}"
