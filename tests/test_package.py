import subprocess
import sys

import pytest


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, check=True, text=True
    )
    return set(done.stdout.split())


def test_simulating_loads_no_plotting_table_or_command_line_library():
    code = "import jax\nbefore = dict(jax.config.values)\nimport pcdyn as pc\n"
    code += "pc.simulate, pc.Hierarchy, pc.Circuit\n"
    code += "assert before.items() <= jax.config.values.items()"
    assert not loaded_after(code) & {"matplotlib", "pandas", "typer", "sklearn", "bokeh"}


def test_help_loads_nothing_heavy():
    code = "from pcdyn.cli import app\napp(['--help'], standalone_mode=False)"
    assert not loaded_after(code) & {"jax", "numpy", "matplotlib", "pandas"}


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    from pcdyn.core.errors import InputError, import_extra

    monkeypatch.setitem(sys.modules, "faery", None)
    with pytest.raises(InputError, match=r'pip install "\.\[events\]"'):
        import_extra("faery", "events")
