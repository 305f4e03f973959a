"""A late reward finds the synapse that earned it (Izhikevich 2007, Cereb Cortex 17:2443).

Units are mV and ms. A thousand cells with 100 synapses each fire at random. Pairs of spikes change
each excitatory synapse's eligibility c, and dopamine d turns that into weight:

    dc/dt = −c / 1000 + STDP,    dw/dt = c d / 100

One synapse is chosen, and starts at 0. Whenever its target fires within 20 ms after its source, a
critic cell notices. Two seconds later, dopamine reaches all 80,000 excitatory synapses alike.

The chosen synapse grows and most others shrink. It does not grow alone, though: a few in a hundred
of the others end near the bound too.

The numbers are those of the author's program, daspnet.m. There the reward comes after 1 to 3 s,
the noise is uniform, a spike is a current of 1 ms, and v takes two half steps and has no floor.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc

W_MAX = 4.0
WINDOW = 20.0


class NoisyIzhikevich(pc.Izhikevich):
    def diffusion(self, flow):
        return {"v": 3.4}  # In steps of 1 ms, this gives about the rate of the author's noise.


class Eligibility(pc.AbstractRule):
    variables = ("eligibility",)

    def pre_traces(self):
        return {"pre": pc.Trace(tau=20.0, nearest=True)}

    def post_traces(self):
        return {"post": pc.Trace(tau=20.0, nearest=True)}

    def on_pre(self, synapse):
        return {"eligibility": synapse.eligibility - 1.5 * synapse.post}

    def on_post(self, synapse):
        return {"eligibility": synapse.eligibility + synapse.pre}

    def vector_field(self, synapse):
        # The modulator multiplies the change by the level of dopamine.
        return {"eligibility": -synapse.eligibility / 1000, "change": synapse.eligibility / 100}

    def largest_weight(self):
        return W_MAX


class Critic(pc.AbstractNeuron):
    """Fires when a jump of 1 at the port "post" follows one at "pre" within the window."""

    ports = ("post", "pre")

    def initial_flow(self):
        return {"v": 0.0, "primed": 0.0}

    def time_constants(self):
        return {"v": 0.5, "primed": WINDOW}

    def vector_field(self, flow, current):
        return {
            "v": current["post"] - flow["v"] / 0.5,
            "primed": current["pre"] - flow["primed"] / WINDOW,
        }

    def above_threshold(self, flow):
        # Each jump stays above 1/e for one time constant.
        return jnp.minimum(flow["v"], flow["primed"]) - np.exp(-1)


class Dopamine(pc.AbstractModulator):
    def initial_flow(self):
        return {"level": 0.0}

    def vector_field(self, flow, rate):
        return {"level": 0.5 * rate - flow["level"] / 200}

    def multiplier(self, flow):
        return 0.002 + flow["level"]


def random_targets(rng, n_sources, n_targets, n_each):
    sources = np.repeat(np.arange(n_sources), n_each)
    return pc.Edges(sources, rng.integers(n_targets, size=sources.size), repeats=True)


def network(size=1000, seed=0):
    """The circuit and its input. The chosen synapse is the first of "excite"."""
    rng = np.random.default_rng(seed)
    n_excitatory = size * 4 // 5
    is_excitatory = np.arange(size) < n_excitatory
    excitatory = f"cells[:{n_excitatory}]"
    inhibitory = f"cells[{n_excitatory}:]"

    excite = random_targets(rng, n_excitatory, size, size // 10)
    inhibit = random_targets(rng, size - n_excitatory, n_excitatory, size // 10)
    weight = np.ones(len(excite.sources))
    weight[0] = 0
    source = pc.Edges(excite.sources[:1], [0])
    target = pc.Edges(excite.targets[:1], [0])

    jump = {"synapse": "jump"}
    circuit = pc.Circuit(
        cells=NoisyIzhikevich(
            size,
            a=np.where(is_excitatory, 0.02, 0.1),
            d=np.where(is_excitatory, 8, 2),
            v_floor=-85,
        ),
        critic=Critic(1),
        midbrain=pc.IntegrateAndFire(1),
        dopamine=Dopamine("midbrain"),
        excite=pc.Projection(
            excitatory,
            "cells",
            weight=weight,
            connectivity=excite,
            rule=Eligibility(),
            modulator="dopamine",
            **jump,
        ),
        inhibit=pc.Projection(
            inhibitory, excitatory, weight=1, sign=-1, connectivity=inhibit, **jump
        ),
        # This delay keeps two spikes in the same step from counting as a pair.
        prime=pc.Projection(
            "cells", "critic", port="pre", weight=1, connectivity=source, delay=1.0, **jump
        ),
        trigger=pc.Projection(
            "cells", "critic", port="post", weight=1, connectivity=target, **jump
        ),
        reward=pc.Projection("critic", "midbrain", weight=20, delay=2000.0, **jump),
    )
    return circuit, 0.0


def main(quick=False, seed=0):
    size, minutes = (50, 70) if quick else (1000, 60)
    record = ["excite.weight", "cells.spikes", "midbrain.spikes"]
    options = {"dt": 1.0, "record": record, "every": 30_000.0, "seed": seed}
    run = pc.simulate(*network(size, seed), until=60_000.0 * minutes, **options)
    chosen = np.asarray(run["excite.weight"][:, 0])
    others = np.asarray(run["excite.weight"][:, 1:])
    rewards = np.cumsum(run["midbrain.spikes"][:, 0])
    print(f"Mean rate: {run['cells.spikes'].mean() / 30:.2f} Hz")
    print(f"The chosen weight ends at {chosen[-1]:.2f}")
    print(f"Others above 3: {np.mean(others[-1] > 3):.1%}")

    with pc.plot.styled():
        figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 4.4), height_ratios=[2, 1])
        time = run.ts / 60_000
        low, median, high, highest = np.percentile(others, [5, 50, 95, 99], axis=1)
        top.plot(time, chosen, label="The chosen synapse")
        top.plot(time, median, color="grey", label=f"Median of the other {others.shape[1]:,}")
        top.fill_between(time, low, high, color="grey", alpha=0.2, lw=0, label="5 to 95 %")
        top.plot(time, highest, ":", color="grey", label="99 %")
        top.set(ylabel="Weight (mV)", title="A reward that comes 2 s late")
        figure.legend(loc="outside lower center", ncols=4)
        bottom.plot(time, rewards)
        bottom.set(xlabel="Time (min)", ylabel="Rewards so far")
        figure.savefig("izhikevich_reward.png", dpi=120)
    return run


if __name__ == "__main__":
    main()
