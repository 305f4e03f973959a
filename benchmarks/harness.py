"""What the benchmarks share: timing, peers in their own environments, and saved results."""

import json
import os
import platform
import subprocess
import sys
import time
import venv
from importlib.metadata import version
from pathlib import Path

from pcdyn.core.plain import to_json

HERE = Path(__file__).parent
CACHE = HERE / ".cache"


def timed(function, repeats=5):
    """Seconds for the first call and for the best later call, and the last result."""
    import jax

    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:] or seconds), result


def run_process(command):
    """The JSON on a process's last line of output, with its wall time and its peak memory."""
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, cwd=HERE.parent
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    measured = {"process_seconds": time.perf_counter() - start, "peak_mb": kilobytes / 1024}
    return measured | json.loads(output.splitlines()[-1])


def run_peer(name, requirements, script, args=()):
    """Run a script of benchmarks/peers in the environment `name`, which is built on first use."""
    folder = CACHE / name
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        (folder / "ready").touch()
    return run_process([python, HERE / "peers" / script, *args])


def save(name, results):
    """Write benchmarks/results/NAME.json, with the versions that produced it."""
    versions = {package: version(package) for package in ("pcdyn", "jax", "diffrax", "numpy")}
    system = {"python": platform.python_version(), "cores": os.cpu_count(), **versions}
    (HERE / "results").mkdir(exist_ok=True)
    (HERE / "results" / f"{name}.json").write_text(to_json({"system": system, **results}) + "\n")
