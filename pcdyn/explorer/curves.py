"""What the explorer shows for one position of its sliders."""

from typing import NamedTuple

import numpy as np

import pcdyn as pc
from pcdyn.plot.responses import QUANTITIES

LAYERS = ("u1", "u2")
FREQUENCIES = np.geomspace(0.01, 100, 241)
ON, OFF, UNTIL, EVERY = 1.0, 3.5, 6.0, 0.005


class Settings(NamedTuple):
    """The parameters of the two-layer model. Both layers share their mass and friction."""

    mass: float = 0.08
    friction: float = 1.0
    theta: float = 1.0
    sigma_1: float = 1.0
    sigma_2: float = 1.5

    def model(self) -> pc.Hierarchy:
        """The massive model."""
        return pc.Hierarchy(
            u1=pc.Massive(self.mass, self.friction, self.sigma_1, predict=self.theta),
            u2=pc.Massive(self.mass, self.friction, self.sigma_2),
        )

    def code(self) -> str:
        """The Python lines that give the same curves."""
        shared = f"mass={self.mass:g}, friction={self.friction:g}"
        return f"""import pcdyn as pc

model = pc.Hierarchy(
    u1=pc.Massive({shared}, sigma={self.sigma_1:g}, predict={self.theta:g}),
    u2=pc.Massive({shared}, sigma={self.sigma_2:g}),
)
step = pc.Step(on={ON}, off={OFF})
run = pc.simulate(model, step, until={UNTIL}, every={EVERY})
twin = pc.simulate(model.massless(), step, until={UNTIL}, every={EVERY})
pc.plot.response(run, twin)"""


PRESETS = {
    "Overdamped": Settings(),
    "Critical": Settings(friction=0.68),
    "Underdamped": Settings(mass=0.5, friction=0.4),
}


class Curves(NamedTuple):
    """Columns such as "massive.u1.state" over time and over frequency, and the damping ratios."""

    response: dict[str, np.ndarray]
    gain: dict[str, np.ndarray]
    local_ratio: float
    modal_ratios: list[float]


def curves(settings: Settings) -> Curves:
    """Simulate and analyse the model and its massless twin."""
    massive, step = settings.model(), pc.Step(ON, OFF)
    response: dict[str, np.ndarray] = {}
    gain: dict[str, np.ndarray] = {"frequency": FREQUENCIES}
    for kind, model in {"massive": massive, "massless": massive.massless()}.items():
        run = pc.simulate(model, step, until=UNTIL, every=EVERY)
        transfer = pc.frequency_response(model, FREQUENCIES, record="*.state")
        response |= {"time": np.asarray(run.ts), "input": np.asarray(run["input"])}
        for layer in LAYERS:
            response |= {f"{kind}.{layer}.{q}": np.asarray(run[f"{layer}.{q}"]) for q in QUANTITIES}
            gain[f"{kind}.{layer}.state"] = np.abs(np.asarray(transfer[f"{layer}.state"]))
    modal = pc.modes(massive).damping_ratios
    local = float(massive.damping_ratios()["u1"])
    return Curves(response, gain, local, [] if modal is None else modal.tolist())


def regime(zeta: float) -> str:
    """The name for a damping ratio. Within 1 % of 1 counts as critical."""
    if abs(zeta - 1) <= 0.01:
        return "critically damped"
    return "overdamped" if zeta > 1 else "underdamped"
