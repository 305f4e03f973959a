"""The page that `pcdyn fit` writes."""

from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcdyn import Comparison, plot
from pcdyn.io import Response
from pcdyn.report.fit_figures import (
    MAX_GROUPS_DRAWN,
    close_up,
    group_figures,
    next_stimulus,
    overview,
)
from pcdyn.report.page import write_report

if TYPE_CHECKING:
    from pcdyn import Pooled, Proposal


def write_fit(
    folder: Path,
    result: "Comparison | Pooled",
    data: Response,
    summary: dict[str, Any],
    proposal: "Proposal | None",
) -> Path:
    """Write a page with the verdict, the fits, the estimates and the evidence. Return its path.

    Args:
        folder: Where to write report.html and results.json.
        result: The comparison of one recording, or of several groups.
        data: The recording, or the first group's, which gives the units.
        summary: The content of results.json. Its "file" names the page.
        proposal: The stimulus for the next experiment, if one was designed.
    """
    with plot.styled():
        if isinstance(result, Comparison):
            comparison = result
            figures = {
                "overview": overview(result, data),
                "close_up": close_up(result, data),
            }
        else:
            # All groups have the same readout and number of layers, so any can speak for them.
            comparison = next(iter(result.groups.values()))
            figures = group_figures(result, data)
        if proposal is not None:
            figures["next_stimulus"] = next_stimulus(proposal, data)

        return write_report(
            folder,
            "fit",
            summary,
            figures,
            name=summary["file"],
            result=result,
            data=data,
            proposal=proposal,
            readout=comparison.readout,
            layers=comparison.massless.layers,
            max_groups_drawn=MAX_GROUPS_DRAWN,
            version=version("pcdyn"),
        )
