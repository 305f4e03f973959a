"""What the explorer's controls set, and the models that follow from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.core.errors import InputError, unknown

LAYERS = ("u1", "u2")

LayerArguments = dict[str, dict[str, Any]]
"""For each layer by name, the keyword arguments that build it."""

# The stimulus and the end of the run, in the model's units of time.
STEP_ON = 1.0
STEP_OFF = 3.5
UNTIL = 6.0

# The sample times are even, with more after each edge of the step: a light model's velocity peaks
# within a thousandth of a time unit.
_EVEN_TIMES = np.linspace(0, UNTIL, 1201)
_AFTER_EDGE = np.geomspace(1e-5, 0.1, 60)
TIMES = np.unique(np.concatenate([_EVEN_TIMES, STEP_ON + _AFTER_EDGE, STEP_OFF + _AFTER_EDGE]))

_MAX_NOISY_DT = 2.0**-7
_MIN_STEPS_PER_TIME_SCALE = 4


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
    "theta": Slider("Gain θ", 0, 2, "u₁ predicts the stimulus x as θu₁.", logarithmic=False),
    "sigma_1": Slider(
        "Uncertainty σ₁", 0.25, 4, "The standard deviation of x about θu₁.", logarithmic=False
    ),
    "sigma_2": Slider(
        "Uncertainty σ₂", 0.25, 4, "The standard deviation of u₁ about u₂.", logarithmic=False
    ),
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
    """A model without mass, which can be compared with the one with mass.

    Attributes:
        title: Its name on the page.
        arguments: For each argument of `Massless` that it sets in its own way, the slider's name.
        meaning: What the page says about it.
    """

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
        """Settings from the text of some controls, by name. The rest keep their defaults."""
        rival = texts.get("rival", "none")
        if rival not in RIVALS:
            raise unknown("rival", rival, RIVALS)

        sliders = {}
        for name, text in texts.items():
            if name != "rival":
                sliders[name] = _parse_slider(name, text)
        return cls(**sliders, rival=rival)

    def model(self) -> pc.Hierarchy:
        """The model with mass."""
        layers = {name: pc.Massive(**keywords) for name, keywords in self.massive_layers().items()}
        return pc.Hierarchy(**layers)

    def rival_model(self) -> pc.Hierarchy:
        """The chosen rival."""
        layers = {name: pc.Massless(**keywords) for name, keywords in self.rival_layers().items()}
        return pc.Hierarchy(**layers)

    def massive_layers(self) -> LayerArguments:
        """The arguments of each layer of the model with mass."""
        return self._layers(shared={"friction": self.friction, "mass": self.mass})

    def rival_layers(self) -> LayerArguments:
        """The arguments of each of the rival's layers. It may have a friction of its own."""
        shared = {"friction": self.friction}
        for argument, slider in RIVALS[self.rival].arguments.items():
            shared[argument] = getattr(self, slider)
        return self._layers(shared)

    def rival_dt(self) -> float | None:
        """The time step for the noisy rival, or None to let the solver choose for any other.

        The default step for noise can be so long that the path looks smooth. This one is a power
        of 2 that is also short beside the model's fastest time scale.
        """
        if self.rival != "noise":
            return None
        fastest_rate = abs(pc.modes(self.model().massless()).poles).max()
        halvings = int(np.ceil(np.log2(_MIN_STEPS_PER_TIME_SCALE * fastest_rate)))
        return min(2.0**-halvings, _MAX_NOISY_DT)

    def _layers(self, shared: dict[str, float]) -> LayerArguments:
        """Each layer's arguments: those that both share, and its own."""
        return {
            "u1": {**shared, "sigma": self.sigma_1, "predict": self.theta},
            "u2": {**shared, "sigma": self.sigma_2},
        }


def _parse_slider(name: str, text: str) -> float:
    """A slider's value from its text, which must be a number within the slider's range."""
    if name not in SLIDERS:
        raise unknown("setting", name, SLIDERS)
    slider = SLIDERS[name]

    try:
        value = float(text)
    except ValueError:
        value = np.nan  # It lies in no range, so it gets the same message.
    if not slider.low <= value <= slider.high:
        raise InputError(f"{name} must be a number from {slider.low:g} to {slider.high:g}.")
    return value


PRESETS = {
    "Overdamped": Settings(),
    "Critical": Settings(friction=0.68),
    "Underdamped": Settings(mass=0.5, friction=0.4),
}
