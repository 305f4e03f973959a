"""What the explorer's controls set, and the models and Python lines that follow from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.core.errors import InputError, unknown

STEP = {"on": 1.0, "off": 3.5}
UNTIL = 6.0
# A light model's velocity peaks within a thousandth of a time unit of each edge.
_AFTER = np.geomspace(1e-5, 0.1, 60)
TIMES = np.unique(np.r_[0:UNTIL:1201j, STEP["on"] + _AFTER, STEP["off"] + _AFTER])


class Slider(NamedTuple):
    """A parameter's name on the page, its range, and what it means."""

    title: str
    low: float
    high: float
    meaning: str
    logarithmic: bool = True


SLIDERS = {
    "mass": Slider("Mass m", 1e-4, 10, "How long each layer keeps its velocity."),
    "friction": Slider("Friction γ", 0.1, 10, "How strongly each layer's motion is slowed."),
    "theta": Slider("Gain θ", 0, 2, "u₁ predicts the stimulus x as θu₁.", False),
    "sigma_1": Slider("Uncertainty σ₁", 0.25, 4, "The standard deviation of x about θu₁.", False),
    "sigma_2": Slider("Uncertainty σ₂", 0.25, 4, "The standard deviation of u₁ about u₂.", False),
    "delay": Slider("Delay d", 0.01, 1, "A signal's time between levels, each way."),
    "delayed_friction": Slider(
        "Friction with the delay", 0.1, 10, "A delay undoes some of the friction."
    ),
    "error_time": Slider("Error time τ", 1e-5, 100, "How long error neurons take to follow."),
    "temperature": Slider(
        "Temperature T", 1e-4, 1, "The strength of a random force on each layer."
    ),
}


class Rival(NamedTuple):
    """A model without mass, and the slider for each argument that its layers have of their own."""

    title: str
    arguments: dict[str, str]
    meaning: str


RIVALS = {
    "none": Rival("None", {}, "A model without mass can overshoot too. Choose one to compare."),
    "delay": Rival(
        "Delay",
        {"delay": "delay", "friction": "delayed_friction"},
        "No mass, but errors arrive late, so a layer moves on after it should have stopped.",
    ),
    "errors": Rival(
        "Error neurons",
        {"error_time": "error_time"},
        "No mass, but neurons carry the errors and lag behind them. At τ = m / γ the states move "
        "exactly as with mass, and only the errors differ.",
    ),
    "noise": Rival(
        "Noise",
        {"temperature": "temperature"},
        "No mass, but a random force. One trial can seem to overshoot or ring. The mean of many "
        "trials, and so the frequency response, is that of the massless twin.",
    ),
}


class Settings(NamedTuple):
    """The position of every control. Both layers share all but θ and their σ."""

    mass: float = 0.08
    friction: float = 1.0
    theta: float = 1.0
    sigma_1: float = 1.0
    sigma_2: float = 1.5
    delay: float = 0.05
    delayed_friction: float = 1.0
    error_time: float = 0.08
    temperature: float = 0.01
    rival: str = "none"

    @classmethod
    def parse(cls, texts: Mapping[str, str]) -> "Settings":
        """From the text of some controls, which must be within their ranges."""
        values: dict[str, Any] = dict(texts)
        if (rival := values.pop("rival", "none")) not in RIVALS:
            raise unknown("rival", rival, RIVALS)
        for name, text in values.items():
            if (slider := SLIDERS.get(name)) is None:
                raise unknown("setting", name, SLIDERS)
            try:
                values[name] = float(text)
            except ValueError:
                values[name] = np.nan
            if not slider.low <= values[name] <= slider.high:
                raise InputError(f"{name} must be a number from {slider.low:g} to {slider.high:g}.")
        return cls(**values, rival=rival)

    def model(self) -> pc.Hierarchy:
        """The massive model."""
        return pc.Hierarchy(**{n: pc.Massive(**x) for n, x in self._layers(_MASSIVE).items()})

    def rival_model(self) -> pc.Hierarchy:
        """The chosen rival."""
        layers = self._layers(RIVALS[self.rival].arguments)
        return pc.Hierarchy(**{name: pc.Massless(**x) for name, x in layers.items()})

    def rival_dt(self) -> float | None:
        """The step for noise. The default can be so long that the path looks smooth."""
        if self.rival != "noise":
            return None
        fastest = abs(pc.modes(self.model().massless()).poles).max()
        return 2.0 ** -max(7, int(np.ceil(np.log2(4 * fastest))))

    def code(self, with_rival: bool = True) -> str:
        """A program that gives the same runs, and shows the first layer's."""
        own, dt = RIVALS[self.rival], self.rival_dt()
        rival = f"""rival = {self._text("Massless", own.arguments)}
other = pc.simulate(rival, step, ts=ts{f", dt={dt}" * bool(dt)})
for ax, name in zip(axes, ("state", "velocity", "error")):
    ax.plot(ts, other[f"u1.{{name}}"], "C2", label="rival")
axes[0].legend()
"""
        return f"""import matplotlib.pyplot as plt
import numpy as np
import pcdyn as pc

model = {self._text("Massive", _MASSIVE)}
step = pc.Step(on={STEP["on"]}, off={STEP["off"]})
after = np.geomspace(1e-5, 0.1, 60)  # Finer at the edges.
ts = np.unique(np.r_[0:{UNTIL:g}:1201j, {STEP["on"]} + after, {STEP["off"]} + after])
run = pc.simulate(model, step, ts=ts)
twin = pc.simulate(model.massless(), step, ts=ts)
axes = pc.plot.response(run, twin)
{rival * (with_rival and self.rival != "none")}plt.show()"""

    def _layers(self, own: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        shared = {key: getattr(self, name) for key, name in {"friction": "friction", **own}.items()}
        first = {"sigma": self.sigma_1, "predict": self.theta}
        return {"u1": shared | first, "u2": shared | {"sigma": self.sigma_2}}

    def _text(self, kind: str, own: Mapping[str, str]) -> str:
        lines = (
            f"    {name}=pc.{kind}({', '.join(f'{key}={x!r}' for key, x in layer.items())}),\n"
            for name, layer in self._layers(own).items()
        )
        return f"pc.Hierarchy(\n{''.join(lines)})"


_MASSIVE = {"mass": "mass"}
PRESETS = {
    "Overdamped": Settings(),
    "Critical": Settings(friction=0.68),
    "Underdamped": Settings(mass=0.5, friction=0.4),
}
