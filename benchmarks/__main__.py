"""Run the timed benchmarks, or those named, and write benchmarks/results/NAME.json."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

STATISTICAL = (
    "calibration",
    "calibration_evoked",
    "calibration_selection",
    "nmnist",
    "spiking_accuracy",
    "stimulus_design",
)
"""These time nothing, and run only when named."""


def main():
    files = sorted(harness.HERE.glob("[!_]*.py"))
    known = [file.stem for file in files if "\ndef run(" in file.read_text(encoding="utf-8")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="run a few cases, and save nothing")
    parser.add_argument(
        "--data", dest="folder", type=Path, help="the folder of N-MNIST's recordings"
    )
    parser.add_argument(
        "--python",
        dest="pythons",
        action="append",
        metavar="PATH",
        help="an interpreter to time spiking circuits in; repeat it to compare several",
    )
    options = vars(parser.parse_args())
    names = options.pop("names") or [name for name in known if name not in STATISTICAL]
    if unknown := set(names) - set(known):
        parser.error(f"unknown benchmark {min(unknown)!r}; choose from {', '.join(known)}")
    given = {key: str(x) if isinstance(x, Path) else x for key, x in options.items() if x}

    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        # In a process of its own, no benchmark inherits another's settings or compiled code.
        script = f"from benchmarks import harness; harness.run_benchmark({name!r}, {given!r})"
        if subprocess.run([sys.executable, "-c", script]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
