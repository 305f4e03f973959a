"""The explorer: its curves against closed forms, and its page in a real browser."""

import asyncio
import contextlib
import itertools
import json
import os
import queue
import signal
import socket
import threading
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.linalg import expm
from threadpoolctl import threadpool_limits

pytest.importorskip("bokeh")

from pcdyn.explorer.content import content
from pcdyn.explorer.curves import curves, regime
from pcdyn.explorer.matching import matched
from pcdyn.explorer.program import program
from pcdyn.explorer.server import serve
from pcdyn.explorer.settings import PRESETS, SLIDERS, TIMES, Settings

COLUMN = "name => Array.from(Bokeh.documents[0].get_model_by_name('response').data[name])"
ENDS = [(x.low, x.high) for x in list(SLIDERS.values())[:5]]


@threadpool_limits.wrap(1)
def first_layer(settings, times=TIMES):
    """The state and the velocity of the massive u1, by the matrix exponential."""
    mass, friction, theta, sigma_1, sigma_2 = settings[:5]
    k = np.array([[1, -1], [-1, 1]]) / sigma_2**2 + np.diag([theta**2 / sigma_1**2, 0])
    matrix = np.zeros((5, 5))
    matrix[:4, :4] = np.block([[0 * k, np.eye(2)], [-k / mass, -friction / mass * np.eye(2)]])
    matrix[2, 4] = theta / sigma_1**2 / mass
    on, off = (expm(matrix * (times - edge).clip(0)[:, None, None]) for edge in (1.0, 3.5))
    return (on - off)[:, [0, 2], 4].T


def first_gain(settings, frequencies, delay=0.0):
    """The gain of u1, by Cramer's rule."""
    mass, friction, theta, sigma_1, sigma_2 = settings[:5]
    s = 2j * np.pi * frequencies
    own, late, k = mass * s**2 + friction * s, np.exp(-s * delay), 1 / sigma_2**2
    first, second = own + k + (theta * late / sigma_1) ** 2, own + k * late**2
    return abs(theta / sigma_1**2 * late * second / (first * second - (k * late) ** 2))


def assert_resolved(found, kind, exact):
    """The drawn line is within 5 % of the exact one everywhere, and 0.5 % at the top."""
    frequencies, drawn = found.gain["frequency"], found.gain[f"{kind}.u1.state"]
    fine = np.geomspace(1e-3, 10, 200_000)
    line, truth = np.exp(np.interp(np.log(fine), np.log(frequencies), np.log(drawn))), exact(fine)
    assert line.max() == pytest.approx(truth.max(), rel=0.005)
    np.testing.assert_allclose(line, truth, rtol=0.05, atol=1e-4)


@pytest.mark.parametrize(
    "corner", [(10, 0.1, 1, 0.25, 1.5), (10, 0.1, 2, 0.25, 0.25), (10, 0.1, 0.2, 4, 4), (1, 1)]
)
def test_every_peak_and_notch_of_the_gain_is_drawn(corner):
    settings = Settings(*map(float, corner))
    assert_resolved(curves(settings), "massive", lambda f: first_gain(settings, f))


def test_a_light_models_peak_velocity_is_drawn():
    settings = Settings(1e-4, 0.1, 2.0, 0.25, 0.25)
    peak = first_layer(settings, 1 + np.linspace(0, 0.005, 200))[1].max()
    assert curves(settings).response["massive.u1.velocity"].max() == pytest.approx(peak, rel=0.01)


@pytest.mark.slow
def test_every_corner_of_the_sliders():
    for corner in itertools.product(*ENDS):
        found = curves(settings := Settings(*map(float, corner)))
        assert all(np.isfinite(x).all() for x in (found.response | found.gain).values())
        assert len(found.modal_ratios) == 2
        expected = first_layer(settings)[0]
        np.testing.assert_allclose(found.response["massive.u1.state"], expected, atol=1e-4)
        if settings.theta:
            assert_resolved(found, "massive", lambda f, x=settings: first_gain(x, f))


def test_presets_are_in_their_regimes():
    found = [regime(curves(settings).local_ratio) for settings in PRESETS.values()]
    assert found == ["overdamped", "critically damped", "underdamped"]


def run_code(settings, monkeypatch):
    shown, namespace = [], {}
    monkeypatch.setattr(plt, "show", lambda: shown.append(plt.gcf()))
    exec(program(settings), namespace)
    plt.close("all")
    assert shown == [namespace["axes"][0].figure]
    return namespace


def test_the_python_lines_give_the_curves_and_show_them(monkeypatch):
    settings = Settings(0.000123, 2.34, 0.57, 0.25, 3.99)
    namespace, shown = run_code(settings, monkeypatch), curves(settings).response
    np.testing.assert_array_equal(namespace["run"]["u2.error"], shown["massive.u2.error"])
    np.testing.assert_array_equal(namespace["twin"]["u1.velocity"], shown["massless.u1.velocity"])


@pytest.mark.slow
@pytest.mark.parametrize(("rival", "gap"), [("errors", 1e-3), ("delay", 0.2), ("noise", 0.6)])
def test_a_matched_rival_looks_like_the_mass(rival, gap, monkeypatch):
    settings = PRESETS["Underdamped"]._replace(rival=rival)
    settings = settings._replace(**matched(settings))
    shown = curves(settings).response
    assert abs(shown["rival.u1.state"] - first_layer(settings)[0]).max() < gap
    assert abs(shown["rival.u1.state"] - shown["massless.u1.state"]).max() > 0.1
    other = run_code(settings, monkeypatch)["other"]
    np.testing.assert_array_equal(other["u1.state"], shown["rival.u1.state"])


