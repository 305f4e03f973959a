"""The explorer: its curves against SciPy, and its page in a real browser."""

import itertools
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
from scipy import signal as systems

pytest.importorskip("bokeh")

from pcdyn.explorer.curves import PRESETS, Settings, curves, regime
from pcdyn.explorer.page import SCALES

COMMAND = [sys.executable, "-c", "from pcdyn.cli import main; main()", "explore", "--no-browser"]
COLUMN = "name => Array.from(Bokeh.documents[0].get_model_by_name('response').data[name])"


def first_state(settings):
    """u1 of the massive model, by SciPy's exact solver for linear systems."""
    mass, friction, theta, sigma_1, sigma_2 = settings
    k = np.array([[1, -1], [-1, 1]]) / sigma_2**2 + np.diag([theta**2 / sigma_1**2, 0])
    matrix = np.block([[0 * k, np.eye(2)], [-k / mass, -friction / mass * np.eye(2)]])
    system = matrix, [[0], [0], [theta / sigma_1**2 / mass], [0]], [[1, 0, 0, 0]], [[0]]
    index = np.arange(1201)
    return systems.lsim(system, (index >= 200) & (index < 700), 0.005 * index, interp=False)[1]


@pytest.mark.slow
def test_every_corner_of_the_sliders():
    for corner in itertools.product(*((scale.low, scale.high) for scale in SCALES.values())):
        found = curves(Settings(*corner))
        assert all(np.isfinite(x).all() for x in (found.response | found.gain).values())
        assert len(found.modal_ratios) == 2
        expected = first_state(corner)
        np.testing.assert_allclose(found.response["massive.u1.state"], expected, atol=1e-4)


def test_presets_are_in_their_regimes():
    found = [regime(curves(settings).local_ratio) for settings in PRESETS.values()]
    assert found == ["overdamped", "critically damped", "underdamped"]


def test_the_python_lines_give_the_curves():
    settings, namespace = Settings(0.000123, 2.34, 0.57, 0.25, 3.99), {}
    exec(settings.code(), namespace)
    shown = curves(settings).response
    np.testing.assert_array_equal(namespace["run"]["u2.error"], shown["massive.u2.error"])
    np.testing.assert_array_equal(namespace["twin"]["u1.velocity"], shown["massless.u1.velocity"])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        server = subprocess.Popen([*COMMAND, "--port", "0"], stdout=subprocess.PIPE, text=True)
    try:
        yield server.stdout.readline().split()[4]
        server.send_signal(signal.SIGINT)
        assert server.communicate(timeout=60)[0] == "Stopped.\n" and server.returncode == 0
    finally:
        server.kill()


def test_the_page_follows_its_controls(browser_page, url):
    page, requests, errors = browser_page, [], []
    page.set_default_timeout(90_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    page.get_by_text("ζ = 1.4709: overdamped").wait_for()

    def expect(settings):
        page.get_by_text(settings.code()).wait_for()
        drawn = page.evaluate(COLUMN, "massive.u1.state")
        np.testing.assert_allclose(drawn, first_state(settings), atol=1e-4)

    page.get_by_role("button", name="Underdamped").click()
    expect(Settings(mass=0.5, friction=0.4))
    page.get_by_text(": underdamped").wait_for()
    for key, end in (("Home", "low"), ("End", "high")):
        for handle in page.get_by_role("slider").all():
            handle.press(key)
        expect(Settings(*(getattr(scale, end) for scale in SCALES.values())))

    assert not errors
    assert url.startswith("http://127.0.0.1:") and all(x.startswith(url) for x in requests)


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
    bound[0].close()


def test_a_busy_port_is_named():
    from pcdyn import InputError
    from pcdyn.explorer.server import serve

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}.*port="):
            serve(port, print)
