import json
import sys

import pytest

from pcdyn import cli


@pytest.fixture
def reproduce(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "use_compilation_cache", lambda: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["pcdyn", "reproduce", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.mark.slow
def test_the_step_response_is_printed_saved_and_resumed(reproduce, tmp_path):
    command = "step-response", "--seeds", "3-4,7", "--jobs", "1", "--out", "out"
    status, out, _ = reproduce(*command, "--json")
    printed = json.loads(out)
    assert status == 0
    assert printed == json.loads((tmp_path / "out/results.json").read_text())
    assert [run["seed"] for run in printed["runs"]] == printed["seeds"] == [3, 4, 7]
    assert printed["runs"][0]["damping_ratio"] == pytest.approx(1.4709, abs=1e-4)
    assert printed["runs"][0]["modal_damping_ratios"] == pytest.approx([1.3917, 3.3681], abs=1e-4)
    assert all(criterion["passed"] for criterion in printed["criteria"])
    assert "1.4709" in (tmp_path / "out/report.html").read_text()
    assert "0 new, 3 reused" in reproduce(*command)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["step-response", "colum-lif"], "Did you mean 'column-lif'"),
        *((["--seeds", text], "Cannot read the seeds") for text in ("", "a", "3-1", "1,,2", "-1")),
        (["--seeds", "1-3,2"], "listed twice"),
        (["--seeds", "0-999999999"], "10,000 seeds"),
        (["--jobs", "0"], "at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(reproduce, tmp_path, arguments, message):
    status, out, error = reproduce(*arguments, "--out", "out")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_someone_elses_report_is_not_replaced(reproduce, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    status, _, error = reproduce("--out", ".")
    assert (status, (tmp_path / "report.html").read_text()) == (2, "mine")
    assert "did not write it" in error
