"""The Python program that the page shows, which gives the same runs as the explorer."""

from pcdyn.explorer.settings import STEP_OFF, STEP_ON, UNTIL, LayerArguments, Settings

# Its sample times must be those of `settings.TIMES`.
_WITH_MASS = """\
import matplotlib.pyplot as plt
import numpy as np
import pcdyn as pc

model = {model}
step = pc.Step(on={on}, off={off})
after = np.geomspace(1e-5, 0.1, 60)  # Finer at the edges.
ts = np.unique(np.r_[0:{until:g}:1201j, {on} + after, {off} + after])
run = pc.simulate(model, step, ts=ts)
twin = pc.simulate(model.massless(), step, ts=ts)
axes = pc.plot.response(run, twin)
"""

_RIVAL = """\
rival = {model}
other = pc.simulate(rival, step, ts=ts{dt_argument})
for ax, name in zip(axes, ("state", "velocity", "error")):
    ax.plot(ts, other[f"u1.{{name}}"], "C2", label="rival")
axes[0].legend()
"""


def program(settings: Settings, with_rival: bool = True) -> str:
    """A program that simulates the models of these settings, and plots their first layer.

    `with_rival=False` leaves out the chosen rival, as is needed when it is unstable.
    """
    model = _hierarchy_source("Massive", settings.massive_layers())
    source = _WITH_MASS.format(model=model, on=STEP_ON, off=STEP_OFF, until=UNTIL)

    if with_rival and settings.rival != "none":
        rival = _hierarchy_source("Massless", settings.rival_layers())
        dt = settings.rival_dt()
        source += _RIVAL.format(model=rival, dt_argument="" if dt is None else f", dt={dt}")
    return source + "plt.show()"


def _hierarchy_source(layer_class: str, layers: LayerArguments) -> str:
    """The source of a call that builds a hierarchy, with a line for each layer."""
    lines = ["pc.Hierarchy("]
    for name, arguments in layers.items():
        keywords = ", ".join(f"{keyword}={value!r}" for keyword, value in arguments.items())
        lines.append(f"    {name}=pc.{layer_class}({keywords}),")
    lines.append(")")
    return "\n".join(lines)
