import io
import sys
import time

import pytest

from pcdyn import cli


@pytest.fixture(autouse=True)
def no_lasting_settings(monkeypatch):
    monkeypatch.setattr(cli, "use_compilation_cache", lambda: None)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)


def test_an_interrupt_that_python_drops_still_stops_the_command(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def command():
        Interrupted()
        for _ in range(1000):
            time.sleep(0.01)

    monkeypatch.setattr(cli, "app", command)
    with pytest.raises(KeyboardInterrupt):
        cli.main()


@pytest.mark.parametrize(
    ("name", "message"), [("\x1b[31m<b>.csv", "?[31m<b>.csv"), ("x" * 300, "Check the path")]
)
def test_a_bad_path_gives_one_plain_line(name, message, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["pcdyn", "info", name])
    with pytest.raises(SystemExit) as stopped:
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert message in line


def test_a_letter_that_the_terminal_lacks_is_spelt_out(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(cli, "app", lambda: print("3 µV", end=""))
    cli.main()
    assert terminal.buffer.getvalue() == rb"3 \xb5V"
