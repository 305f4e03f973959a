import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import pcdyn as pc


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


def test_every_type_that_a_public_function_takes_or_returns_is_exported():
    modules = [pc, *filter(inspect.ismodule, (getattr(pc, name) for name in pc.__all__))]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    hints = [x for f in filter(inspect.isfunction, public) for x in f.__annotations__.values()]
    for hint in hints:
        hints.extend(hint if isinstance(hint, list) else typing.get_args(hint))
    ours = {x for x in hints if inspect.isclass(x) and x.__module__.startswith("pcdyn")}
    assert pc.Comparison in ours
    assert ours <= set(filter(inspect.isclass, public))


def test_only_the_command_line_names_flags():
    package = Path(pc.__file__).parent
    files = [*package.rglob("*.py"), *package.rglob("*.html")]
    naming = {x.parent.name for x in files if re.search(r"(?<!-)--[a-z]", x.read_text("utf-8"))}
    assert naming == {"cli"}
