"""What a reader is told of some runs: in results.json, in the terminal and in a browser."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import pcdyn as pc
from pcdyn.report.studies import write_studies
from pcdyn.studies import Criterion, Measure, Results, Study

BELOW = Criterion("X1", "The OSI is below 3.", lambda run: run["x"] < 3)


def results(values, *criteria, **fields):
    study = Study(name="mine", run=lambda seed: {}, criteria=criteria, **fields)
    runs = [{"study": "mine", "seed": n, "x": x, "details": {}} for n, x in enumerate(values)]
    return Results((study,), tuple(range(len(runs))), {"mine": runs})


def measure(values):
    return results(values).to_dict()["studies"][0]["measures"][0]


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([0.25], "0.25"),
        ([10.8, 130.2, 18.0], "53.0 (10.8; 130; 18.0)"),
        ([256, 255, 256], "256 (256; 255; 256)"),
        ([0.1] * 3, "0.1"),
        ([1.0] * 19 + [0.5], "0.975 (0.500 to 1.00)"),
        ([-1.0, None, 35485.0], "17,742 (−1.00; 35,485), in 2 of 3 seeds"),
        ([None], "none"),
    ],
)
def test_no_interval_reaches_beyond_the_seeds(values, text):
    found, seen = measure(values), [x for x in values if x is not None]
    assert found["text"] == text
    assert found["range"] == ([min(seen), max(seen)] if seen else None)


def test_with_many_seeds_the_interval_is_students():
    found = measure([float(n) for n in range(20)])
    assert found["interval"] == pytest.approx(stats.ttest_1samp(range(20), 0).confidence_interval())
    assert found["text"] == "9.50 (0 to 19.0), 95 % interval 6.73 to 12.3"


def test_a_criterion_shows_what_its_test_reads_with_the_digits_that_decide():
    found = results([2.9996, 3.5], BELOW, measures=[Measure("x", "Size")], answer=lambda _: "No.")
    (claim,) = found.to_dict()["criteria"]
    assert claim["numbers"] == {"Size": [2.9996, 3.5]}
    assert claim["table"] == [
        ["Seed", "Size", "Holds"],
        ["0", "2.9996", "yes"],
        ["1", "3.50", "no"],
    ]
    for shown in "No.", "X1 fails in seed 1", "2.9996", "OSI: orientation selectivity index":
        assert shown in str(found)


def test_many_seeds_give_the_first_that_fail_and_the_range():
    numbers = {"Pair": lambda run: [run["x"], -run["x"]]}
    odd = Criterion("X1", "Small or even.", lambda r: r["x"] < 2 or r["x"] == 8, numbers=numbers)
    pooled = Criterion("X2", "Sums.", lambda runs: sum(r["x"] for r in runs) > 0, pooled=True)
    first, second = results(range(12), odd, pooled).to_dict()["criteria"]
    assert first["text"] == "fails in seeds 2 to 7, 9, 10, 11 (holds in 3 of 12)"
    assert [row[0] for row in first["table"]] == ["Seed", *"23456", "lowest", "highest"]
    assert [row[1] for row in first["table"][-2:]] == ["0; −11", "11; 0"]
    assert second["table"] == [["Seed", "x"], ["lowest", "0"], ["highest", "11"]]


def test_mistakes_in_numbers_and_answers_are_named():
    with pytest.raises(pc.InputError, match="Unknown key of a run 'y'"):
        results([1], Criterion("X1", "", bool, numbers={"Size": "y"})).to_dict()
    with pytest.raises(pc.InputError, match="must be text"):
        results([1], answer=len).to_dict()


def test_results_saved_without_answers_or_numbers_still_make_a_report(tmp_path):
    saved = results([1, 5], BELOW).to_dict()
    del saved["terms"], saved["seeds_text"], saved["studies"][0]["answer"]
    del saved["criteria"][0]["numbers"], saved["criteria"][0]["table"]
    assert "The OSI is below 3." in write_studies(tmp_path, saved, {}).read_text()
    assert json.loads((tmp_path / "results.json").read_text()) == saved


def wide_figure(runs):
    figure = Figure(figsize=(9, 4))
    for ax in figure.subplots(2, 2).T.flat:
        pc.plot.field(np.ones((2, 2)), 1.0, ax)
    return figure


CUT = """() => [...document.querySelectorAll("td, th, img, p, li, h2")]
    .filter(x => x.getBoundingClientRect().right > innerWidth || x.scrollWidth > x.clientWidth + 1)
    .map(x => x.outerHTML.slice(0, 80))"""


@pytest.mark.filterwarnings("error:constrained_layout")
def test_the_report_explains_itself_at_any_width_and_keeps_text_as_text(tmp_path, browser_page):
    many = {f"Number {n}": lambda run: 1234567.0 + run["x"] for n in range(6)}
    found = results(
        [1.0, 2.0, 3.0],
        BELOW,
        Criterion("X2", "Wide.", bool, numbers=many),
        title="<b>Bold</b> & co" + "o" * 60,
        answer=lambda runs: f"It reaches {runs[-1]['x']:g}.",
        measures=[Measure("x", "Value", published="1.5")],
        figure=wide_figure,
        limits=["Only a test."],
    )
    summary, figures = found.to_dict(), found.figures()
    summary["studies"][0]["settings"] = {"rate": 0.1 + 0.2, "count": 12345678}
    path, page, requests = write_studies(tmp_path, summary, figures), browser_page, []
    assert figures["mine"].get_figwidth() == 9
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    overview, section = page.inner_text("#overview"), page.text_content("section")
    for shown in "<b>Bold</b> & co", "It reaches 3.", "fails in seed 2", "The OSI is below 3.":
        assert shown in overview and shown in section
    for shown in "2.00 (1.00; 2.00; 3.00)", "1.5", "Only a", "rate = 0.3\n", "count = 12345678":
        assert shown in section
    assert "orientation selectivity" in page.inner_text("#terms")
    assert page.get_by_role("link", name="results.json").get_attribute("href") == "results.json"
    page.get_by_role("link", name="X1").click()
    assert "3.00\tno" in page.inner_text(":target")

    for width, is_stacked in (1280, False), (700, True), (390, True):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(f"!({CUT})().length")
        # At 8 points, text is over 8.6 pixels high if an inch of the figure is 78 pixels wide.
        page.wait_for_function(
            "([image, stacked]) => image.complete && (image.currentSrc != image.src) == stacked",
            arg=[page.query_selector("img"), is_stacked],
        )
        assert page.locator("img").bounding_box()["width"] > 78 * (3.8 if is_stacked else 9)
        assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("table.stacked td[data-label='Number 5']").first.inner_text() == "1,234,568"
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_a_wide_figure_that_was_placed_by_hand_keeps_its_size(tmp_path):
    (figure := Figure(figsize=(10, 1))).add_axes((0, 0, 1, 1))
    page = write_studies(tmp_path, results([1]).to_dict(), {"mine": figure}).read_text()
    assert 'min-width: 780px"><img' in page
