"""The time of one batch's surrogate gradient, against hand-written JAX and against spyx.

    python -m benchmarks.spiking_training [--fashion FOLDER] [--quick]

Every contender runs in its own process, in float32, on the same weights and inputs. Its time counts
only if its loss and gradient agree with pcdyn's. Each peer is tried in several forms, and its
fastest is kept. The inputs are on the device before the clock starts. pcdyn's first call finds an
empty cache of kernels.

pcdyn's time grows with the number of spikes, and Fashion-MNIST's network is almost silent at its
first weights. So it is timed again with the weights that one epoch of training leaves.

spyx's own cells reset by subtraction, so it runs with that term changed (peers/spyx_training.py).
Its unchanged cells are timed too, but they are another model, and their answer is not compared.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pcdyn as pc
from benchmarks import harness
from benchmarks import training_tasks as tasks

SEED = 0
REPEATS = 10
QUICK_REPEATS = 2
RECURRENT_BATCH = 48
INPUT_PROBABILITY = 0.01  # That an input of the recurrent network fires in a step.
FAST_SIGMOID = {"width": 0.2}

LAYOUTS = ("stepwise", "hoisted", "layerwise")
UNROLLS = (1, 2, 5)  # Each divides the number of steps.
# With pcdyn's version of JAX, a difference in time is not one between compilers.
SPYX = ["spyx==1.0.0", f"jax=={jax.__version__}"]

# Sums are rounded in different orders, which can flip a spike and so change the rest of one run.
LOSS_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 0.02


class Case(NamedTuple):
    """A network, its surrogate, and how many times as fast as each peer pcdyn should be."""

    network: tasks.Network
    surrogate: dict[str, float]
    targets: dict[str, float]


CASES = {
    "fashion": Case(tasks.FASHION, tasks.TRIANGLE, {"jax": 5, "spyx": 5}),
    "fashion_trained": Case(tasks.FASHION, tasks.TRIANGLE, {"jax": 5, "spyx": 5}),
    "recurrent_triangle": Case(tasks.RECURRENT, tasks.TRIANGLE, {"jax": 4, "spyx": 4}),
    "recurrent_fast_sigmoid": Case(tasks.RECURRENT, FAST_SIGMOID, {"jax": 1}),
}


def fashion_batch(folder):
    """The first training images as a [run, step, pixel] raster, and their labels."""
    images, labels = tasks.read_fashion(folder, "train")
    times = tasks.latencies(images[: tasks.FASHION_BATCH])
    steps = np.arange(tasks.FASHION.steps)
    return times[:, None, :] == steps[:, None], labels[: tasks.FASHION_BATCH]


def trained_weights(folder):
    """The weights after one epoch of Fashion-MNIST."""
    learner = tasks.Learner(tasks.FASHION, optax.adam(tasks.FASHION_RATE), SEED)
    images, labels = tasks.read_fashion(folder, "train")
    tasks.learn_fashion_epoch(learner, images, labels, np.random.default_rng(SEED))
    return learner.weights


def random_batch(network):
    """A [run, step, input] raster of random spikes, and random labels."""
    rng = np.random.default_rng(SEED + 1)  # The weights take the first seed.
    raster = rng.random((RECURRENT_BATCH, network.steps, network.sizes[0])) < INPUT_PROBABILITY
    return raster, rng.integers(network.sizes[-1], size=RECURRENT_BATCH, dtype=np.int32)


def as_events(network, raster):
    steps, channels = zip(*map(np.nonzero, raster), strict=True)
    return pc.Events.batch([network.dt * x for x in steps], channels, network.sizes[0])


def as_matrices(network, weights):
    """Flat weights by path, as [source, target] matrices by the name of their projection."""
    matrices = {}
    for path, flat in weights.items():
        name = path.removesuffix(".weight")
        target = int(name.removeprefix("into").removeprefix("within"))
        matrices[name] = np.reshape(flat, (-1, network.sizes[target]))
    return matrices


def time_pcdyn(problem_file, answer_file, case_name, form):
    """Do what a peer's script does. `form` is "events", "raster" or "masked"."""
    network, shape, _ = CASES[case_name]
    problem = np.load(problem_file)
    circuit, paths = tasks.build(network, SEED)
    weights = {path: jnp.ravel(problem[path.removesuffix(".weight")]) for path in paths}
    surrogate = pc.Triangle(**shape) if "scale" in shape else shape["width"]
    engine = "masked" if form == "masked" else "auto"
    loss = tasks.loss_function(network, circuit, surrogate=surrogate, engine=engine)

    raster = problem["raster"]
    inputs = as_events(network, raster) if form == "events" else jnp.asarray(raster, jnp.float32)
    arguments = jax.block_until_ready((weights, inputs, jnp.asarray(problem["labels"])))
    differentiate = jax.jit(jax.value_and_grad(loss))
    first, best, (value, gradient) = harness.timed(
        lambda: differentiate(*arguments), int(problem["repeats"])
    )
    np.savez(answer_file, loss=value, **as_matrices(network, gradient))
    print(json.dumps({"first_seconds": first, "seconds": best}))


def disagreement(answer, reference):
    """The relative error of the loss, and the largest of any matrix's gradient, in norm."""
    errors = {
        name: float(np.linalg.norm(answer[name] - x) / np.linalg.norm(x))
        for name, x in reference.items()
    }
    loss_error = errors.pop("loss")
    return {"loss_error": loss_error, "gradient_error": float(np.max(list(errors.values())))}


