"""What learned inhibition saves and costs on N-MNIST, in folds that the column never trained on.

    python -m benchmarks.nmnist FOLDER [SEED]

FOLDER holds a folder of .bin files for each digit. The seed draws the folds, the first weights and
the order of training.
"""

import functools
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pcdyn as pc
from benchmarks import harness
from pcdyn.spiking.column import PREDICTIVE

FOLDS = 5
# The weakest of seven scales that kept at most 55 % of the spikes on seed 0. Decoding had no say.
WEAKER = 0.1


def score(column, files, labels, learn, test, seed):
    """Spikes in the test recordings, and which of those a decoder fitted on the rest gets right."""

    def counts(circuit, chosen=files):
        # One label for all keeps `encode` from decoding by itself.
        return pc.encode(circuit, chosen, labels=np.zeros(len(chosen))).counts

    def correct(*populations):
        features = np.log1p(np.hstack([x.reshape(len(x), -1) for x in populations]))
        decoder = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        return decoder.fit(features[learn], labels[learn]).predict(features[test]) == labels[test]

    bare = column.without(*PREDICTIVE)
    weights = {path: pc.parameters(column)[path] for path in (f"{x}.weight" for x in PREDICTIVE)}
    weaker = pc.replace(column, {path: WEAKER * x for path, x in weights.items()})
    found = {"without": counts(bare), "inhibited": counts(column), "weaker": counts(weaker)}

    @functools.cache
    def spikes_at(keep):
        return counts(bare.thinned("simple", keep, seed), files[test])["simple"].sum()

    for name in ("inhibited", "weaker"):
        keep = pc.analysis.matching_keep(spikes_at, found[name]["simple"][test].sum())
        found[f"random as {name}"] = counts(bare.thinned("simple", keep, seed))
    results = {
        name: (x["simple"][test].sum(), correct(x["simple"], x["complex"]))
        for name, x in found.items()
    }
    events = found["without"]["input"]
    return results | {"events": (events[test].sum(), correct(events))}


def run(quick=False, folder=None, seed=10):
    if folder is None:
        print("Skipped: give the folder of N-MNIST recordings.")
        return {}
    files = np.array(sorted(Path(folder).glob("*/*.bin")))[:: 6 if quick else 1]
    labels = np.array([file.parent.name for file in files])
    splits = list(StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(files, labels))
    folds = []
    for learn, test in splits[: 1 if quick else FOLDS]:
        column = pc.train(files[learn], seed=seed).column
        folds.append(score(column, files, labels, learn, test, seed))

    right = {name: np.concatenate([fold[name][1] for fold in folds]) for name in folds[0]}
    spikes = {name: int(sum(fold[name][0] for fold in folds)) for name in right}
    results = {"seed": seed, "recordings": len(right["events"])}
    print(f"{'':<20}{'spikes':>12}{'kept':>8}{'decoding':>10}  points behind 'without', 95 %")
    for name, hits in right.items():
        lost = 100.0 * right["without"] - 100.0 * hits
        results[name] = row = {
            "spikes": spikes[name],
            "kept": spikes[name] / spikes["without"],
            "decoding": hits.mean(),
            "cost_points": lost.mean(),
            "cost_margin": 1.96 * lost.std(ddof=1) / len(lost) ** 0.5,
            "decoding_by_fold": [fold[name][1].mean() for fold in folds],
        }
        print(
            f"{name:<20}{row['spikes']:>12,}{row['kept']:>8.3f}{row['decoding']:>10.3f}  "
            f"{row['cost_points']:.1f} ± {row['cost_margin']:.1f}"
        )
    return results


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    harness.save("nmnist", run(folder=sys.argv[1], seed=int([*sys.argv, 10][2])))
