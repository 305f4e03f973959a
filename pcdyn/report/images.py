"""A figure as an image in a page, whose text can be read on a screen of any width."""

import base64
import io
from dataclasses import dataclass

from matplotlib.figure import Figure

from pcdyn.report.stacking import can_stack, stacked

_DPI = 180
_STACKED_DENSITY = 1.6  # The pixels of a stacked image to each CSS pixel, if there is room.

# In CSS pixels.
_MIN_PIXELS_PER_INCH = 78  # A tick label of 8 points is then 8.7 pixels high.
_PHONE_WIDTH = 390
_PAGE_MARGINS = 24  # Those of base.html, on both sides together.


@dataclass(frozen=True)
class Image:
    """A figure as the source of an image tag, so that the page needs no other file.

    Attributes:
        uri: The figure as it is, in a data URI.
        min_width: The width in CSS pixels below which its text is too small.
        stacked_uri: Its panels in one column, if it is too wide for a phone and can be rearranged.
    """

    uri: str
    min_width: int
    stacked_uri: str | None

    @classmethod
    def from_figure(cls, figure: Figure) -> "Image":
        """Render a figure, and also its stacked form if a phone needs that."""
        uri = _data_uri(figure)
        min_width = round(figure.get_figwidth() * _MIN_PIXELS_PER_INCH)
        if _fits_on_phone(min_width) or not can_stack(figure):
            return cls(uri, min_width, stacked_uri=None)
        return cls(uri, min_width, _data_uri(stacked(figure)))

    def responsive(self, tag: str) -> str:
        """HTML around its image tag, which on a narrow screen stacks it or else lets it scroll."""
        if _fits_on_phone(self.min_width):
            return tag
        if self.stacked_uri is None:
            at_full_width = f'<div style="min-width: {self.min_width}px">{tag}</div>'
            return f'<div class="scrolls">{at_full_width}</div>'

        too_narrow = f"(max-width: {self.min_width + _PAGE_MARGINS}px)"
        source = f'<source media="{too_narrow}" srcset="{self.stacked_uri} {_STACKED_DENSITY}x">'
        return f"<picture>{source}{tag}</picture>"


def _fits_on_phone(width: int) -> bool:
    return width + _PAGE_MARGINS <= _PHONE_WIDTH


def _data_uri(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DPI, bbox_inches="tight", pad_inches=0.03)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
