"""Tune a layer's damping ratio for the fastest settling, by gradient.

Settling is scored by ∫ t |u − 1| dt, which punishes late errors most. Too little damping rings, and
too much creeps. The best lies a little below critical damping.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import pcdyn as pc


def main(quick=False):
    model, ts = pc.Hierarchy(u1=pc.Massive(mass=1.0)), jnp.linspace(0, 40, 801)

    def response(zeta):
        return pc.simulate(model.with_damping(zeta), pc.Step(on=0.0), ts=ts)["u1.state"]

    def lateness(log_zeta):
        return jnp.trapezoid(ts * abs(response(jnp.exp(log_zeta)) - 1), ts)

    steps = 60 if quick else 200
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps), b1=0.5, b2=0.9)
    slope, log_zeta = jax.jit(jax.grad(lateness)), jnp.log(2.0)
    state = optimizer.init(log_zeta)
    for _ in range(steps):
        update, state = optimizer.update(slope(log_zeta), state)
        log_zeta += update
    best = float(jnp.exp(log_zeta))
    print(f"The fastest settling is at ζ = {best:.3f}.")

    with pc.plot.styled():
        figure, ax = plt.subplots(figsize=(7, 3.4))
        ax.axhline(1, color="0.7", linewidth=0.8)
        for zeta, name in (2.0, "start"), (0.3, "ringing"), (best, "tuned"):
            ax.plot(ts, response(zeta), label=f"{name}, ζ = {zeta:.2f}")
        ax.set(xlabel="Time", ylabel="State", xlim=(0, 20))
        ax.legend()
        figure.savefig("fastest_settling.png", dpi=120)
    return best


if __name__ == "__main__":
    main()
