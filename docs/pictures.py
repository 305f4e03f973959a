"""Draw the manual's pictures again, with the code that the manual shows.

    python docs/pictures.py    # all of them, which takes over ten minutes
    python docs/pictures.py docs/tutorials/mass.md examples/cuba.py

A page's calls of `plt.show()` make its images, in the order in which it links them.
"""

import contextlib
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
from PIL import Image

import pcdyn as pc

DOCS = Path(__file__).resolve().parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SMALL = {"microcircuit"}  # The gallery shows these at their quick size.


def run_page(page):
    """Run a page's code in the present folder. Returns its variables, and its figures' files."""
    figures = []

    def show():
        figures.append(Path(f"figure{len(figures)}.png"))
        plt.savefig(figures[-1], dpi=120)
        plt.close()

    script = Path("page.py").resolve()
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    with mock.patch.object(plt, "show", show), pc.plot.styled():
        return runpy.run_path(str(script), run_name="__main__"), figures


def images(page):
    return [page.parent / x for x in re.findall(r"!\[.*\]\((.*)\)", page.read_text("utf-8"))]


def draw(source):
    if source.suffix == ".md":
        return zip(run_page(source)[1], images(source), strict=True)
    runpy.run_path(str(source))["main"](quick=source.stem in SMALL)
    return [(f"{source.stem}.png", DOCS / "images" / "gallery" / f"{source.stem}.png")]


if __name__ == "__main__":
    root = DOCS.parent
    pages = [root / "README.md", DOCS / "cells.md", *DOCS.glob("tutorials/*.md")]
    everything = [*pages, *root.glob("examples/*.py")]
    for source in [Path(name).resolve() for name in sys.argv[1:]] or everything:
        print(source.name, flush=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            for drawn, kept in draw(source):
                small = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
                small.save(kept, optimize=True)
        plt.close("all")
