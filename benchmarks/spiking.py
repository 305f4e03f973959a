"""Spiking circuits against Brian 2 in C++ standalone mode, and against jaxfne.

    python -m benchmarks.spiking [PART ...] [--python PATH ...] [--quick]

A part is a workload, or study, engines or gradients, and replaces its entry in the saved results.
A peer's time counts only if it gives pcdyn's answer. Brian needs a C++ compiler, and its programs
are kept until their content changes.
"""

import argparse
import json
import pickle
import sys
import tempfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

from benchmarks import harness
from benchmarks.spiking_workloads import WORKLOADS

FOLDER = harness.CACHE / "spiking"
BRIAN = "brian", ["brian2==2.10.1"], "brian_network.py"
JAXFNE = "jaxfne", ["jaxfne==0.5.8"], "jaxfne_network.py"
WITH_JAXFNE = ("column-phase2", "four-neurons")
# Brian runs these with OpenMP too, and the faster program counts.
THREADED = ("sparse-40k", "sparse-160k")
# How often each workload's steps occur in the column study.
STUDY = {"column-phase1": 1, "column-phase2": 1, "column-frozen": 3}
PARTS = (*WORKLOADS, "study", "engines", "gradients")
QUICK = ("four-neurons", "sparse-4k")
# Rounding differs between simulators, and recurrent networks amplify it. So each neuron's count is
# compared in the first window, and only totals over the whole run.
TOLERANCES = {"early": 0.01, "spikes": 0.03, "moved": 0.03}


def worker(python, *args):
    row = harness.run_process([python, "-m", "benchmarks.spiking_worker", *args])
    del row["process_seconds"]
    return row


def brian_program(peer, args, folder, content):
    """Build a program unless it is kept. Gives its loop's time, its peak memory and a reader."""
    key = joblib.hash((content, (harness.HERE / "peers" / peer[2]).read_text()))
    stamp = folder / "outputs.json"
    if not stamp.exists() or json.loads(stamp.read_text())["key"] != key:
        built = harness.run_peer(*peer, args)
        stamp.write_text(json.dumps(built | {"key": key}))
    files, seconds = json.loads(stamp.read_text()), []
    for _ in range(3):
        measured, _ = harness.measure_process(["./main", "--results_dir", "results/"], folder)
        seconds.append(float((folder / "results" / "last_run_info.txt").read_text().split()[0]))

    def read(name):
        return np.fromfile(folder / "results" / files[name], "float32")

    return min(seconds), measured["peak_mb"], read


def brian(description, spec, threads):
    """Brian's figures for a workload."""
    folder = description.with_name(f"{description.stem}-{threads}")
    seconds, peak, read = brian_program(BRIAN, [description, folder, threads], folder, spec)
    plastic = {name: x for name, x in spec["projections"].items() if x["rule"]}
    return {
        "threads": threads,
        "step_us": 1e6 * seconds / spec["steps"],
        "peak_mb": peak,
        "early": read("early"),
        "spikes": read("spikes").sum(dtype=float),
        "moved": {name: np.abs(read(name) - x["weight"]).mean() for name, x in plastic.items()},
    }


def mismatch(row, reference):
    """The relative differences from pcdyn's answer. Too large a one is an error."""
    early = np.abs(np.subtract(row["early"], reference["early"])).sum() / sum(reference["early"])
    found = {"early": early}
    if "spikes" in row:
        found["spikes"] = abs(row["spikes"] / reference["spikes"] - 1)
        moved = [abs(row["moved"][name] / x - 1) for name, x in reference["moved"].items()]
        found["moved"] = max(moved, default=0)
    if not all(found[key] <= TOLERANCES[key] for key in found):
        raise RuntimeError(f"The simulators disagree by {found}, so their times do not compare.")
    return found


