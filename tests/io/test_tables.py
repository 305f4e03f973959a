import pickle

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pcdyn as pc
from pcdyn.core.errors import InputError
from pcdyn.io import describe, read_response, reading

TIME, STIMULUS, RESPONSE = [0, 0.5, 1, 1.5], [0, 1, 1, 0], [-1.25, 2.5, 30.75, 4]
ROWS = list(zip(TIME, STIMULUS, RESPONSE, strict=True))
BODY = "".join(f"{t},{s},{r}\n" for t, s, r in ROWS)
PLAIN = "time_s,stimulus_pA,response_mV\n" + BODY
BARE = {"time": 1, "response": 2, "time_unit": "s", "on": 1}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "cell.csv").write_bytes(text.encode(encoding))
        return read_response(tmp_path / "cell.csv", **options)

    return read


def assert_plain(found):
    np.testing.assert_allclose(found.time, TIME)
    np.testing.assert_allclose(found.stimulus, STIMULUS)
    np.testing.assert_allclose(found.response, [RESPONSE])


SAVED = {
    "plain": PLAIN,
    "windows": PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": "# Time (s)  Stimulus (pA)  Vm (mV)\n" + BODY.replace(",", "   "),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "quoted commas": "t/s,stim,v\n"
    + "".join(f'"{t}";{s};"{r}"\n' for t, s, r in ROWS).replace(".", ",").replace(";", ","),
    "titles": "Cell 3, day 2\nGain,10,20\n\n" + PLAIN + ",,\nEnd of export\n",
    "empty rows": PLAIN.replace("\n", "\n\n"),
    "capitals": PLAIN.upper(),
    "units row": "Time,Stimulus,Vm\n(s),(pA),(mV)\n" + BODY,
    "milliseconds": "TimeMs,cmd,rate\n" + "".join(f"{t * 1000},{s},{r}\n" for t, s, r in ROWS),
    "reordered": "Response,note,Input,t [s]\n" + "".join(f"{r},ok,{s},{t}\n" for t, s, r in ROWS),
    "index column": ",time_s,stim,response\n" + "".join(f"7,{t},{s},{r}\n" for t, s, r in ROWS),
    "booleans": "t_s,stim,v\n" + "".join(f"{t},{bool(s)},{r}\n" for t, s, r in ROWS),
    "dashes for units": "time_s,stim,v\ns,-,-\n" + BODY,
    "remarks": "time_s,stim,v,remarks\n" + BODY.replace("\n", ",ok\n"),
    "totals": "cell,time_s,stim,v\n" + "".join(f"a,{x}\n" for x in BODY.split()) + "Total,3,2,36",
    "spaces and decimal commas": PLAIN.replace(",", " ").replace(".", ","),
    "channels in rows": "Title\ntime_s,0,0.5,1,1.5,\nstim,0,1,1,0,\nCz,-1.25,2.5,30.75,4,\n",
    "rows with commas": "time_s;0;0,5;1;1,5\nstim;0;1;1;0\nCz;-1,25;2,5;30,75;4",
    "a note on times": "Time window,0,2\nwho,time_s,stim,v\n"
    + "A,".join(["", *BODY.splitlines(True)]),
    "minus sign": PLAIN.replace("-", "−"),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(read, form):
    assert_plain(read(SAVED[form]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    text = "time (µs),stimulus (µA),response (°C)\n"
    found = read(text + "".join(f"{t * 1e6},{s},{r}\n" for t, s, r in ROWS), encoding)
    assert_plain(found)
    assert (found.stimulus_unit, found.response_unit) == ("µA", "°C")


@pytest.mark.parametrize("names", ["trial 1,trial 2", "cell_1,cell_2", "1,2"])
def test_trials_as_columns_with_missing_cells(read, names):
    found = read(f"time_s,stim,{names}\n0,0,1,5\n1,1,,6\n2,1,3,n/a\n3,0,4,8\n")
    np.testing.assert_array_equal(found.response, [[1, np.nan, 3, 4], [5, 6, np.nan, 8]])
    assert found.trials == tuple(names.split(","))


def test_trials_in_long_form_share_one_time_axis(read):
    text = "trial,time_s,stim,v\na,0,0,1\na,1,1,2\na,2,1,3\nb,0,0,4\nb,2,2,5\n"
    found = read(text)
    np.testing.assert_array_equal(found.response, [[1, 2, 3], [4, np.nan, 5]])
    np.testing.assert_array_equal(found.stimulus, [[0, 1, 1], [0, 0, 2]])
    np.testing.assert_array_equal(read(text, sweep=1).response, [[4, 5]])


def test_options_settle_what_the_file_does_not(read):
    assert_plain(read(BODY, time=1, stimulus="2", response=3, time_unit="s"))
    assert read("Rate,0.5\n0,4\n1,5\n2,6\n", **BARE).response.tolist() == [[4, 5, 6]]
    assert_plain(read("t (s),I (pA),V (mV)\n" + BODY, stimulus="i"))
    assert_plain(read("t (s),a,b\n" + BODY, response="b", on=0.5, off=1.5))
    assert_plain(read("s 0 0.5 1 1.5\ncmd 0 1 1 0\nv -1.25 2.5 30.75 4", time="s"))
    assert read("t (s),a,b\n" + BODY, response="a,b", on=0.5).trials == ("a", "b")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (BODY, {}, "time="),
        ("time,stim,v\n" + BODY, {}, "time_unit="),
        ("time (10 ms),stim,v\n" + BODY, {}, "time_unit="),
        ("time_s,current,voltage\n" + BODY, {}, "stimulus=.*on="),
        ("time_s,response_mean,response_sem\n" + BODY, {"on": 1}, "response="),
        (PLAIN, {"response": "rate"}, "names none.*response_mV"),
        (PLAIN, {"on": 500}, "in seconds"),
        (PLAIN, {"on": 1, "off": 0.5}, "increasing"),
        (PLAIN, {"off": 1}, "needs on="),
        (PLAIN, {"sweep": 1}, "from 0 to 0"),
        (PLAIN + "1,0,2\n", {}, "backwards at line 6"),
        (PLAIN.replace("-1.25", "about 1"), {}, "Line 2.*'about 1'"),
        (PLAIN.replace("2.5", "inf"), {}, "Line 3.*finite"),
        (PLAIN.replace(".", ","), {}, "semicolons"),
        ("t_ms\tstim\tv\n900\t0\t1\n1,000\t1\t2\n", {}, "Line 3.*'1,000'"),
        ("t_s stim v\n0 0 1\n1 2\n2 1 3\n3 1 3\n", {}, "Line 3 has fewer"),
        ("t_s,stim,v\n0,,1\n1,1,2\n2,,3\n3,,1\n", {}, "stimulus is empty"),
        ("#REF!,0.5\n" + "1,2.5\n" * 3, BARE, "Line 1.*'#REF!'"),
        ("0,5;1\n1.000,5;2\n2.000,5;3\n3.000,5;4\n", BARE, "Line 2.*'1.000,5'"),
        ("t_s\tv\n0 s\t1.5\n1 s\t2.5\n2 s\t3.5\n", {"on": 1}, "Line 2.*'0 s'"),
        ("time_s,0,1,2\nCz,4,x,5\n", {"on": 1}, "Column 3, in 'Cz'"),
        ("\n".join(" ".join(map(str, range(n, 50 + n))) for n in range(3)), BARE, "Transpose"),
        ("who,t_s,v\nA,0,1\nA,1,2\nB,0,3\n", {"on": 1, "response": "v"}, "4.*'who' changes"),
        (PLAIN, {"on": -5}, "never changes"),
        ("time_s,stim,v\n", {}, "no rows"),
        ("", {}, "empty"),
        ("\0\1\2", {}, "neither text"),
    ],
)
def test_refusals_name_the_cause(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CELLS", 10)
    with pytest.raises(InputError, match="limit is 10 cells"):
        read(PLAIN)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    values=st.lists(st.floats(-1e9, 1e9, allow_subnormal=False), min_size=3, max_size=8),
    separator=st.sampled_from(",;\t| "),
    comma=st.booleans(),
)
def test_any_numbers_survive_any_separator(tmp_path_factory, values, separator, comma):
    lines = [("time_s", "v")] + [(f"{n / 2}", repr(value)) for n, value in enumerate(values)]
    text = "\n".join(map(separator.join, lines))
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text(text.replace(".", ",") if comma and separator != "," else text)
    np.testing.assert_allclose(read_response(path, on=0.5).response, [values], 1e-11, 1e-15)


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "cell.xlsx"
    book.active.append(["Notes on this cell"])
    sheet = book.create_sheet("first")
    for row in [["Title"], [], [None, "Time\n(s)", "Stimulus", "Vm"], *[[None, *r] for r in ROWS]]:
        sheet.append(row)
    book.save(path)
    assert_plain(read_response(path))
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="sheet="):
        read_response(path)
    assert_plain(read_response(path, sheet="first"))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="truncated"):
        read_response(path)


