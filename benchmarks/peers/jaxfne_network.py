"""Time jaxfne on the first window of a described Izhikevich network.

    python jaxfne_network.py DESCRIPTION

Its kernel is compiled under one `jit` that returns only counts, so that unused traces are dropped.
"""

import json
import pickle
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxfne import hdp_rules_pcl
from jaxfne._hdp_registrable_kernel import simulate_edge_recurrent_izhikevich_hdp_registered
from jaxfne.emitters import EdgeList, IzhikevichParams


def main(description):
    spec = pickle.loads(Path(description).read_bytes())
    size, steps, given, pulses = spec["size"], spec["window"], spec["parameters"], spec["input"]
    projections = list(spec["projections"].values())

    def per_edge(value):
        return np.concatenate([np.broadcast_to(value(x), len(x["source"])) for x in projections])

    def of_rule(key):
        return per_edge(lambda x: x["rule"][key] if x["rule"] else 1.0)

    full = {name: jnp.full(size, value) for name, value in given.items()}
    ones = jnp.ones(size)
    neurons = IzhikevichParams(
        *(full[name] for name in "abcd"),
        drive=0 * ones,
        sign=ones,
        W=jnp.zeros((0, 0)),
        v0=full["v_start"],
        u0=full["b"] * full["v_start"],
        source_scale=ones,
        labels=("E",) * size,
    )
    targets = per_edge(lambda x: x["target"])
    edges = EdgeList(
        pre=jnp.asarray(per_edge(lambda x: x["source"])),
        post=jnp.asarray(targets),
        weight=jnp.asarray(per_edge(lambda x: x["sign"] * x["weight"])),
        receptor_index=jnp.asarray(per_edge(lambda x: int(x["sign"] < 0))),
        tau_ms=jnp.asarray(per_edge(lambda x: x["tau"])),
    )
    totals = per_edge(lambda x: np.broadcast_to(x["total"], size)[x["target"]].astype(float))
    numbers = np.repeat(np.arange(len(projections)), [len(x["source"]) for x in projections])
    groups, group = np.unique(numbers * size + targets, return_inverse=True)
    rule = hdp_rules_pcl.rule_params(
        *map(of_rule, ("tau", "w_max", "rate")),
        f=1.0,
        lam=np.nan_to_num(totals),
        norm=np.isfinite(totals),
        group=group,
        n_groups=len(groups),
    )
    drive, within = np.zeros((steps + pulses["width"], size), "float32"), pulses["step"] < steps
    for lag in range(pulses["width"]):
        drive[pulses["step"][within] + lag, pulses["channel"][within]] = pulses["amplitude"]

    @jax.jit
    def simulate(drive):
        _, spikes, _, final = simulate_edge_recurrent_izhikevich_hdp_registered(
            neurons,
            edges,
            steps,
            spec["dt"],
            jax.random.PRNGKey(0),
            drive_schedule=drive,
            noise_scale=0.0,
            noise_schedule=jnp.zeros_like(drive),
            hdp_rule="pcl_stdp",
            hdp_rule_params=rule,
            record_weight_trace=False,
            plasticity_mask=per_edge(lambda x: x["rule"] is not None),
            v_floor=given.get("v_floor"),
        )
        return spikes.sum(0), final["w_final"]

    seconds, drive = [], jnp.asarray(drive[:steps])
    for _ in range(4):
        start = time.perf_counter()
        counts, _ = jax.block_until_ready(simulate(drive))
        seconds.append(time.perf_counter() - start)
    warm = min(seconds[1:])
    times = {"compile_seconds": seconds[0] - warm, "step_us": 1e6 * warm / steps}
    print(json.dumps(times | {"early": counts.tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
