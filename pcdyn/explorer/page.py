"""The explorer's page: controls on the left, and plots that follow them."""

import math
from typing import Any, NamedTuple

from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.models import Button, ColumnDataSource, CustomJSTickFormatter, Div, PreText, Slider
from bokeh.plotting import figure

from pcdyn.explorer.curves import LAYERS, PRESETS, UNTIL, Curves, Settings, curves, regime
from pcdyn.plot.style import BLUE, GREY, ORANGE

LAYER_COLOURS = dict(zip(LAYERS, (BLUE, ORANGE), strict=True))
STROKES = {"massive": {"line_width": 2}, "massless": {"line_width": 1, "line_dash": [5, 3]}}


class Scale(NamedTuple):
    """A slider's range. A logarithmic slider holds the exponent of its parameter."""

    title: str
    low: float
    high: float
    logarithmic: bool = False

    def position(self, value: float) -> float:
        return math.log10(value) if self.logarithmic else value

    def value(self, position: float) -> float:
        """Rounded as it is displayed, so that the Python lines give exactly the same curves."""
        return float(f"{10**position if self.logarithmic else round(position, 2):.3g}")

    def slider(self, name: str, value: float) -> Slider:
        shown = "10 ** tick" if self.logarithmic else "Math.round(100 * tick) / 100"
        return Slider(
            name=name,
            title=self.title,
            start=self.position(self.low),
            end=self.position(self.high),
            value=self.position(value),
            step=0.01,
            format=CustomJSTickFormatter(code=f"return String(+({shown}).toPrecision(3))"),
            sizing_mode="stretch_width",
        )


SCALES = {
    "mass": Scale("Mass m", 1e-4, 10, logarithmic=True),
    "friction": Scale("Friction γ", 0.1, 10, logarithmic=True),
    "theta": Scale("Gain θ", 0, 2),
    "sigma_1": Scale("σ₁", 0.25, 4),
    "sigma_2": Scale("σ₂", 0.25, 4),
}


def build(document: Document) -> None:
    """Fill one browser tab's document."""
    sliders = {name: SCALES[name].slider(name, x) for name, x in Settings()._asdict().items()}
    response, gain = ColumnDataSource(name="response"), ColumnDataSource(name="gain")
    damping, code = Div(name="damping"), PreText(name="code", styles={"font-size": "12px"})
    shown: Settings | None = None

    def refresh() -> None:
        nonlocal shown
        settings = Settings(**{name: SCALES[name].value(s.value) for name, s in sliders.items()})
        if settings != shown:
            found, shown = curves(settings), settings
            response.data, gain.data = dict(found.response), dict(found.gain)
            damping.text, code.text = _describe(found), settings.code()

    def preset(label: str) -> Button:
        def choose() -> None:
            for name, value in PRESETS[label]._asdict().items():
                sliders[name].value = SCALES[name].position(value)

        button = Button(label=label, sizing_mode="stretch_width")
        button.on_click(choose)
        return button

    def moved(attr: str, old: float, new: float) -> None:
        document.add_next_tick_callback(refresh)  # So that a burst of changes is drawn once.

    for slider in sliders.values():
        slider.on_change("value", moved)
    refresh()

    heading = Div(
        text="<h2 style='margin:0'>Step response</h2>"
        "<p>Layer u₁ predicts the stimulus as θu₁, and u₂ predicts u₁. With mass, "
        "<i>mü + γu̇</i> = force. Without, <i>γu̇</i> = force.</p>"
    )
    presets = row(*map(preset, PRESETS), sizing_mode="stretch_width")
    controls = column(heading, *sliders.values(), presets, damping, width=330)
    over_time, others = _time_plots(response), [*_other_plots(response, gain), code]
    plots = [column(*group, sizing_mode="stretch_width") for group in (over_time, others)]
    document.add_root(row(controls, *plots, sizing_mode="stretch_width", margin=12, spacing=12))
    document.title = "pcdyn explorer"


def _describe(found: Curves) -> str:
    modal = " and ".join(f"{zeta:.4g}".replace("inf", "∞") for zeta in found.modal_ratios)
    return (
        f"<h3>ζ = {found.local_ratio:.4f}: {regime(found.local_ratio)}</h3>"
        f"<p>That is layer u₁, with u₂ held still. The two coupled modes have ζ = {modal}.</p>"
    )


def _plot(title: str, height: int, **options: Any) -> figure:
    plot = figure(title=title, height=height, sizing_mode="stretch_width", tools="", **options)
    plot.toolbar_location = None
    plot.min_border_left = 55
    return plot


def _draw(plot: figure, source: ColumnDataSource, x: str, y: str, legend: bool = False) -> None:
    """One line for each layer of each model. A * in a column's name stands for the two."""
    for kind, stroke in STROKES.items():
        for layer, colour in LAYER_COLOURS.items():
            columns = (name.replace("*", f"{kind}.{layer}") for name in (x, y))
            label = {"legend_label": f"{layer} {kind}"} if legend else {}
            plot.line(*columns, source=source, color=colour, **stroke, **label)


def _time_plots(source: ColumnDataSource) -> list[figure]:
    state, velocity, error = (
        _plot(title, 250, x_range=(0, UNTIL))
        for title in ("Stimulus and state", "Velocity", "Error")
    )
    state.line("time", "input", source=source, color=GREY, legend_label="stimulus")
    _draw(state, source, "time", "*.state", legend=True)
    _draw(velocity, source, "time", "*.velocity")
    _draw(error, source, "time", "*.error")
    state.legend.update(ncols=3, padding=2, margin=2, border_line_color=None)
    state.add_layout(state.legend[0], "above")
    state.height, error.xaxis.axis_label = 300, "Time"
    return [state, velocity, error]


def _other_plots(response: ColumnDataSource, gain: ColumnDataSource) -> list[figure]:
    phase = _plot("Phase portrait", 300, x_axis_label="State", y_axis_label="Velocity")
    _draw(phase, response, "*.state", "*.velocity")
    bode = _plot(
        "Frequency response of the state",
        290,
        x_axis_label="Cycles per unit time",
        y_axis_label="Gain",
        x_axis_type="log",
        y_axis_type="log",
        x_range=(0.01, 100),
        y_range=(1e-4, 100),
    )
    _draw(bode, gain, "frequency", "*.state")
    return [phase, bode]
