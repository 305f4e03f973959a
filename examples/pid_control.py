"""Action as PID control (Baltieri and Buckley 2019, Entropy 21:257).

A generalised layer is sure that the plant rests at 0, so its errors are π₀ x and π₁ ẋ. An action
that descends them is a controller with the integral gain π₀ and the proportional gain π₁:

    ẋ = −x + action + load        d(action)/dt = −π₀ x − π₁ ẋ

The plant then has the damping ratio (1 + π₁) / (2 √π₀), and a constant load leaves no error.
"""

import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

INTEGRAL_GAIN = 4.0


class Plant(pc.AbstractModel):
    def initial_flow(self):
        return {"x": 0.0, "action": 0.0}

    def vector_field(self, flow, drive):
        return {"x": flow["action"] + drive["load"] - flow["x"], "action": -drive["errors"]}


def controlled(proportional_gain):
    # The precision of the value is 1 / σ², and that of its slope is 2 s² / σ².
    sigma = INTEGRAL_GAIN**-0.5
    smoothness = sigma * np.sqrt(proportional_gain / 2)
    belief = pc.Generalised(sigma=sigma, smoothness=smoothness, prior=pc.Gaussian(0.0, 0.01))
    return pc.System(
        brain=pc.Hierarchy(u=belief),
        plant=Plant(),
        connect={
            "brain": "plant.x",
            "plant.errors": pc.Output("brain.u.error") + pc.Output("brain.u.error_1"),
            "plant.load": "load",
        },
    )


def main(quick=False):
    runs = {}
    with pc.plot.styled():
        figure, (errors, actions) = plt.subplots(1, 2, figsize=(9, 3.2))
        for gain in 0.2, 1.0, 3.0:
            run = runs[gain] = pc.simulate(controlled(gain), pc.Step(on=1.0), until=9.0)
            zeta = (1 + gain) / (2 * np.sqrt(INTEGRAL_GAIN))
            errors.plot(run.ts, run["plant.x"], label=f"π₁ = {gain:g}, so ζ = {zeta:g}")
            actions.plot(run.ts, run["plant.action"])
        needed = -run["input.load"]
        actions.plot(run.ts, needed, "--", color=pc.plot.INK, lw=1, label="minus the load")
        errors.set(title="A load at t = 1 leaves no error", ylabel="Plant's state")
        actions.set(title="The action comes to cancel it", ylabel="Action")
        for ax in errors, actions:
            ax.set_xlabel("Time")
            ax.legend()
        figure.savefig("pid_control.png", dpi=120)
    return runs


if __name__ == "__main__":
    main()
