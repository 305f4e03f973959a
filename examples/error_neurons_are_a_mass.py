"""Error neurons with a time constant T move the states as a mass of γT does, if all is linear.

No recording of the states can then tell the two apart. A bent prediction can.
"""

import diffrax
import equinox as eqx
import jax
import matplotlib.pyplot as plt

import pcdyn as pc

T = 0.4


class Cubic(eqx.Module):
    bend: jax.Array = pc.parameter()

    def __call__(self, u):
        return u + self.bend * u**3


def twins(bend):
    predict = Cubic(bend)
    errors = pc.Hierarchy(
        u1=pc.Massless(predict=predict, error_time=T), u2=pc.Massless(sigma=1.5, error_time=T)
    )
    mass = pc.Hierarchy(u1=pc.Massive(T, predict=predict), u2=pc.Massive(T, sigma=1.5))
    return errors, mass


@jax.enable_x64()
def main(quick=False):
    cases = {"Linear, g(u) = u": 0.0, "Nonlinear, g(u) = u + u³": 1.0}
    step, options = pc.Step(1.0, 6.0, amplitude=2.0), {"until": 10.0, "solver": diffrax.Tsit5()}
    gaps = []
    with pc.plot.styled():
        figure, axes = plt.subplots(1, 2, sharey=True, figsize=(9, 3.4))
        for ax, (title, bend) in zip(axes, cases.items(), strict=True):
            errors, mass = (pc.simulate(model, step, **options) for model in twins(bend))
            gaps.append(max(abs(errors[x] - mass[x]).max() for x in ("u1.state", "u2.state")))
            print(f"{title}: the states differ by up to {gaps[-1]:.2g}")

            ax.plot(mass.ts, mass["input"], color=pc.plot.GREY, linewidth=0.8, label="input")
            for name in "u1", "u2":
                ax.plot(mass.ts, errors[f"{name}.state"], lw=2.5, label=f"{name}, error neurons")
                (twin,) = ax.plot(mass.ts, mass[f"{name}.state"], "--", color=pc.plot.INK, lw=1)
            twin.set_label("the same layers with mass")
            ax.set(title=f"{title}: up to {gaps[-1]:.2g} apart", xlabel="Time (units of γ)")
        axes[0].set_ylabel("State")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.savefig("error_neurons_are_a_mass.png", dpi=120)
    return gaps


if __name__ == "__main__":
    main()
