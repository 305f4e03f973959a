"""What learned inhibition saves and costs on N-MNIST, with the defaults of `train`.

    python -m benchmarks.nmnist FOLDER [SEED]

FOLDER holds a folder of .bin files for each digit. The defaults were chosen on the first 20 of
each, with seed 0. The columns learn from those, and are tested on the rest.
"""

import sys
from pathlib import Path

import numpy as np

import pcdyn as pc
from benchmarks import harness

CHOSEN_ON = 20


def run(quick=False, folder=None, seed=10):
    if folder is None:
        print("Skipped: give the folder of N-MNIST recordings.")
        return {}
    digits = [sorted(digit.glob("*.bin")) for digit in sorted(Path(folder).iterdir())]
    learn = [file for files in digits for file in files[: 2 if quick else CHOSEN_ON]]
    test = [file for files in digits for file in files[CHOSEN_ON:][: 5 if quick else None]]
    results = {"seed": seed}

    def measure(name, column, files, **options):
        encoding = pc.encode(column, files, **options)
        print(f"\n{name}\n{encoding}", flush=True)
        results[name] = encoding.summary()

    column = pc.train(learn, seed=seed).column
    measure("held_out", column, test, controls="all")
    if not quick:
        weights = {f"{x}.weight": pc.parameters(column)[f"{x}.weight"] for x in pc.PREDICTIVE}
        even = {path: np.full(x.shape, x.mean()) for path, x in weights.items()}
        measure("even_inhibition", pc.replace(column, even), test)
        measure("paper_column", pc.train(learn, column="paper", seed=seed).column, test)
        measure("all_recordings", pc.train(folder, seed=seed).column, folder)
    return results


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    harness.save("nmnist", run(folder=sys.argv[1], seed=int([*sys.argv, 10][2])))
