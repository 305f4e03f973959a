"""The runs of some studies, with their means, intervals and verdicts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import stdtrit

from pcdyn.studies.fingerprint import versions
from pcdyn.studies.study import Criterion, Measure, Run, Study
from pcdyn.support import plain, unknown

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Results:
    """What `studies.run` returns. Index it by a study's name for that study's runs.

    Attributes:
        studies: The studies that ran.
        seeds: The seeds, in the order of each study's runs.
        runs: Each study's runs, under its name.
        reused: How many runs were read from the folder.
    """

    studies: tuple[Study, ...]
    seeds: tuple[int, ...]
    runs: dict[str, list[Run]]
    reused: int = 0

    def __getitem__(self, name: str) -> list[Run]:
        if name not in self.runs:
            raise unknown("study", name, self.runs)
        return self.runs[name]

    def to_dict(self) -> dict[str, Any]:
        """The content of results.json: runs, criteria, studies, seeds and versions."""
        return {
            "runs": self._records(),
            "criteria": [
                _verdict(study, criterion, self[study.name])
                for study in self.studies
                for criterion in study.criteria
            ],
            "studies": [_description(study, self[study.name]) for study in self.studies],
            "seeds": list(self.seeds),
            "versions": dict(versions()),
        }

    def to_pandas(self) -> "pd.DataFrame":
        """A table with a row for each study and seed."""
        import pandas as pd

        return pd.DataFrame(self._records())

    def figures(self) -> "dict[str, Figure]":
        """The figure of each study that declares one, under the study's name."""
        from pcdyn.plot import styled

        with styled():
            return {s.name: s.figure(self[s.name]) for s in self.studies if s.figure is not None}

    def __repr__(self) -> str:
        summary, lines = self.to_dict(), []
        for study in summary["studies"]:
            lines.append(study["name"])
            width = max((len(measure["label"]) for measure in study["measures"]), default=0)
            lines += [f"  {m['label']:{width}}  {m['text']}" for m in study["measures"]]
            lines += [
                f"  {c['name']} {c['text']}: {c['statement']}"
                for c in summary["criteria"]
                if c["study"] == study["name"]
            ]
        return "\n".join(lines)

    def _records(self) -> list[dict[str, Any]]:
        runs = (run for study in self.studies for run in self[study.name])
        return [{key: value for key, value in run.items() if key != "details"} for run in runs]


def _description(study: Study, runs: Sequence[Run]) -> dict[str, Any]:
    measures = study.measures or [
        Measure(key, key)
        for key in runs[0]
        if key != "seed" and all(isinstance(run.get(key, ""), int | float | None) for run in runs)
    ]
    return {
        "name": study.name,
        "title": study.title or study.name,
        "question": study.question,
        "settings": json.loads(json.dumps(plain(study.settings), default=repr)),
        "precision": "float64" if study.x64 else "float32",
        "measures": [_estimate(measure, runs) for measure in measures],
        "caption": study.caption,
        "limits": list(study.limits),
    }


def _estimate(measure: Measure, runs: Sequence[Run]) -> dict[str, Any]:
    """The mean over the seeds that have a value, with Student's 95 % interval."""
    values = np.array([value for value in measure.values(runs) if value is not None], dtype=float)
    count, mean, sd, interval, text = len(values), None, None, None, "none"
    if count:
        mean = float(values.mean())
        text = f"{mean:,.0f}" if abs(mean) >= 1e4 else f"{mean:.5g}"
    if count > 1:
        sd = float(values.std(ddof=1)) if np.ptp(values) else 0.0
        half = float(stdtrit(count - 1, 0.975) * sd / np.sqrt(count))
        interval = [float(values.mean() - half), float(values.mean() + half)]
        if half:
            # Enough digits to show the interval's half-width to two.
            places = max(0, 1 - int(np.floor(np.log10(half))))
            style = f",.{places}f" if places <= 6 else ".3g"
            text = f"{mean:{style}} [{interval[0]:{style}}, {interval[1]:{style}}]"
    if 0 < count < len(runs):
        text += f" ({count} of {len(runs)} seeds)"
    estimate = {"mean": mean, "sd": sd, "interval": interval, "seeds": count, "text": text}
    return vars(measure) | estimate


def _verdict(study: Study, criterion: Criterion, runs: Sequence[Run]) -> dict[str, Any]:
    if criterion.pooled:
        failing, passed, where = None, bool(criterion.test(runs)), "seeds pooled"
    else:
        failing = [run["seed"] for run in runs if not criterion.test(run)]
        passed, where = not failing, f"holds in {len(runs) - len(failing)} of {len(runs)}"
    return {
        "study": study.name,
        "name": criterion.name,
        "statement": criterion.statement,
        "passed": passed,
        "failing_seeds": failing,
        "published": criterion.published,
        "text": f"{'passes' if passed else 'fails'} ({where})",
    }
