"""The runs of some studies, with their answers, means and verdicts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcdyn.studies.fingerprint import versions
from pcdyn.studies.study import Run, Study
from pcdyn.studies.summaries import description, verdict
from pcdyn.studies.wording import named_seeds, terms_in
from pcdyn.support import aligned, unknown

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
        """The content of results.json: runs, criteria, studies, terms, seeds and versions."""
        criteria = [verdict(s, x, self[s.name]) for s in self.studies for x in s.criteria]
        studies = [description(study, self[study.name]) for study in self.studies]
        return {
            "runs": self._records(),
            "criteria": criteria,
            "studies": studies,
            "terms": terms_in(str([studies, criteria])),
            "seeds": list(self.seeds),
            "seeds_text": named_seeds(self.seeds),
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
        summary = self.to_dict()
        lines = [f"Means over {summary['seeds_text']}, with the seeds or their range in brackets"]
        for study in summary["studies"]:
            lines += ["", ": ".join(dict.fromkeys([study["name"], study["title"]]))]
            lines += [f"  {study[key]}" for key in ("question", "answer") if study[key]]
            lines += _indented([[x["label"], x["text"]] for x in study["measures"]])
            for claim in (x for x in summary["criteria"] if x["study"] == study["name"]):
                lines.append(f"  {claim['name']} {claim['text']}: {claim['statement']}")
                lines += _indented(claim["table"])
        if terms := [f"{term}: {meaning}." for term, meaning in summary["terms"].items()]:
            lines += ["", *terms]
        return "\n".join(lines)

    def _records(self) -> list[dict[str, Any]]:
        runs = (run for study in self.studies for run in self[study.name])
        return [{key: value for key, value in run.items() if key != "details"} for run in runs]


def _indented(rows: list[list[str]]) -> list[str]:
    return [f"    {line}" for line in aligned(rows, gap=2).splitlines()]