def test_units_are_read_from_names_or_from_their_own_row(read):
    for header in "t,stim,v\ns,-,mV\n", "t (s),stim,v （mV）\n", "t s,stim,Vm m V\n":
        found = read(header + BODY)
        assert (found.stimulus_unit, found.response_unit) == ("", "mV")


@pytest.mark.parametrize(
    "header",
    [
        "Time (ms),Current (pA),Voltage (mV)",
        "time_ms,current_pA,voltage_mV",
        "Time,Current,Voltage\nms,pA,mV",
        "t (ms),I (n A),Vm / mV",
        "time (µs),current (µA/cm2),EEG (µV)",
        "time_s,stimulus_Hz,rate_spikes_per_s",
        "time_s,conductance_mS,response_nS",
        "time (s),sound pressure (Pa),slope (mV/ms)",
        "time (s),light (a.u.),lifetime (ns)",
        "time (s),command (V),resistance (MOhm)",
        "time_s,command_uV,I_Na",
    ],
)
def test_a_header_in_capitals_gives_the_same_units(read, header):
    clean = read(f"{header}\n{BODY}", stimulus=2, response=3)
    found = read(f"{header.upper()}\n{BODY}", stimulus=2, response=3)
    assert clean.stimulus_unit
    assert (found.stimulus_unit, found.response_unit) == (clean.stimulus_unit, clean.response_unit)
    np.testing.assert_array_equal(found.time, clean.time)


