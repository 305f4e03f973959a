"""Deconvolution by generalised filtering (Friston 2008, PLoS Computational Biology 4:e1000211).

A brief cause sets two hidden states ringing, and four channels see only those states. A filter that
knows their dynamics infers the cause as the signals arrive.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

MOTION = np.array([[-0.25, 1.0], [-0.5, -0.25]])
ENTRY = np.array([1.0, 0.0])
CHANNELS = np.array([[0.125, 0.1633], [0.125, 0.0676], [0.125, -0.0676], [0.125, -0.1633]])
SIGMA = np.exp(-4)  # A precision of e⁸.


def cause(t):
    return jnp.exp(-((t - 12) ** 2) / 4)


def dynamics(x, v):
    return MOTION @ x + ENTRY * v


class World(pc.AbstractModel):
    def initial_flow(self):
        return {"x": jnp.zeros(2)}

    def vector_field(self, flow, v):
        return {"x": dynamics(flow["x"], v)}


def observed_world():
    hidden = pc.Generalised(
        order=6,
        size=2,
        predict=lambda x: CHANNELS @ x,
        sigma=SIGMA,
        dynamics=dynamics,
        dynamics_sigma=SIGMA,
    )
    brain = pc.Hierarchy(x=hidden, v=pc.Generalised(order=2, prior=pc.Gaussian(0.0, 1.0)))
    return pc.System(
        world=World(), brain=brain, connect={"brain": pc.Output("world.x", gain=CHANNELS)}
    )


@jax.enable_x64()
def main(quick=False):
    run = pc.simulate(observed_world(), {"world": cause}, until=32.0, rtol=1e-6)
    miss = abs(run["brain.v.state"] - cause(run.ts)).max()
    print(f"The inferred cause is within {miss:.3f} of the true one, whose peak is 1")

    with pc.plot.styled():
        figure, (seen, hidden, causes) = plt.subplots(1, 3, figsize=(10, 3.2))
        seen.plot(run.ts, run["brain.input"])
        seen.set(title="What four channels see", ylabel="Signal")

        truth = {"color": pc.plot.INK, "linestyle": "--", "linewidth": 1}
        hidden.plot(run.ts, run["brain.x.state"], color=pc.plot.BLUE, linewidth=2.5)
        hidden.plot(run.ts, run["world.x"], **truth)
        hidden.set(title="Two hidden states", ylabel="State")

        causes.plot(run.ts, run["brain.v.state"], pc.plot.BLUE, linewidth=2.5, label="inferred")
        causes.plot(run.ts, cause(run.ts), label="true", **truth)
        causes.set(title="Their cause", ylabel="Cause")
        causes.legend()
        for ax in figure.axes:
            ax.set_xlabel("Time")
        figure.savefig("deconvolution.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
