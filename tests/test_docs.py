"""The manual is a program: run it, build it, and read it with no network."""

import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pcdyn as pc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
COMING_FROM = ROOT / "docs" / "coming-from.md"
SLOW = {
    "cells.md",
    "generalised.md",
    "gradients.md",
    "posteriors.md",
    "spontaneous.md",
    "systems.md",
}
PICTURES = runpy.run_path(str(ROOT / "docs" / "pictures.py"))
# Which start ends best among equals, and after how many steps, depends on the processor's rounding.
SEARCH_COUNT = re.compile(r"(?<=Converged in )\d+|\d+(?= of \d+ starts)")
NUMBER = re.compile(r"\d+(?:\.\d+)?")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield PICTURES["run_page"]
    plt.close("all")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if page != COMING_FROM and PICTURES["BLOCK"].search(page.read_text("utf-8"))
    ],
)
def test_the_code_of_a_page_runs(page, run):
    run(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_prints_and_draws_what_it_shows(page, run, capsys):
    _, figures = run(page)
    assert len(figures) == len(PICTURES["images"](page))
    printed = capsys.readouterr().out
    shown = "".join(re.findall(r"(?ms)^```text\n(.*?)^```", page.read_text("utf-8")))
    assert NUMBER.sub("", printed).split() == NUMBER.sub("", shown).split()
    found, expected = (NUMBER.findall(SEARCH_COUNT.sub("", text)) for text in (printed, shown))
    for number, as_shown in zip(found, expected, strict=True):
        # A number on the edge between two last digits may be rounded to either.
        decimals = len(as_shown.partition(".")[2])
        rounding = 1.01 * 10**-decimals if decimals else 0
        assert float(number) == pytest.approx(float(as_shown), rel=0.02, abs=rounding)


@pytest.mark.slow
def test_the_translations_give_what_brian_pcx_and_jpc_give(run, capsys):
    run(COMING_FROM)
    rate, accuracy, by_solver = map(float, NUMBER.findall(capsys.readouterr().out))
    assert rate == pytest.approx(30.8, rel=0.01)
    assert accuracy == pytest.approx(87.2, abs=0.4)
    assert by_solver == pytest.approx(83.9, abs=0.4)


def test_links_lead_somewhere():
    for page in PAGES + TUTORIALS:
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))
        for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    environment = os.environ | {"NO_MKDOCS_2_WARNING": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
    return folder


@pytest.mark.slow
def test_the_reference_has_every_public_name_and_the_arguments_of_classes(site):
    page = (site / "reference.html").read_text("utf-8")
    for module in pc, *filter(inspect.ismodule, (getattr(pc, name) for name in pc.__all__)):
        for name in module.__all__:
            is_on_top = getattr(module, name) is getattr(pc, name, None)
            assert f'id="{"pcdyn" if is_on_top else module.__name__}.{name}"' in page
    assert 'id="pcdyn.Comparison.verdict"' in page
    assert "Massive(mass,friction=1.0," in re.sub(r"<.*?>|\s", "", page)


@pytest.mark.slow
def test_the_site_is_read_and_searched_from_a_folder_with_no_network(site, browser_page):
    page, trouble = browser_page, []
    page.route(re.compile("^http"), lambda route: (trouble.append(route.request), route.abort()))
    page.on("pageerror", lambda error: trouble.append(error))

    page.goto((site / "tutorials" / "mass.html").as_uri())
    page.get_by_role("textbox", name="Search").press_sequentially("Tsodyks")
    page.locator(".md-search-result__link[href*='#pcdyn.Tsodyks']").first.click()
    page.wait_for_url("**/reference.html*")

    page.set_viewport_size({"width": 390, "height": 800})
    for name in "index", "gallery", "coming-from", "tutorials/mass", "equations":
        page.goto((site / f"{name}.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.locator("mfrac").count() > 0
    assert not re.search(r"[\\$]", page.locator("article").inner_text())
    assert not trouble