@pytest.mark.parametrize(
    "name, unit",
    [("VM (µV)", "µV"), ("RESPONSE (MM)", "MM"), ("RESPONSE (MS)", "MS"), ("Beam (MV)", "MV")],
)
def test_a_unit_in_doubt_or_in_a_name_with_small_letters_stays_as_written(read, name, unit):
    assert read(f"TIME_S,STIM,{name}\n{BODY}").response_unit == unit


def test_more_trials_than_samples_stay_columns(read):
    values = np.arange(360).reshape(12, 30)
    lines = [["time_s", *range(1, 31)], *([n, *row] for n, row in enumerate(values))]
    found = read("\n".join(",".join(map(str, line)) for line in lines), on=3)
    np.testing.assert_array_equal(found.response, values.T)


@pytest.mark.parametrize("name", ["sweeps.atf", "sweeps.dat", "sweeps"])
def test_describe_knows_a_table_under_any_name(tmp_path, name):
    head = 'ATF\t1.0\n1\t2\n"Comment="\n"Time (s)"\t"Trace #1 (pA)"\n'
    (tmp_path / name).write_text(head + "0\t4\n0.5\t5\n1\t6\n")
    assert describe(tmp_path / name)["channels"] == ["Time (s)", "Trace #1 (pA)"]
    assert read_response(tmp_path / name, on=0.5).response.tolist() == [[4, 5, 6]]


@pytest.mark.parametrize(("first", "off"), [(0, None), (0, 80), (1, None), (7, 81)])
def test_an_epoch_with_nothing_before_its_onset_keeps_its_time_origin(read, first, off):
    def step(ms):
        age = np.maximum(ms - 3, 0) / 20
        return 1 - np.exp(-0.6 * age) * (np.cos(0.8 * age) + 0.75 * np.sin(0.8 * age))

    ms = first + 2.0 * np.arange(100)
    response = step(ms) - (step(ms - off) if off else 0)
    response += np.random.default_rng(0).normal(0, 0.001, len(ms))
    text = "time_ms,v\n" + "".join(f"{t},{y}\n" for t, y in zip(ms, response, strict=True))
    data = read(text, on=0.0, off=off and off / 1000)
    np.testing.assert_allclose(data.response[np.isfinite(data.response)], response)
    fit = pc.compare(data.time, data.stimulus, data.response, readout="state").massive
    assert (fit.mass, fit.friction) == pytest.approx((4e-4, 0.024), rel=0.02)
    assert fit.delay == pytest.approx(0.003, abs=3e-4)


def test_a_real_epoch_from_its_onset(shared):
    path = shared / "data" / "evoked" / "tap_meg.txt"
    data = read_response(path, time=1, response=2, time_unit="ms", on=0.0)
    fit = pc.compare(data.time, data.stimulus, data.response).massive
    assert (fit.friction, fit.r2) == pytest.approx((0.0111, 0.9175), abs=1e-4)


def test_only_a_file_that_an_option_can_settle_is_described(tmp_path):
    path = tmp_path / "cell.csv"
    path.write_text("time,stim,v\n0,0,1\n1,1,2\n")
    needs = describe(path)["needs"]
    assert needs.endswith('Give time_unit="s" or time_unit="ms".')
    assert pickle.loads(pickle.dumps(needs)).values == ("time",)
    for name in "v --on", "v on=":
        path.write_text(f"time_s,stim,{name}\n0,0,1\n1,1,2\n2,1,oops\n3,1,2\n")
        with pytest.raises(InputError, match="'oops' is not"):
            describe(path)


def test_a_response_converts_to_a_table(tmp_path):
    path = tmp_path / "cell.csv"
    path.write_text("time_s,stim,trial 1,trial 2\n0,0,1,2\n1,5,3,4\n")
    table = read_response(path).to_pandas()
    assert table.loc["trial 2"].to_dict("list") == {"stimulus": [0, 5], "response": [2, 4]}


def test_a_step_between_samples_keeps_its_length(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("time (s),response\n" + "".join(f"{n / 125},{n % 3}\n" for n in range(60)))
    data = pc.read_response(path, on=0.082, off=0.3)
    np.testing.assert_allclose(data.stimulus[[9, 10, 11, 36, 37, 38]], [0, 0.75, 1, 1, 0.5, 0])
    assert data.stimulus.sum() / 125 == pytest.approx(0.3 - 0.082)
