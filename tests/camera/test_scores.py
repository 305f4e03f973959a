import re

import numpy as np
import pytest

import pcdyn as pc
from pcdyn.camera import scoring
from pcdyn.report.encoding import write_encoding

LABELS = ["a"] * 200 + ["b"] * 50


def encoding(labels=LABELS, number=250):
    """Simple cells name the class only without inhibition, and complex cells always do."""
    is_b = np.arange(number) >= 200
    ones = np.ones((number, 2, 3, 2), int)
    by_class = np.where(is_b, 2, 1).reshape(-1, 1, 1, 1)
    counts = {"input": 5 * ones, "simple": ones, "complex": by_class * ones[:, :1, :1]}
    controls = {"without": {"simple": 2 * by_class * ones, "complex": counts["complex"]}}
    scored = scoring.score({"with": counts} | controls, labels)
    return pc.Encoding(
        names=[f"/somewhere/private/{n:03}.bin" for n in range(number)],
        labels=labels,
        counts=counts,
        controls=controls,
        conditions=scored.conditions,
        correct=scored.correct,
        settings={"crop": (1, 2, 4, 6), "downsample": 2, "dt": 0.5, "seed": 0, "epochs": 1},
        trained_on=None,
        unfinished=False,
    )


@pytest.fixture(scope="module")
def found():
    return encoding()


def write(folder, found):
    return write_encoding(folder, found, "column.pcdyn", found.sentences())


def test_each_layer_is_scored_against_the_run_without_inhibition(found):
    simple, pooled = (found.conditions["with"][name] for name in ("simple", "complex"))
    assert found.deleted == {"simple": 7200 - 3000, "complex": 0}
    assert found.chance == 0.8 and found.decoding == pooled["decoding"] == 1
    assert pooled["cost_points"] == 0
    assert simple["decoding_folds"] == [0.8] * 5 and simple["cost_points"] == pytest.approx(20)
    assert simple["cost_margin"] == pytest.approx(196 * (0.2 * 0.8 / 249) ** 0.5)
    row = r"With inhibition +simple +3,000 +58.3% +80.0% \(80.0% to 80.0%\) +20.0 ± 5.0"
    assert re.search(row, repr(found)) and "4,200 spikes, or 53.8%" in repr(found)


def test_the_page_has_every_class_and_links_its_files(tmp_path, found):
    page = write(tmp_path, found).read_text()
    cells = re.findall(r"<td[^>]*>(.*?)</td>", page)
    assert cells[-14:-7] == ["b", "50", "60", "12", "4", "69.2%", "100.0%"]
    links = set(re.findall(r'<a href="(.*?)"', page))
    assert links == {"results.json", "counts.npz", "simple_spikes.npy", "complex_spikes.npy"}
    assert "somewhere" not in page


@pytest.mark.slow
@pytest.mark.parametrize(("labels", "number"), [(LABELS, 250), (None, 3), (None, 250)])
def test_the_page_in_a_browser(tmp_path, browser_page, labels, number):
    browser_page.goto(write(tmp_path, encoding(labels, number)).as_uri())
    text = browser_page.inner_text("body")
    assert ("no classes" in text) == (labels is None) and ("002.bin" in text) == (number == 3)
    assert not re.search("somewhere|None|nan", text)
    for width in (390, 700, 1280):
        browser_page.set_viewport_size({"width": width, "height": 900})
        for image in browser_page.locator("img").all():
            box = image.bounding_box()
            assert box["width"] > 250 and box["x"] + box["width"] <= width
