"""An eye that pursues a target through a delay, with three kinds of layer.

Times are in seconds. The brain sees how far the target is from the fovea, 100 ms late. Its estimate
of that sets the speed of the eye. All three layers have the same friction.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt

import pcdyn as pc

DELAY, GAIN, FREQUENCY = 0.1, 6.0, 0.3
LAYERS = {
    "Massless": pc.Massless(friction=0.1),
    "Massive": pc.Massive(mass=0.005, friction=0.1),
    "Generalised": pc.Generalised(order=2, friction=0.1, smoothness=1.0),
}


class Eye(pc.AbstractModel):
    def initial_flow(self):
        return {"angle": 0.0}

    def vector_field(self, flow, speed):
        return {"angle": speed}


def pursuit(layer):
    seen = pc.Output("target", delay=DELAY) - pc.Output("eye.angle", delay=DELAY)
    return pc.System(
        brain=pc.Hierarchy(u=layer),
        eye=Eye(),
        connect={"brain": seen, "eye": pc.Output("brain.u.state", gain=GAIN)},
    )


def main(quick=False):
    # The target jumps by 5 degrees, and later begins to swing.
    swing = pc.Function(lambda t: 10 * jnp.sin(2 * jnp.pi * FREQUENCY * (t - 3)))
    target = pc.Step(on=0.3, amplitude=5.0) + pc.Step(on=3.0) * swing

    runs = {}
    with pc.plot.styled():
        figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), sharey=True)
        for ax, (name, layer) in zip(axes, LAYERS.items(), strict=True):
            loop = pursuit(layer)
            run = runs[name] = pc.simulate(loop, target, until=8.0)
            decay_time = -1 / pc.modes(loop).poles[0].real
            title = f"{name}: ringing decays in {decay_time:.2f} s"
            print(title)

            ax.plot(run.ts, run["input.target"], "--", color=pc.plot.INK, lw=1, label="target")
            ax.plot(run.ts, run["eye.angle"], color=pc.plot.BLUE, label="eye")
            ax.set(title=title, xlabel="Time (s)")
        axes[0].set_ylabel("Angle (degrees)")
        axes[0].legend()
        figure.savefig("pursuit.png", dpi=120)
    return runs


if __name__ == "__main__":
    main()
