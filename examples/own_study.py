"""Your own study, with pcdyn's runner and report: does mass keep input noise out of a state?

Run it twice. The second run finds its results in own-study/ and only writes the report again.
"""

import numpy as np
from matplotlib.figure import Figure

import pcdyn as pc
from pcdyn.report.studies import write_studies
from pcdyn.studies import Criterion, Measure, Study


def run(seed, *, mass, noise, until):
    ts = np.linspace(0, until, 401)
    signal = pc.Sampled(ts, 1 + noise * np.random.default_rng(seed).normal(size=len(ts)))
    model = pc.Hierarchy(u1=pc.Massive(mass=mass, friction=1.0))
    massive, massless = (
        np.asarray(pc.simulate(twin, signal, ts=ts)["u1.velocity"])
        for twin in (model, model.massless())
    )
    settled = ts > until / 2
    return {
        "jitter": massive[settled].std(),
        "jitter_massless": massless[settled].std(),
        "details": {"ts": ts, "massive": massive, "massless": massless},
    }


def figure(runs):
    page = Figure(figsize=(9, 3))
    traces, seeds = page.subplots(1, 2, width_ratios=(2, 1))
    details = runs[0]["details"]
    for name in ("massless", "massive"):
        traces.plot(details["ts"], details[name], label=name, linewidth=1)
    traces.set(xlabel="Time", ylabel="Velocity")
    traces.legend()
    keys = {"massless": "jitter_massless", "massive": "jitter"}
    pc.plot.per_seed({name: [run[key] for run in runs] for name, key in keys.items()}, seeds)
    seeds.set(ylabel="SD of the velocity", ylim=0)
    return page


JITTER = Study(
    name="jitter",
    title="Mass and noise",
    question="Does inertia keep fast input noise out of a state's velocity?",
    run=run,
    settings={"mass": 0.25, "noise": 0.3, "until": 20.0},
    measures=[
        Measure("jitter", "SD of the velocity, massive"),
        Measure("jitter_massless", "SD of the velocity, massless"),
    ],
    criteria=[
        Criterion(
            "J1",
            "Mass at least halves the jitter.",
            lambda run: run["jitter"] <= run["jitter_massless"] / 2,
            numbers={"SD, massive": "jitter", "SD, massless": "jitter_massless"},
        )
    ],
    figure=figure,
    caption="Left: the velocity in the first seed. Right: its SD once settled, in every seed.",
    limits=["The noise is white. Slower noise passes through mass more easily."],
)


def main(quick=False):
    lighter = JITTER.with_settings("jitter-light", mass=0.02)
    results = pc.studies.run([JITTER, lighter], range(2 if quick else 10), folder="own-study")
    print(results)
    figures = results.figures()
    figures["jitter"].savefig("own_study.png", dpi=120)
    print(write_studies("own-study", results.to_dict(), figures))
    return results


if __name__ == "__main__":
    main()