@pytest.mark.slow
def test_a_delay_rings_sharply_at_the_edge_of_stability_and_is_named_beyond_it():
    edge = Settings(rival="delay", delay=0.5, delayed_friction=0.7)
    massless = edge._replace(mass=0.0, friction=0.7)
    assert_resolved(curves(edge), "rival", lambda f: first_gain(massless, f, 0.5))
    sent = content(edge._replace(delayed_friction=0.3))
    assert (
        "unstable" in sent["texts"]["likeness"] and "rival.u1.state" not in sent["sources"]["gain"]
    )


@pytest.fixture(scope="module")
def url():
    ready = queue.Queue()

    def run():
        with contextlib.suppress(asyncio.CancelledError):
            serve(0, lambda url: ready.put((url, asyncio.current_task())))

    (thread := threading.Thread(target=run, daemon=True)).start()
    url, task = ready.get(timeout=300)
    yield url
    task.get_loop().call_soon_threadsafe(task.cancel)
    thread.join()


@pytest.mark.slow
def test_the_page_follows_its_controls(browser_page, url):
    page, requests, errors = browser_page, [], []
    page.set_default_timeout(90_000)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    page.get_by_text("ζ = 1.4709: overdamped").wait_for()

    def expect(*values):
        settings = Settings(*map(float, values))
        page.get_by_text(program(settings)).wait_for()
        drawn = page.evaluate(COLUMN, "massive.u1.state")
        np.testing.assert_allclose(drawn, first_layer(settings)[0], atol=1e-4)

    page.get_by_role("button", name="Underdamped").click()
    expect(0.5, 0.4)
    page.get_by_text(": underdamped").wait_for()
    nodes = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    sliders = (x for x in nodes if x.get("role", {}).get("value") == "slider")
    heard = {x["name"]["value"]: float(x["value"]["value"]) for x in sliders}
    names = "Mass m", "Friction γ", "Gain θ", "Uncertainty σ₁", "Uncertainty σ₂"
    assert heard == pytest.approx(dict(zip(names, (0.5, 0.4, 1, 1, 1.5), strict=True)))
    page.get_by_role("button", name="Copy").click()
    page.get_by_text("Copied.").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == program(Settings(0.5, 0.4))

    def press_all(key):
        for handle in page.get_by_role("slider").all():
            handle.press(key)

    press_all("Home")
    expect(*(low for low, _ in ENDS))
    assert page.get_by_text("At θ = 0").count() == 2

    page.context.set_offline(True)
    press_all("End")
    page.get_by_text("No connection").wait_for()
    page.context.set_offline(False)
    expect(*(high for _, high in ENDS))
    assert page.inner_text("#status") == "" and not page.get_by_text("At θ = 0").count()

    assert page.locator("meta[name=viewport]").count()
    for width, columns in (390, 1), (700, 1), (1280, 2):
        page.set_viewport_size({"width": width, "height": 900})
        boxes = [plot.bounding_box() for plot in page.get_by_role("img").all()]
        assert len({box["x"] for box in boxes}) == columns and len(boxes) == 5
        assert all(box["width"] > 350 and box["x"] + box["width"] <= width for box in boxes)
        assert page.evaluate("document.documentElement.scrollWidth") == width

    assert not errors
    assert url.startswith("http://127.0.0.1:") and all(x.startswith(url) for x in requests)


@pytest.mark.slow
def test_choosing_a_rival_matches_it_to_the_mass(browser_page, url):
    browser_page.set_default_timeout(200_000)
    browser_page.goto(url)
    browser_page.get_by_role("button", name="Underdamped").click()
    browser_page.get_by_role("radio", name="Error neurons").check()
    browser_page.get_by_text("is 0.0 % of its range for the rival").wait_for()
    slider = browser_page.get_by_role("slider", name="Error time")
    assert slider.get_attribute("aria-valuetext") == "1.25"
    browser_page.get_by_role("radio", name="None").check()
    browser_page.get_by_text(program(Settings(0.5, 0.4))).wait_for()
    assert np.isnan(browser_page.evaluate(COLUMN, "rival.u1.state")).all()


def test_bad_requests_are_refused(url):
    def refusal(query, **headers):
        with pytest.raises(HTTPError) as caught:
            build_opener(ProxyHandler({})).open(Request(f"{url}content?{query}", headers=headers))
        return caught.value

    messages = {
        "mass=nan": "0.0001 to 10",
        "mass=x": "a number",
        "mas=1": "mass",
        "rival=x": "rival",
    }
    for query, message in messages.items():
        assert message in json.load(refusal(query))["error"]
    assert refusal("", Host="elsewhere.invalid").code == 404


def test_the_command_opens_a_browser_and_stops_on_ctrl_c(monkeypatch, capsys):
    from pcdyn.cli import explore

    opened = []
    interrupt = lambda url: (opened.append(url), os.kill(os.getpid(), signal.SIGINT))  # noqa: E731
    monkeypatch.setattr(explore.webbrowser, "open", interrupt)
    explore.command(port=0)
    assert (
        capsys.readouterr().out == f"The explorer is at {opened[0]} (Ctrl-C stops it)\nStopped.\n"
    )


def test_it_listens_on_loopback_only(monkeypatch):
    from pcdyn.explorer import server

    bound, bind = [], server.bind_sockets

    def remember(*args):
        bound.extend(bind(*args))
        return bound

    def stop(url):
        assert [s.getsockname() for s in bound] == [("127.0.0.1", urlsplit(url).port)]
        raise InterruptedError

    monkeypatch.setattr(server, "bind_sockets", remember)
    with pytest.raises(InterruptedError):
        server.serve(0, stop)


def test_a_busy_port_is_named():
    from pcdyn import InputError

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}.*port="):
            serve(port, print)
