"""The report of a set of studies."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pcdyn.report.page import write_report


def write_studies(
    folder: str | os.PathLike[str], results: Mapping[str, Any], figures: Mapping[str, Figure]
) -> Path:
    """Write a self-contained report.html and results.json, and return the path of the page.

    Args:
        folder: Where to write.
        results: What `Results.to_dict` returns, or the content of a results.json.
        figures: What `Results.figures` returns.
    """
    return write_report(folder, "reproduce", results, figures, **results)
