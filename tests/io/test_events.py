"""`read_events` on every format, whole and damaged."""

import json
import struct
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcdyn.core.errors import InputError
from pcdyn.io import describe, read_events
from pcdyn.io.events import arrays, evt3, nmnist, recording, sorting

HEIGHT, WIDTH = 20, 30
RNG = np.random.default_rng(0)
T = np.cumsum(RNG.integers(1, 300, 200))
X, Y, P = (RNG.integers(0, n, 200) for n in (WIDTH, HEIGHT, 2))
EVENTS = list(zip(*(column.tolist() for column in (T, X, Y, P)), strict=True))


def structured(t=T, x=X, y=Y, p=P):
    return np.rec.fromarrays([x, y, t, p], names="x,y,t,p")


# The binary formats are written here from their specifications, apart from AEDAT's flatbuffers.
def write_evt2(path, header=b"% evt 2.0\n% geometry 30x20\n"):
    """Words of 32 bits, whose top 4 are the type. An event's type is its polarity."""
    time_high = 0x8
    words = []
    for t, x, y, p in EVENTS:
        high_time, low_time = divmod(t, 2**6)
        words.append(time_high << 28 | high_time)
        words.append(p << 28 | low_time << 22 | x << 11 | y)
    path.write_bytes(header + np.array(words, "<u4").tobytes())


def write_evt3(path, events=EVENTS):
    """Words of 16 bits, whose top 4 are the type."""
    time_high, time_low, address_y, address_x = 0x8, 0x6, 0x0, 0x2
    words = []
    for t, x, y, p in events:
        high_time, low_time = divmod(t, 2**12)
        words.append(time_high << 12 | high_time % 2**12)
        words.append(time_low << 12 | low_time)
        words.append(address_y << 12 | y)
        words.append(address_x << 12 | p << 11 | x)
    path.write_bytes(b"% evt 3.0\n% end\n" + np.array(words, "<u2").tobytes())


def write_dat(path):
    """Two words of 32 bits: the time, and then 4 bits of polarity and 14 each of y and x."""
    header = b"% Version 2\n% Width 30\n% Height 20\n"
    event_type_and_size = b"\x0c\x08"
    words = np.array([(t, p << 28 | y << 14 | x) for t, x, y, p in EVENTS], "<u4")
    path.write_bytes(header + event_type_and_size + words.tobytes())


def write_es(path):
    """A byte with the µs since the last event and the polarity, then x, and y from the bottom."""
    version, dvs_type = b"\2\0\0", b"\1"
    overflow_byte, overflow_us = b"\xff", 127
    data = b"Event Stream" + version + dvs_type + struct.pack("<HH", WIDTH, HEIGHT)
    previous = 0
    for t, x, y, p in EVENTS:
        overflows, rest = divmod(t - previous, overflow_us)
        data += overflow_byte * overflows
        data += struct.pack("<BHH", rest << 1 | p, x, HEIGHT - 1 - y)
        previous = t
    path.write_bytes(data)


def write_aedat4(path):
    import faery

    events = np.array(EVENTS, faery.EVENTS_DTYPE)
    faery.events_stream_from_array(events, (WIDTH, HEIGHT)).to_file(path)


def write_nmnist(path):
    """A byte each of x and y, then a bit of polarity and 23 bits of time."""
    records = [bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for t, x, y, p in EVENTS]
    path.write_bytes(b"".join(records))


def text(line, header="", encoding="utf-8"):
    """A function that writes the events as text, each formatted by `line`."""

    def write(path):
        rows = (line.format(t=t, s=t / 1e6, ms=t / 1e3, x=x, y=y, p=p) for t, x, y, p in EVENTS)
        path.write_text(header + "\n".join(rows), encoding)

    return write


def hdf5(datasets, **attributes):
    """A function that writes these datasets, by path, and these attributes of the file."""

    def write(path):
        with h5py.File(path, "w") as file:
            file.update(datasets)
            file.attrs.update(attributes)

    return write


def grouped(group, **columns):
    return {f"{group}/{name}": values for name, values in columns.items()}


