"""What `fit_evoked` returns."""

import textwrap
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

import pcdyn as pc
from pcdyn.evoked import answer
from pcdyn.evoked.candidates import NOTHING
from pcdyn.evoked.description import Description, Interval
from pcdyn.evoked.held_out import HeldOut
from pcdyn.evoked.subject import Subject
from pcdyn.support import aligned, plain

if TYPE_CHECKING:
    import pandas as pd

_TEXT_WIDTH = 90


class EvokedAnalysis:
    """The models of some evoked responses, and how they compare. Print it for the answer.

    Attributes:
        subjects: By name, each subject's `models` and `differs`. Those hold a description by name,
            with its `r2`, `log_evidence`, `predictions` and `fit`, which is a `Fit`.
        grand_mean: The same for their average. With one subject, it is that subject.
        left_out: By name, why any subject was left out.
        models: The `Selection` among the models. In a group, it is by random effects.
        differs: The same among the differences between conditions. With one condition it is None.
        held_out: Its `kind` says what was held out. Its `models` and its `baseline` are the R²
            there. It is None if nothing could be held out.
    """

    def __init__(
        self,
        subjects: dict[str, Subject],
        grand_mean: Subject,
        left_out: dict[str, str],
        held_out: HeldOut | None,
    ) -> None:
        self.subjects = subjects
        self.grand_mean = grand_mean
        self.left_out = left_out
        self.held_out = held_out
        self.models: pc.Selection = self._selection(lambda subject: subject.models)
        self.differs: pc.Selection | None = None
        if grand_mean.differs:
            self.differs = self._selection(lambda subject: subject.differs)

    @property
    def is_group(self) -> bool:
        """Whether several subjects were fitted."""
        return len(self.subjects) > 1

    @property
    def conditions(self) -> list[str]:
        """Their names. The first is the one that `ratios` refer to."""
        return list(self.grand_mean.data.conditions)

    @property
    def ratios(self) -> dict[str, dict[str, Interval]]:
        """If one thing alone differs, its value in each later condition over that in the first.

        In a group this is the geometric mean, whose interval covers the variation between subjects.
        """
        found = {}
        for name in self.grand_mean.differs:
            if name != NOTHING:
                each = [subject.differs[name].ratios(name) for subject in self.subjects.values()]
                found[name] = {key: _pooled([own[key] for own in each]) for key in each[0]}
        return found

    @property
    def headline(self) -> str:
        """The answer, in a sentence for the models and one for the conditions."""
        return answer.headline(self.models, self.differs, self.grand_mean)

    @property
    def findings(self) -> list[str]:
        """What the answer rests on, in a paragraph for each part."""
        leaders = [subject.best for subject in self.subjects.values()]
        paragraphs = [answer.of_models(self.models, leaders, self.grand_mean)]
        if self.differs is not None:
            leaders = [subject.best_difference for subject in self.subjects.values()]
            first = self.conditions[0]
            has_meaning = answer.is_described(self.models, self.grand_mean)
            paragraphs.append(
                answer.of_differences(self.differs, leaders, self.ratios, first, has_meaning)
            )
        if self.held_out is not None:
            paragraphs.append(answer.of_held_out(self.held_out))
        paragraphs += [f"{name} is left out, since {why}." for name, why in self.left_out.items()]
        return paragraphs

    def model_table(self) -> list[list[str]]:
        """Rows of text, of which the first names the columns."""
        rows = [["model", self._chance_title, "R² of the mean" if self.is_group else "R²"]]
        for name, chance in answer.chances(self.models).items():
            rows.append([name, f"{chance:.3f}", f"{self.grand_mean.models[name].r2:.3f}"])
        if self.held_out is not None:
            rows[0].append("held-out R²")
            for row in rows[1:]:
                row.append(f"{self.held_out.models[row[0]]:.3f}")
            rows.append(["(the training average)", "", "", f"{self.held_out.baseline:.3f}"])
        return rows

    def difference_table(self) -> list[list[str]]:
        """The same for what differs. It is empty if there is one condition."""
        if self.differs is None:
            return []
        reference, *others = self.conditions
        ratios = self.ratios
        rows = [["what differs", self._chance_title, *(f"{x} / {reference}" for x in others)]]
        for name, chance in answer.chances(self.differs).items():
            cells = [str(ratios[name][other]) if name in ratios else "" for other in others]
            rows.append([name, f"{chance:.3f}", *cells])
        return rows

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each estimate of each model in each subject, with its interval."""
        import pandas as pd

        tables = {
            (subject_name, model_name): description.fit.to_pandas()
            for subject_name, subject in self.subjects.items()
            for model_name, description in subject.models.items()
        }
        return pd.concat(tables).rename_axis(["subject", "model", "parameter"])

    def to_dict(self) -> dict[str, Any]:
        """The results as plain values, under the keys of the JSON of `pcdyn evoked`."""
        data = self.grand_mean.data
        results = {
            "answer": self.headline,
            "conditions": self.conditions,
            "channels": data.channels,
            "response_unit": data.unit,
            "grand_mean": self.grand_mean.to_dict(),
            "groups": {name: subject.to_dict() for name, subject in self.subjects.items()},
            "pooled": self._pooled_dict() if self.is_group else None,
            "held_out": None if self.held_out is None else self.held_out._asdict(),
            "left_out": self.left_out,
        }
        return plain(results if self.is_group else results | results["grand_mean"])

    def __repr__(self) -> str:
        headline, *findings = (
            textwrap.fill(x, _TEXT_WIDTH) for x in [self.headline, *self.findings]
        )
        tables = filter(None, [self.model_table(), self.difference_table()])
        return "\n\n".join([headline, *(aligned(rows, left=1) for rows in tables), *findings])

    @property
    def _chance_title(self) -> str:
        return "protected exceedance" if self.is_group else "probability"

    def _selection(self, fits_of: Callable[[Subject], Mapping[str, Description]]) -> "pc.Selection":
        each = [fits_of(subject) for subject in self.subjects.values()]
        if not self.is_group:
            return pc.compare_fits({name: one.fit for name, one in each[0].items()})
        return pc.compare_fits({name: [own[name].fit for own in each] for name in each[0]})

    def _pooled_dict(self) -> dict[str, Any]:
        ratios = {
            name: {condition: ratio._asdict() for condition, ratio in own.items()}
            for name, own in self.ratios.items()
        }
        return {
            "models": self.models.protected_exceedance,
            "differs": None if self.differs is None else self.differs.protected_exceedance,
            "ratios": ratios or None,
        }


def _pooled(ratios: list[Interval]) -> Interval:
    """The geometric mean, with Student's interval. A lone subject keeps its own."""
    if len(ratios) == 1:
        return ratios[0]
    logs = np.log([ratio.estimate for ratio in ratios])
    half = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return Interval.from_log(logs.mean(), half)