class Contest:
    """Runs contenders on a saved problem. The first one's answer is the reference."""

    def __init__(self, case_name, problem_file):
        self.case_name = case_name
        self.folder = problem_file.parent
        self.answer_file = self.folder / "answer.npz"
        self.files = [problem_file, self.answer_file]
        self.reference = None

    def pcdyn(self, form):
        script = "import sys, benchmarks.spiking_training as b; b.time_pcdyn(*sys.argv[1:])"
        command = [sys.executable, "-c", script, *self.files, self.case_name, form]
        empty_cache = {"PCDYN_CACHE": str(self.folder / form)}
        measured, lines = harness.measure_process(command, env=empty_cache)
        return self._judge(f"pcdyn, {form}", measured | json.loads(lines[-1]))

    def jax(self, layout, unroll):
        script = harness.HERE / "peers" / "jax_training.py"
        measured = harness.run_process([sys.executable, script, *self.files, layout, unroll])
        measured |= {"layout": layout, "unroll": unroll}
        return self._judge(f"JAX, {layout}, unroll {unroll}", measured)

    def spyx(self, layout, reset):
        measured = harness.run_peer("spyx", SPYX, "spyx_training.py", [*self.files, layout, reset])
        measured |= {"layout": layout}
        if reset == "subtract":
            return show(f"spyx, {layout}, own reset", measured)
        return self._judge(f"spyx, {layout}", measured)

    def _judge(self, label, measured):
        with np.load(self.answer_file) as file:
            answer = dict(file)
        self.answer_file.unlink()  # No contender is judged by another's file.
        assert all(x.dtype == np.float32 for x in answer.values()), f"{label} is not in float32"
        if self.reference is None:
            self.reference = answer

        errors = disagreement(answer, self.reference)
        assert errors["loss_error"] < LOSS_TOLERANCE, f"{label} disagrees: {errors}"
        assert errors["gradient_error"] < GRADIENT_TOLERANCE, f"{label} disagrees: {errors}"
        return show(label, measured | errors)


def show(label, measured):
    """Print a contender's line, and return its figures."""
    times = f"{1000 * measured['seconds']:8.1f} ms, first call {measured['first_seconds']:5.1f} s"
    error = measured.get("gradient_error")
    agreement = "another model" if error is None else f"gradient within {error:.0e}"
    print(f"  {label:<28}{times}, {agreement}", flush=True)
    return measured


def fastest(trials):
    return min(trials, key=lambda trial: trial["seconds"])


def run_case(name, raster, labels, quick, weights=None):
    network, surrogate, targets = CASES[name]
    circuit, first_weights = tasks.build(network, SEED)
    weights = weights or first_weights
    share = tasks.firing_share(network, pc.replace(circuit, weights), as_events(network, raster))
    print(f"\n{name}: {share:.2%} of hidden cells fire in a step", flush=True)

    layouts = LAYOUTS[-1:] if quick else LAYOUTS
    unrolls = UNROLLS[:1] if quick else UNROLLS
    with tempfile.TemporaryDirectory() as folder:
        problem_file = Path(folder) / "problem.npz"
        np.savez(
            problem_file,
            raster=raster,
            labels=labels,
            layers=len(network.gains),
            decay=np.exp(-network.dt / network.tau),
            repeats=QUICK_REPEATS if quick else REPEATS,
            **surrogate,
            **as_matrices(network, weights),
        )
        contest = Contest(name, problem_file)
        results = {"firing_share": share, "events": contest.pcdyn("events")}
        if not quick:
            results["raster"] = contest.pcdyn("raster")
            results["masked"] = contest.pcdyn("masked")
        forms = itertools.product(layouts, unrolls)
        results["jax"] = fastest(contest.jax(layout, unroll) for layout, unroll in forms)
        if not quick:
            results["spyx"] = fastest(contest.spyx(layout, "zero") for layout in layouts)
            results["spyx_own_reset"] = contest.spyx(results["spyx"]["layout"], "subtract")

    for peer in sorted(results.keys() & {"jax", "spyx", "spyx_own_reset"}):
        speedup = results[peer]["seconds"] / results["events"]["seconds"]
        results[peer] |= {"speedup": speedup, "target": targets.get(peer)}
        target = f" (target {targets[peer]})" if peer in targets else ""
        print(f"  With Events, pcdyn is {speedup:.1f} times as fast as {peer}{target}.")
    return results


def run(quick=False, fashion=tasks.FASHION_FOLDER):
    results = {}
    if tasks.has_fashion(fashion):
        batch = fashion_batch(fashion)
        results["fashion"] = run_case("fashion", *batch, quick)
        if not quick:
            weights = trained_weights(fashion)
            results["fashion_trained"] = run_case("fashion_trained", *batch, quick, weights)
    for name in ("recurrent_triangle", "recurrent_fast_sigmoid"):
        results[name] = run_case(name, *random_batch(tasks.RECURRENT), quick)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fashion", default=tasks.FASHION_FOLDER, help="Fashion-MNIST's folder")
    parser.add_argument("--quick", action="store_true", help="run a few cases, and save nothing")
    harness.run_benchmark("spiking_training", vars(parser.parse_args()))
