"""The runs of some studies, with their answers, means and verdicts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pcdyn.studies.fingerprint import versions
from pcdyn.studies.formatting import format_seeds, glossary
from pcdyn.studies.measures import summarise_study
from pcdyn.studies.study import Run, Study, without_details
from pcdyn.studies.verdicts import judge_criterion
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
        criteria = [
            judge_criterion(study, criterion, self[study.name])
            for study in self.studies
            for criterion in study.criteria
        ]
        studies = [summarise_study(study, self[study.name]) for study in self.studies]
        all_text = str([studies, criteria])
        return {
            "runs": self._records(),
            "criteria": criteria,
            "studies": studies,
            "terms": glossary(all_text),
            "seeds": list(self.seeds),
            "seeds_text": format_seeds(self.seeds),
            "versions": dict(versions()),
        }

    def to_pandas(self) -> "pd.DataFrame":
        """A table with a row for each study and seed."""
        import pandas as pd

        return pd.DataFrame(self._records())

    def figures(self) -> "dict[str, Figure]":
        """The figure of each study that declares one, under the study's name."""
        from pcdyn.plot import styled

        figures = {}
        with styled():
            for study in self.studies:
                if study.figure is not None:
                    figures[study.name] = study.figure(self[study.name])
        return figures

    def __repr__(self) -> str:
        summary = self.to_dict()
        lines = [f"Means over {summary['seeds_text']}, with the seeds or their range in brackets"]

        for study in summary["studies"]:
            verdicts = [item for item in summary["criteria"] if item["study"] == study["name"]]
            lines.append("")
            lines.extend(_study_lines(study, verdicts))

        if summary["terms"]:
            lines.append("")
            lines.extend(f"{term}: {meaning}." for term, meaning in summary["terms"].items())
        return "\n".join(lines)

    def _records(self) -> list[dict[str, Any]]:
        """A flat record for each study and seed."""
        return [without_details(run) for study in self.studies for run in self[study.name]]


def _study_lines(study: dict[str, Any], verdicts: list[dict[str, Any]]) -> list[str]:
    """What is printed of an item of "studies" in `Results.to_dict`, and of its "criteria"."""
    if study["title"] == study["name"]:
        lines = [study["name"]]
    else:
        lines = [f"{study['name']}: {study['title']}"]

    for text in (study["question"], study["answer"]):
        if text:
            lines.append(f"  {text}")

    measures = [[measure["label"], measure["text"]] for measure in study["measures"]]
    lines.extend(_table_lines(measures))

    for verdict in verdicts:
        lines.append(f"  {verdict['name']} {verdict['text']}: {verdict['statement']}")
        lines.extend(_table_lines(verdict["table"]))
    return lines


def _table_lines(rows: list[list[str]]) -> list[str]:
    """A table with aligned columns, indented under its heading."""
    return [f"    {line}" for line in aligned(rows, gap=2).splitlines()]
