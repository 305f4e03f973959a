"""A step into two layers, from overdamped to ringing, beside the same layers without mass."""

import jax
import matplotlib.pyplot as plt

import pcdyn as pc


def main(quick=False):
    model = pc.Hierarchy(
        u1=pc.Massive(mass=0.08, friction=1.0, sigma=1.0),
        u2=pc.Massive(mass=0.08, friction=1.0, sigma=1.5),
    )
    step = pc.Step(on=1.0, off=3.5)

    with pc.plot.styled():
        figure, axes = plt.subplots(3, 3, sharex=True, figsize=(10, 6))
        for column, zeta in zip(axes.T, (2.0, 1.0, 0.25), strict=True):
            damped = model.with_damping(zeta)
            run = pc.simulate(damped, step, until=6.0)
            twin = pc.simulate(damped.massless(), step, until=6.0)
            pc.plot.response(run, twin, column)
            column[0].set_title(f"ζ = {zeta:g}")
            column[0].get_legend().remove()
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
        figure.savefig("step_response.png", dpi=120)

    def peak(zeta):
        return pc.simulate(model.with_damping(zeta), step, until=6.0)["u1.state"].max()

    height, slope = jax.value_and_grad(peak)(0.25)
    print(f"At ζ = 0.25 the state peaks at {height:.3f}, which changes by {slope:.3f} per unit ζ.")
    return height, slope


if __name__ == "__main__":
    main()
