"""What the benchmarks share: timing, peers in their own environments, and saved results."""

import importlib
import inspect
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from pcdyn.core.jsonable import to_json

HERE = Path(__file__).parent
CACHE = HERE / ".cache"
NEED_PYTHON_312 = ("brian", "jaxfne")
# A child's peak memory starts from its parent's, so a small process stands between the two.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(status != 0)
"""


def timed(function, repeats=5):
    """Seconds for the first call and for the best later call, and the last result."""
    import jax

    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:] or seconds), result


def measure_process(command, cwd=HERE.parent, env=None):
    """A process's wall time and peak memory, and its lines of output. `env` adds variables."""
    launched = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(
        launched, stdout=subprocess.PIPE, cwd=cwd, env=os.environ | (env or {}), text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed")
    *lines, last = done.stdout.splitlines()
    seconds, peak = map(float, last.split())
    return {"process_seconds": seconds, "peak_mb": megabytes(peak)}, lines


def megabytes(maxrss):
    """Convert the operating system's figure for peak memory."""
    return maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run_process(command):
    """The JSON on a process's last line of output, with its wall time and its peak memory."""
    measured, lines = measure_process(command)
    return measured | json.loads(lines[-1])


def peer_python(name):
    """An interpreter for a peer's environment. Some peers need a later one than pcdyn does."""
    if name not in NEED_PYTHON_312 or sys.version_info >= (3, 12):
        return sys.executable
    for python in filter(None, map(shutil.which, ("python3.13", "python3.12"))):
        if not subprocess.run([python, "--version"], capture_output=True).returncode:
            return python
    sys.exit(f"The peer {name} needs Python 3.12 or later. Put python3.12 or 3.13 on the PATH.")


def run_peer(name, requirements, script, args=()):
    """Run a script of benchmarks/peers in the environment `name`, which is built on first use."""
    folder = CACHE / name
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([peer_python(name), "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        (folder / "ready").touch()
    return run_process([python, HERE / "peers" / script, *args])


def save(name, results):
    """Write benchmarks/results/NAME.json, with the versions that produced it."""
    versions = {package: version(package) for package in ("pcdyn", "jax", "diffrax", "numpy")}
    system = {"python": platform.python_version(), "cores": os.cpu_count(), **versions}
    (HERE / "results").mkdir(exist_ok=True)
    (HERE / "results" / f"{name}.json").write_text(to_json({"system": system, **results}) + "\n")


def saved(name):
    """A benchmark's saved results, if any."""
    file = HERE / "results" / f"{name}.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    return {key: x for key, x in results.items() if key != "system"}


def run_benchmark(name, options):
    """Call a benchmark's `run` with the options that it takes, and save a full run's results."""
    run = importlib.import_module(f"benchmarks.{name}").run
    taken = inspect.signature(run).parameters
    results = run(**{key: value for key, value in options.items() if key in taken})
    if results and not options.get("quick"):
        save(name, results)
