"""The explorer's page, and what it is sent for each position of its controls."""

import base64
from typing import Any

import jinja2
import numpy as np
from bokeh.embed import components
from bokeh.models import ColumnDataSource, DataRange1d
from bokeh.plotting import figure
from bokeh.resources import Resources

from pcdyn.explorer.curves import FREQUENCIES, KINDS, LAYERS, Curves, curves, regime
from pcdyn.explorer.settings import PRESETS, RIVALS, SLIDERS, UNTIL, Settings
from pcdyn.plot.responses import QUANTITIES
from pcdyn.plot.style import BLUE, GREY, ORANGE

_COLOURS = dict(zip(LAYERS, (BLUE, ORANGE), strict=True))
_STROKES: Any = {
    "rival": {"line_width": 7, "line_alpha": 0.28, "line_join": "round"},
    "massless": {"line_width": 1, "line_dash": [5, 3]},
    "massive": {"line_width": 2},
}


def page() -> str:
    """The whole page, with its scripts, and with plots that are still empty."""
    script, plots = components(dict[str, Any](_plots()))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pcdyn.explorer"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("page.html").render(
        bokeh=Resources("inline", components=["bokeh"], log_level="error").render_js() + script,
        plots=plots,
        sliders=SLIDERS,
        rivals=RIVALS,
        presets={name: x._asdict() for name, x in PRESETS.items()},
        start=Settings()._asdict(),
        colours=_COLOURS | {"stimulus": GREY},
    )


def content(settings: Settings) -> dict[str, Any]:
    """Each source's columns, as float32 in base 64, and each text by the id of its element."""
    found = curves(settings)
    gain = {name: np.where(x > 0, x, np.nan) for name, x in found.gain.items()}
    sources = {
        source: {name: _encoded(x) for name, x in columns.items()}
        for source, columns in {"response": found.response, "gain": gain}.items()
    }
    return {"sources": sources, "texts": _texts(settings, found)}


def _encoded(column: np.ndarray) -> str:
    return base64.b64encode(column.astype("<f4").tobytes()).decode()


def _texts(settings: Settings, found: Curves) -> dict[str, str]:
    modal = " and ".join(f"{zeta:.4g}".replace("inf", "∞") for zeta in found.modal_ratios)
    states = {k: x for k in KINDS if (x := found.response.get(f"{k}.u1.state")) is not None}
    gain, massive = found.gain["massive.u1.state"], states["massive"]
    texts = dict.fromkeys(("likeness", "phase-note"), "") | {
        "damping": f"ζ = {found.local_ratio:.4f}: {regime(found.local_ratio)}",
        "modal": f"The two layers move together in two modes, with ζ = {modal}.",
        "gain-note": f"With mass, the highest gain of u₁ here is {gain.max():.4g}, "
        f"at a frequency of {found.gain['frequency'][gain.argmax()]:.3g}.",
        "code": settings.code(with_rival="rival" in states),
    }
    if settings.theta == 0:
        cause = "At θ = 0 no layer predicts the stimulus, so it moves nothing"
        texts["phase-note"] = f"{cause}: without noise, the states stay at 0. Raise θ."
        texts["gain-note"] = f"{cause}: the gain is 0, which this axis cannot show. Raise θ."
    elif "rival" in states:
        gaps = {k: abs(x - massive).max() / np.ptp(massive) for k, x in states.items()}
        texts["likeness"] = (
            f"The largest gap to u₁ with mass is {100 * gaps['rival']:.1f} % of its range for the "
            f"rival, and {100 * gaps['massless']:.1f} % for the massless twin."
        )
    if settings.rival != "none" and "rival" not in states:
        texts["likeness"] = (
            "This rival is unstable: its states grow without end, so it is not drawn. "
            "Shorten its delay, or raise its friction."
        )
    return texts


def _plots() -> dict[str, figure]:
    traces = [f"{kind}.{layer}.{q}" for kind in KINDS for layer in LAYERS for q in QUANTITIES]
    states = [name for name in traces if name.endswith("state")]
    response = ColumnDataSource({x: [] for x in ["time", "input", *traces]}, name="response")
    gain = ColumnDataSource({x: [] for x in ["frequency", *states]}, name="gain")
    time, labels = "Time (model units)", {q: f"{q.capitalize()} (model units)" for q in QUANTITIES}
    plots = {
        q: _plot(response, ("time", f"*.{q}"), (time, label), x_range=(0, UNTIL))
        for q, label in labels.items()
    }
    plots["state"].line("time", "input", source=response, color=GREY)
    plots["phase"] = _plot(
        response, ("*.state", "*.velocity"), (labels["state"], labels["velocity"])
    )
    plots["gain"] = _plot(
        gain,
        ("frequency", "*.state"),
        ("Frequency (cycles per unit time)", "Gain (state / stimulus)"),
        x_axis_type="log",
        y_axis_type="log",
        x_range=tuple(FREQUENCIES[[0, -1]]),
        y_range=DataRange1d(start=1e-4, range_padding=0.04),
    )
    return plots


def _plot(
    source: ColumnDataSource, columns: tuple[str, str], labels: tuple[str, str], **options: Any
) -> figure:
    """One line for each layer of each model. A * in a column's name stands for the two."""
    options |= {"x_axis_label": labels[0], "y_axis_label": labels[1], "min_border_left": 60}
    plot = figure(height=240, sizing_mode="stretch_width", tools="", **options)
    plot.toolbar_location, plot.axis.axis_label_text_font_style = None, "normal"
    for kind, stroke in _STROKES.items():
        for layer, colour in _COLOURS.items():
            x, y = (name.replace("*", f"{kind}.{layer}") for name in columns)
            plot.line(x, y, source=source, color=colour, **stroke)
    return plot
