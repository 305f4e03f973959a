"""How long the explorer takes from a slider's move to the painted curves, in headless Chromium."""

import shutil
import subprocess
import sys
import time

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks import harness

COMMAND = "from pcdyn.cli import main; main()"
MOVE = """async position => {
    const [code, mass] = ["code", "mass"].map(id => document.getElementById(id));
    const before = code.textContent, start = performance.now();
    mass.value = position;
    mass.dispatchEvent(new Event("input"));
    while (code.textContent == before) await new Promise(wake => setTimeout(wake));
    await new Promise(wake => requestAnimationFrame(() => setTimeout(wake)));
    return performance.now() - start;
}"""


def run(quick: bool = False) -> dict:
    command = [sys.executable, "-c", COMMAND, "explore", "--port", "0", "--no-browser"]
    start, delays = time.perf_counter(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[4]
            startup = time.perf_counter() - start
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1400, "height": 900})
                page.goto(url)
                page.get_by_text("ζ = 1.4709").wait_for()
                for position in np.linspace(-4, 1, 3 if quick else 25):
                    page.wait_for_timeout(150)
                    delays.append(page.evaluate(MOVE, position))
        finally:
            server.terminate()
    found = {"startup_s": startup, "median_ms": np.median(delays), "worst_ms": max(delays)}
    print(*(f"{name:10} {value:.3g}" for name, value in found.items()), sep="\n")
    return found


if __name__ == "__main__":
    harness.save("explorer_latency", run())