SENSOR = (HEIGHT, WIDTH)
# By file name: the function that writes `EVENTS` to it, and the sensor that it then states.
FORMATS = {
    "evt2.raw": (write_evt2, SENSOR),
    "sizeless.raw": (lambda path: write_evt2(path, b"% evt 2.0\n"), None),
    "evt3.RAW": (write_evt3, None),
    "a.dat": (write_dat, SENSOR),
    "a.es": (write_es, SENSOR),
    "a.aedat4": (write_aedat4, SENSOR),
    "a.bin": (write_nmnist, (34, 34)),
    "seconds.txt": (text("{s:.9f} {x} {y} {p}"), None),
    "sized.txt": (text("{s:.9f} {x} {y} {p}", "30 20\n"), SENSOR),
    "prophesee.csv": (text("{x},{y},{p},{t}"), None),
    "trailing.csv": (text("{x},{y},{p},{t},"), None),
    "indented.csv": (text(";{t};{x};{y};{p};", ";30;20;;;\n"), SENSOR),
    "tonic.csv": (text("{x},{y},{t},{p}"), None),
    "faery.csv": (text("{t},{x},{y},{p}", "t,x@30,y@20,on\n"), SENSOR),
    "excel.csv": (text("{p};{y};{x};{ms}", "Title\nPolarity;Y;X;Time (ms)\n", "utf-16"), None),
    "pcl.h5": (hdf5(grouped("events", t=T, x=X, y=Y, p=P, c=0 * P)), None),
    "signed.hdf5": (hdf5(grouped("raw_events", ts=T / 1e6, xs=X, ys=Y, ps=2 * P - 1)), None),
    "compound.h5": (hdf5({"CD/events": structured()}, height=20, width=30), SENSOR),
    "pcl.npz": (lambda path: np.savez(path, T, X, Y, P, 0 * P), None),
    "named.npz": (lambda path: np.savez_compressed(path, p=P > 0, y=Y, x=X, t=T), None),
    "one.npz": (lambda path: np.savez(path, structured()), None),
    "one.npy": (lambda path: np.save(path, structured()), None),
}


def written(folder, name):
    write, _ = FORMATS[name]
    write(folder / name)
    return folder / name


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_events(tmp_path, name):
    found = read_events(written(tmp_path, name))
    assert found.to_array().tolist() == EVENTS
    assert found.sensor == FORMATS[name][1]
    assert describe(tmp_path / name)["on_events"] == P.sum()


@pytest.mark.parametrize(
    "name", sorted(set(FORMATS) - {"prophesee.csv", "trailing.csv", "excel.csv"})
)
def test_a_truncated_file_is_refused(tmp_path, name):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[: 1500 if name == "a.aedat4" else -3])
    with pytest.raises(InputError, match=f"{name}.*truncated"):
        read_events(path).summary()


@pytest.mark.parametrize("name", ["evt2.raw", "a.dat", "a.es", "a.aedat4", "faery.csv", "pcl.npz"])
def test_a_damaged_file_is_read_or_refused(tmp_path, name):
    path = written(tmp_path, name)
    rng = np.random.default_rng(1)
    refused = 0
    whole = np.fromfile(path, np.uint8)
    for _ in range(30):
        damaged = whole.copy()
        damaged[rng.integers(len(whole), size=4)] = rng.integers(256, size=4)
        damaged.tofile(path)
        try:
            found = read_events(path)
            events = found.to_array()
        except InputError:
            refused += 1
        else:
            assert (np.diff(events["t"]) >= 0).all()
            assert found.sensor is None or events["x"].max() < found.sensor[1]
    assert refused


@pytest.mark.parametrize(
    ("name", "figures"),
    {
        "evl_sample.aedat4": (6676, 3563, 1589163147368868, 1589163147538809, 346, 260),
        "gen3_evt2.raw": (521252, 185861, 913716224, 913812095, None, None),
        "ncars.dat": (2009, 1350, 0, 99952, None, None),
        "dvs.es": (473225, 270001, 0, 999000, 320, 240),
        "slider_depth.txt": (50000, 21147, 3811, 174156, None, None),
        "evl_event.hdf5": (17, 0, 0, 5748, None, None),
        "nmnist": (2477673, 1234372, 1, 315109, 34, 34),
    }.items(),
)
def test_real_recordings(shared, name, figures):
    found = describe(shared / "data" / "events" / name)
    keys = ("events", "on_events", "first_us", "last_us", "width", "height")
    assert tuple(found[key] for key in keys) == figures


@pytest.mark.parametrize("chunk", [3, 1000])
@pytest.mark.parametrize(
    "ticks",
    [
        [4093, 4094, 4095, 4096],
        [4094, 4095, 4096, 4097],
        [4095, 4096, 4096],
        [4093, 4094, 4096, 4097],
        [4095, 4097, 5000],
        [4000, 4100, 6000, 8000, 8200],
    ],
)
def test_evt3_times_wherever_the_clock_goes_round(tmp_path, monkeypatch, ticks, chunk):
    monkeypatch.setattr(evt3, "CHUNK", chunk)
    events = [(4096 * tick + 7 * n, n, 2 * n, n % 2) for n, tick in enumerate(ticks)]
    write_evt3(tmp_path / "a.raw", events)
    assert read_events(tmp_path / "a.raw").to_array().tolist() == events


