"""What the results of one recording and of many share: a verdict, and how it is shown."""

import abc
from dataclasses import dataclass
from typing import Any

from pcdyn.core.printing import aligned
from pcdyn.fitting.table import paragraph
from pcdyn.inertia.evidence import Evidence
from pcdyn.inertia.thresholds import DETECTED, EXCLUDED, POOR, VISIBLE
from pcdyn.inertia.verdict import HEADLINES, Verdict

REPORTED_MODELS = "massive", "massless", "delayed"
"""The models with keys of their own in `to_dict`, in order. The others go under "rivals"."""

# The power of time in each quantity's unit, as it is written. Other quantities show no unit.
_TIME_POWERS = {"mass": "²", "friction": "", "loop_delay": "", "delay": "", "error_time": ""}
_MEANING_OF_DEEPER = (
    '"Deeper" means more stages without mass than were fitted. These data rule out neither those '
    "nor mass, so the mass below is no evidence of inertia, however narrow its interval."
)


@dataclass(frozen=True, repr=False)
class Judgement(abc.ABC):
    """A verdict, with the evidence for it."""

    evidence: Evidence

    @property
    def verdict(self) -> Verdict:
        """What the data show.

        It is "massive", "massive-or-delayed", "massive-or-deeper", "delayed", "massless" or
        "undecided". Only the first two say that the response rings.
        """
        verdict, _ = self._judge()
        return verdict

    @property
    def loop_remains(self) -> bool:
        """Whether mass explains the response without beating the loop."""
        return self.verdict.startswith("massive") and not self.evidence.beats("massive", "delayed")

    @property
    def poor_fit(self) -> bool:
        """Whether no model describes the response."""
        return self.evidence.poor_fit

    @property
    def headline(self) -> str:
        """The verdict as a sentence."""
        claim = HEADLINES[self.verdict]
        if not self.poor_fit:
            return f"{claim}."
        link = "and" if self.verdict == "undecided" else "but"
        return f"{claim}, {link} no model fits it well."

    @property
    def reason(self) -> str:
        """What was ruled out, or what stands in the way."""
        # An interval is slow to work out, and only this verdict's reason depends on it.
        is_overdamped = self.verdict == "massive-or-deeper" and self._damping_interval()[0] > 1
        _, reason = self._judge(is_overdamped)
        return reason

    @property
    def notes(self) -> list[str]:
        """What else could explain this result."""
        return self.evidence.notes()

    @property
    def thresholds(self) -> dict[str, float]:
        """What the verdict and `poor_fit` hold the evidence against."""
        return {
            "significant": self.evidence.significant_above,
            "ringing": self.evidence.ringing_above,
            "resolved": self.evidence.resolved_above,
            "visible": VISIBLE,
            "excluded": EXCLUDED,
            "poor": POOR,
            "detected": DETECTED,
        }

    @abc.abstractmethod
    def table(self, time_unit: str = "") -> list[list[str]]:
        """The estimates as rows of text, under a header row."""

    def to_dict(self) -> dict[str, Any]:
        """The result without its curves, under the keys of the JSON of `pcdyn fit`."""
        return {
            "verdict": self.verdict,
            "poor_fit": self.poor_fit,
            "loop_remains": self.loop_remains,
            "headline": self.headline,
            "reason": self.reason,
            "notes": self.notes,
            "evidence": self.evidence.to_dict(),
        }

    def summary(self, time_unit: str = "") -> str:
        """The verdict, the table and the notes, as text."""
        caveat = ", but a poor fit" if self.poor_fit else ""
        opening = [f"Verdict: {self.verdict}{caveat}. {self.reason}"]
        if self.verdict == "massive-or-deeper":
            # The verdict says that the massive model wins, and the table gives its mass. A reader
            # who stopped there would take that for a finding, so the caveat goes between them.
            opening.append(f"{self.headline} {_MEANING_OF_DEEPER}")

        blocks = [paragraph(text) for text in opening]
        blocks += [aligned(rows) for rows in self._summary_tables(time_unit)]
        blocks += [paragraph(note) for note in self.notes]
        return "\n\n".join(blocks)

    def __repr__(self) -> str:
        return self.summary()

    def _judge(self, is_overdamped: bool = False) -> tuple[Verdict, str]:
        """The verdict and its reason. A subclass may overrule the evidence here."""
        return self.evidence.judge(is_overdamped)

    def _summary_tables(self, time_unit: str) -> list[list[list[str]]]:
        """The tables that `summary` shows, in order."""
        return [self.table(time_unit)]

    @abc.abstractmethod
    def _damping_interval(self) -> tuple[float, float]:
        """The interval of the massive model's ζ, as the table gives it."""


def labelled(quantity: str, time_unit: str) -> str:
    """A quantity's name for a table, with its unit."""
    # A user's rival names its quantities by path, such as "u1.error_time". Those stay as typed.
    is_path = "." in quantity
    name = quantity if is_path else quantity.replace("_", " ")

    field = quantity.split(".")[-1]
    if time_unit and field in _TIME_POWERS:
        return f"{name} ({time_unit}{_TIME_POWERS[field]})"
    return name
