import gc
import os
import shutil
import signal
from pathlib import Path

import diffrax
import hypothesis
import jax
import pytest

os.environ["MPLBACKEND"] = "Agg"
if os.environ.get("PCDYN_TEST_UNOPTIMISED"):
    # Tests spend their time compiling, and these halve it. JAX 0.12 has lost the last flag.
    flags = ["backend_optimization_level=0", "llvm_disable_expensive_passes"]
    flags += ["cpu_parallel_codegen_split_count=1"]
    flags += ["cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
    os.environ["XLA_FLAGS"] = " ".join(f"--xla_{flag}" for flag in flags)
    os.environ["NUMBA_OPT"] = "1"  # A kernel then compiles a fifth sooner.
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(100_000)
# A shell's background jobs ignore Ctrl-C, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference runs and third-party recordings are not beside this checkout")
    return folder


@pytest.fixture
def compilations():
    """A list that gains an item whenever XLA compiles. Clear it after warming up."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def browser_page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
        browser.close()


def _diffrax_solvers():
    arguments = {"HalfSolver": (diffrax.Heun(),)}
    return [
        kind(*arguments.get(name, ()))
        for name, kind in vars(diffrax).items()
        if isinstance(kind, type)
        and issubclass(kind, diffrax.AbstractSolver)
        and not name.startswith("Abstract")
    ]


@pytest.fixture(params=_diffrax_solvers(), ids=lambda solver: type(solver).__name__)
def diffrax_solver(request):
    """Each solver that diffrax exports."""
    return request.param


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    """Linux allows a process 65,530 memory maps, and each compiled program takes some."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.unfreeze()
    # JAX's caches keep millions of objects. Unless they are set aside, each full collection visits
    # them all, and so does each search for the generators that a user's code might draw from.
    gc.collect()
    gc.freeze()
