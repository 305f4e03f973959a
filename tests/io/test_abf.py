import struct
import subprocess
import sys

import numpy as np
import pytest

from pcdyn.core.errors import InputError
from pcdyn.io import read_response


def write_abf1(path, sweeps, increment):
    """An ABF 1 file at 1 kHz whose first epoch is a step of -50 pA, 20 ms long."""
    header = bytearray(6144)
    for form, offset, *values in [
        ("4sfhi", 0, b"ABF ", 1.83, 5, sweeps.size),
        ("i", 16, len(sweeps)),
        ("i", 40, len(header) // 512),
        ("hf", 120, 1, 1000.0),
        ("i", 138, sweeps.shape[1]),
        ("f", 244, 32768.0),
        ("i", 252, 32768),
        ("8s", 602, b"mV"),
        *[("f", gain, 1.0) for gain in (730, 922, 1050)],
        ("8s", 1346, b"pA"),
        *[("h", switch, 1) for switch in (2296, 2300, 2308)],
        ("f", 2348, -50.0),
        ("f", 2428, increment),
        ("i", 2508, 20),
    ]:
        struct.pack_into("<" + form, header, offset, *values)
    path.write_bytes(header + sweeps.astype("<i2").tobytes())


def test_abf1_with_its_stored_stimulus(tmp_path):
    path, sweeps = tmp_path / "cell.abf", np.arange(256).reshape(2, 128)
    step = np.r_[np.zeros(2), np.ones(20), np.zeros(106)]  # 1/64 of a sweep comes before epochs.
    write_abf1(path, sweeps, increment=0)
    found = read_response(path)
    np.testing.assert_array_equal(found.response, sweeps)
    np.testing.assert_array_equal(found.stimulus, -50 * step)
    np.testing.assert_allclose(found.time, np.arange(128) / 1000)
    assert (found.stimulus_unit, found.response_unit) == ("pA", "mV")

    write_abf1(path, sweeps, increment=10)
    with pytest.raises(InputError, match="--sweep"):
        read_response(path)
    with pytest.raises(InputError, match="--sweep"):
        read_response(path, on=0.002)
    np.testing.assert_array_equal(read_response(path, sweep=1).stimulus, -40 * step)
    assert read_response(path, sweep="all").stimulus.shape == (2, 128)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="truncated"):
        read_response(path)


def test_abf2_matches_its_export(shared):
    folder = shared / "data" / "responses"
    abf, csv = (read_response(folder / f"cclamp_sag.{kind}", sweep=0) for kind in ("abf", "csv"))
    samples = np.rint(csv.time * 20_000).astype(int)
    np.testing.assert_allclose(abf.response[:, samples], csv.response, atol=1e-3)
    np.testing.assert_array_equal(abf.stimulus[samples], csv.stimulus)


def test_readers_load_no_jax_and_change_no_numpy_setting(tmp_path):
    write_abf1(tmp_path / "cell.abf", np.zeros((1, 128)), 0)
    program = (
        "import sys, numpy, pcdyn; before = numpy.get_printoptions(); pcdyn.read_events; "
        "pcdyn.read_response(sys.argv[1]); "
        "assert 'jax' not in sys.modules and numpy.get_printoptions() == before"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "cell.abf"], check=True)
