"""The explorer's page, with plots that are still empty. Its script asks for their content."""

import itertools
from typing import Any, NamedTuple

import jinja2
from bokeh.embed import components
from bokeh.models import ColumnDataSource, DataRange1d
from bokeh.plotting import figure
from bokeh.resources import Resources

from pcdyn.explorer.curves import KINDS
from pcdyn.explorer.frequencies import LOG_GRID
from pcdyn.explorer.settings import LAYERS, PRESETS, RIVALS, SLIDERS, UNTIL, Settings
from pcdyn.plot.responses import QUANTITIES
from pcdyn.plot.style import BLUE, GREY, ORANGE

_LAYER_COLOURS = dict(zip(LAYERS, (BLUE, ORANGE), strict=True))

# In the order of drawing, so that the rival's wide, pale line lies under the others.
_STROKES: dict[str, dict[str, Any]] = {
    "rival": {"line_width": 7, "line_alpha": 0.28, "line_join": "round"},
    "massless": {"line_width": 1, "line_dash": [5, 3]},
    "massive": {"line_width": 2},
}


class _Axis(NamedTuple):
    """An axis of a plot.

    Attributes:
        column: The name of the column that it shows, in which `{kind}` and `{layer}` stand for
            those of each line.
        label: Its label.
    """

    column: str
    label: str


def page() -> str:
    """The whole page as HTML. Bokeh's script is inside it, so it needs no internet."""
    bokeh_library = Resources("inline", components=["bokeh"], log_level="error").render_js()
    plots_script, plot_elements = components(dict[str, Any](_plots()))

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pcdyn.explorer"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("page.html").render(
        bokeh=bokeh_library + plots_script,
        plots=plot_elements,
        sliders=SLIDERS,
        rivals=RIVALS,
        presets={name: settings._asdict() for name, settings in PRESETS.items()},
        initial_settings=Settings()._asdict(),
        colours=_LAYER_COLOURS | {"stimulus": GREY},
    )


def _plots() -> dict[str, figure]:
    """Each plot, by the name that page.html knows it by."""
    response = _empty_source("response", ["time", "input"], QUANTITIES)
    gain = _empty_source("gain", ["frequency"], ("state",))

    plots = {}
    time_axis = _Axis("time", "Time (model units)")
    for quantity in QUANTITIES:
        plots[quantity] = _plot(response, time_axis, _quantity_axis(quantity), x_range=(0, UNTIL))
    plots["state"].line("time", "input", source=response, color=GREY)

    plots["phase"] = _plot(response, _quantity_axis("state"), _quantity_axis("velocity"))
    plots["gain"] = _plot(
        gain,
        _Axis("frequency", "Frequency (cycles per unit time)"),
        _Axis("{kind}.{layer}.state", "Gain (state / stimulus)"),
        x_axis_type="log",
        y_axis_type="log",
        x_range=(LOG_GRID[0], LOG_GRID[-1]),
        y_range=DataRange1d(start=1e-4, range_padding=0.04),
    )
    return plots


def _empty_source(name: str, shared: list[str], quantities: tuple[str, ...]) -> ColumnDataSource:
    """A data source with the shared columns, and with these quantities of each model's layers."""
    columns = list(shared)
    for kind, layer, quantity in itertools.product(KINDS, LAYERS, quantities):
        columns.append(f"{kind}.{layer}.{quantity}")
    return ColumnDataSource({column: [] for column in columns}, name=name)


def _quantity_axis(quantity: str) -> _Axis:
    return _Axis("{kind}.{layer}." + quantity, f"{quantity.capitalize()} (model units)")


def _plot(source: ColumnDataSource, x: _Axis, y: _Axis, **options: Any) -> figure:
    """A plot with a line for each layer of each model. The options go to Bokeh's `figure`."""
    plot = figure(
        height=240,
        sizing_mode="stretch_width",
        min_border_left=60,
        tools="",
        toolbar_location=None,
        x_axis_label=x.label,
        y_axis_label=y.label,
        **options,
    )
    plot.axis.axis_label_text_font_style = "normal"

    for kind, stroke in _STROKES.items():
        for layer, colour in _LAYER_COLOURS.items():
            x_column = x.column.format(kind=kind, layer=layer)
            y_column = y.column.format(kind=kind, layer=layer)
            plot.line(x_column, y_column, source=source, color=colour, **stroke)
    return plot