def compare(name, pythons):
    """One workload in every simulator."""
    description = FOLDER / f"{name}.pickle"
    first = worker(pythons[0], "workload", name, description)
    ours = [first, *(worker(python, "workload", name) for python in pythons[1:])]
    spec = pickle.loads(description.read_bytes())
    programs = [brian(description, spec, n) for n in ((1, 2) if name in THREADED else (1,))]
    rows = {f"pcdyn, JAX {row['jax']}": row for row in ours}
    rows["Brian 2"] = min(programs, key=lambda row: row["step_us"])
    if name in WITH_JAXFNE:
        rows["jaxfne"] = harness.run_peer(*JAXFNE, [description])
    kept = ("step_us", "setup_seconds", "compile_seconds", "peak_mb", "threads")
    return {
        "neurons": spec["size"],
        "synapses": sum(len(x["source"]) for x in spec["projections"].values()),
        "steps": spec["steps"],
        "spikes_per_step": first["spikes"] / spec["steps"],
        "simulators": {
            label: {key: row[key] for key in kept if key in row}
            | {"speed_over_brian": rows["Brian 2"]["step_us"] / row["step_us"]}
            | {"mismatch": mismatch(row, first)}
            for label, row in rows.items()
        },
    }


def study(pythons, workloads):
    """Seconds for one seed of the column study, with nothing compiled beforehand.

    pcdyn's figure is the whole command. Brian's is one build of phase 1 and the study's steps, with
    nothing for the other phases' code, calibration, stimuli or decoding.
    """
    with tempfile.TemporaryDirectory() as folder:
        build = harness.run_peer(*BRIAN, [FOLDER / "column-phase1.pickle", folder])
    steps = sum(
        count * workloads[name]["steps"] * workloads[name]["simulators"]["Brian 2"]["step_us"] / 1e6
        for name, count in STUDY.items()
    )
    built = build["process_seconds"]
    rows = {"Brian 2": {"cold_seconds": built + steps, "again_seconds": steps}}
    labels = workloads["column-phase1"]["simulators"]
    for python, label in zip(pythons, labels, strict=False):
        command = [python, "-c", "from pcdyn.cli import main; main()", "reproduce"]
        command += ["column-izhikevich", "--seeds", "10", "--jobs", "1", "--json"]
        with tempfile.TemporaryDirectory() as cache:
            env = {"JAX_COMPILATION_CACHE_DIR": cache, "PCDYN_CACHE": cache}
            cold, again = (harness.measure_process(command, env=env)[0] for _ in range(2))
        rows[label] = {
            "cold_seconds": cold["process_seconds"],
            "again_seconds": again["process_seconds"],
            "peak_mb": cold["peak_mb"],
            "speed_over_brian": (built + steps) / cold["process_seconds"],
        }
    return rows


def show(title, table):
    table = table.drop(columns="mismatch", errors="ignore")
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format, na_rep='-')}", flush=True)


def run(quick: bool = False, pythons=(), parts=()) -> dict:
    pythons = [Path(python).absolute() for python in pythons] or [sys.executable]
    parts = {*(parts or (QUICK if quick else PARTS))}
    FOLDER.mkdir(parents=True, exist_ok=True)
    results = {"workloads": {}}
    for name in WORKLOADS:
        if name in parts or ("study" in parts and name in STUDY):
            found = results["workloads"][name] = compare(name, pythons)
            title = (
                "{neurons:,} neurons, {synapses:,} synapses, {spikes_per_step:.3g} spikes a step"
            )
            table = pd.DataFrame.from_dict(found["simulators"], orient="index")
            show(f"{name}: {title.format(**found)}", table)
    if "study" in parts:
        results["study"] = study(pythons, results["workloads"])
        show("The column study", pd.DataFrame.from_dict(results["study"], orient="index"))
    for task in ("engines", "gradients"):
        for python in pythons if task in parts else ():
            found = worker(python, task)
            results.setdefault(task, []).append(found)
            show(f"{task}, JAX {found['jax']}", pd.DataFrame(found["rows"]))
    return results


def merged(results):
    """The saved results, with the parts that were measured again replaced."""
    saved = harness.saved("spiking")
    return saved | results | {"workloads": saved.get("workloads", {}) | results["workloads"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="\n".join(PARTS))
    parser.add_argument("--python", dest="pythons", action="append", default=[], metavar="PATH")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    results = run(**vars(options))
    if not options.quick:
        harness.save("spiking", merged(results) if options.parts else results)