@pytest.mark.parametrize("chunk", [1, 2, 1000])
def test_nmnist_overflow_records_advance_the_clock(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(nmnist, "CHUNK", chunk)
    overflow = [0, 240, 0, 0, 0]
    records = [1, 2, 128, 31, 0], overflow, [3, 4, 0, 0, 5], overflow, overflow, [5, 6, 128, 0, 1]
    np.array([*records, overflow], np.uint8).tofile(tmp_path / "a.bin")
    found = read_events(tmp_path / "a.bin").to_array().tolist()
    assert found == [(7936, 1, 2, True), (8197, 3, 4, False), (24577, 5, 6, True)]


LATE = 51_000_000_007
UNTIMED = {"x": X, "y": Y, "p": P}
OFFSET = {
    "dsec.h5": hdf5(grouped("events", t=T.astype("u4"), **UNTIMED) | {"t_offset": LATE}),
    "beside.h5": hdf5(grouped("a/b", t=T.astype("u8"), t_offset=[float(LATE)], **UNTIMED)),
    "attribute.h5": hdf5({"CD/events": structured()}, t_offset=LATE),
    "seconds.h5": hdf5({"t": np.float32(T / 1e6), "t_offset": LATE / 1e6, **UNTIMED}),
    "named.npz": lambda path: np.savez(path, t=T.astype("u4"), t_offset=LATE, **UNTIMED),
    "one.npz": lambda path: np.savez(path, structured(), t_offset=LATE),
}


@pytest.mark.parametrize("name", OFFSET)
def test_a_time_offset_is_added(tmp_path, name):
    OFFSET[name](tmp_path / name)
    np.testing.assert_array_equal(read_events(tmp_path / name).to_array()["t"], T + LATE)


@pytest.mark.parametrize(
    ("t", "offset", "message"),
    [(T / 1e6, LATE, "units may differ"), (T, 1.5, "units may differ"), (T, [1, 2], "one number")],
)
def test_an_unclear_time_offset_is_refused(tmp_path, t, offset, message):
    hdf5({"t": t, "t_offset": offset, **UNTIMED})(tmp_path / "a.h5")
    with pytest.raises(InputError, match=message):
        describe(tmp_path / "a.h5")


@pytest.mark.parametrize("crop", [(2, 5, 9, 12), "12x9+5+2"])
def test_cropping_and_downsampling(crop):
    found = read_events(structured(), crop=crop, downsample=2)
    inside = [(t, x - 5, y - 2, p) for t, x, y, p in EVENTS if 5 <= x < 17 and 2 <= y < 11]
    assert found.to_array().tolist() == [(t, x // 2, y // 2, p) for t, x, y, p in inside]
    assert found.sensor == (5, 6)


def test_as_an_input_on_comes_before_off():
    events = structured([1589163147368868, 1589163147370368], [2, 0], [1, 0], [1, 0])
    found = read_events(events, sensor="3x2").to_input()
    np.testing.assert_array_equal(found.times(), [0, 1.5])
    where = np.unravel_index(found.channels, (2, 3, 2))
    assert np.transpose(where).tolist() == [[1, 2, 0], [0, 0, 1]]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), chunk=st.integers(1, 80))
def test_slight_disorder_is_sorted_across_chunks(seed, chunk):
    t = 50 * T + np.random.default_rng(seed).integers(0, 100_000, len(T))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "CHUNK", chunk)
        patch.setattr(sorting, "CHUNK", chunk)
        found = read_events(structured(t)).to_array().tolist()
    assert found == sorted(zip(t, X, Y, P, strict=True), key=lambda event: event[0])


def test_memory_does_not_grow_with_length(tmp_path):
    def peak(count):
        zeros = np.zeros(count, np.uint8)
        np.savez(tmp_path / "long.npz", t=np.arange(count), x=zeros, y=zeros, p=zeros)
        tracemalloc.start()
        assert read_events(tmp_path / "long.npz").summary()["events"] == count
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert peak(6_000_000) < 1.1 * peak(1_500_000)


def test_two_cameras_need_a_choice(tmp_path):
    np.savez(tmp_path / "stereo.npz", T, X, Y, P, T % 2)
    with pytest.raises(InputError, match="camera="):
        read_events(tmp_path / "stereo.npz").summary()
    right = read_events(tmp_path / "stereo.npz", camera=1).to_array()
    assert right.tolist() == [event for event in EVENTS if event[0] % 2]


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (structured(), {"sensor": (20, 25)}, "outside the pixels of the 25x20 sensor"),
        (structured(x=X - 1), {}, "x=-1"),
        (structured(x=X + 0.5), {}, "outside the pixels"),
        (structured(p=2 * P), {}, "Polarity"),
        (structured(t=T * np.nan), {}, "finite"),
        (structured(t=-100 * T), {}, "Time goes back"),
        (structured(t=T / 1000), {}, "time_unit="),
        (structured(t=T + 1589163147368868000), {}, "time_unit="),
        (structured(), {"camera": 1}, "no events from camera 1"),
        (structured(), {"sensor": "640"}, "WIDTHxHEIGHT"),
        (structured(), {"sensor": "30x20", "crop": "10x10+21+0"}, "outside the 30x20"),
        (structured(), {"downsample": 0}, "downsample="),
        (np.zeros((5, 4)), {}, "fields named"),
        ([1, 2], {}, "path of a file"),
    ],
)
def test_unusable_events(events, options, message):
    with pytest.raises(InputError, match=message):
        read_events(events, **options).summary()


@pytest.mark.parametrize(
    ("line", "first", "message"),
    [
        ("{x},{y},{p},{t}", "about 9,4,1,0", "Line 1.*'about 9'"),
        ("{x},{y},{p},{t}", "9,#DIV/0!,1,0", "Line 1.*'#DIV/0!'"),
        ("{x},{y},{p},{t}", "9,,1,0", "Line 1 lacks a value for y"),
        ("{t},{x},{y},", "t,x,y,p", "Line 2 lacks a value for p"),
    ],
)
def test_a_spoilt_line_of_text_is_named(tmp_path, line, first, message):
    text(line, first + "\n")(tmp_path / "a.csv")
    with pytest.raises(InputError, match=message):
        describe(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("line", "header"), [("{t},{p},{p},{p}", "time_ms,1,2,3\n"), ("{t},{p},{x},", "")]
)
def test_a_response_is_not_taken_for_events(tmp_path, line, header):
    text(line, header)(tmp_path / "a.csv")
    assert describe(tmp_path / "a.csv")["kind"] == "response"


def test_a_sensor_size_is_never_invented(tmp_path):
    found = read_events(written(tmp_path, "sizeless.raw"))
    assert (found.summary()["width"], found.summary()["extent_width"]) == (None, WIDTH)
    with pytest.raises(InputError, match="sensor="):
        found.to_input()
    with pytest.raises(InputError, match="Its sensor is 30x20"):
        read_events(written(tmp_path, "evt2.raw"), sensor="640x480")


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.bag", b"#ROSBAG"), ("a.aedat", b"#!AER-DAT2.0\r\n"), ("a.raw", b"% evt 2.1\n")],
)
def test_other_formats_get_advice(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="onvert it"):
        read_events(tmp_path / name)


def test_files_that_promise_what_they_do_not_hold(tmp_path, monkeypatch):
    np.savez(tmp_path / "pickled.npz", np.array([{}]))
    with pytest.raises(InputError, match="pickled"):
        read_events(tmp_path / "pickled.npz").summary()
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        for name in "txyp":
            file.create_dataset(name, (10**13,), "i8", chunks=(1000,))
    with pytest.raises(InputError, match="longer than"):
        read_events(tmp_path / "hollow.h5")
    linked = {
        name: h5py.ExternalLink(written(tmp_path, "pcl.h5"), f"events/{name}") for name in "txyp"
    }
    hdf5(linked)(tmp_path / "linked.h5")
    with pytest.raises(InputError, match="another file"):
        read_events(tmp_path / "linked.h5")
    monkeypatch.setattr(recording, "MAX_IN_MEMORY", 100)
    with pytest.raises(InputError, match="chunks"):
        read_events(structured()).to_array()


def test_a_blosc_compressed_file_is_read_by_the_command_line(tmp_path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    path = tmp_path / "dsec.h5"
    t = np.arange(5000)
    with h5py.File(path, "w") as file:
        for name, values in {"t": t, "x": t % 7, "y": t % 5, "p": t % 2}.items():
            file.create_dataset(f"events/{name}", data=values, **hdf5plugin.Blosc(cname="zstd"))
    command = [sys.executable, "-c", "from pcdyn.cli import main; main()", "info", path, "--json"]
    found = json.loads(subprocess.check_output(command))
    assert [found[key] for key in ("events", "on_events", "last_us")] == [5000, 2500, 4999]


def test_events_convert_to_a_table():
    events = np.rec.fromarrays([[9, 4], [1, 2], [3, 4], [1, 0]], names="t,x,y,p")
    table = read_events(events).to_pandas().to_dict("list")
    assert table == {"t": [4, 9], "x": [2, 1], "y": [4, 3], "on": [False, True]}
