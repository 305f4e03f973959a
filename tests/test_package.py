import ast
import dataclasses
import graphlib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest

import pcdyn as pc


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, check=True, text=True
    )
    return set(done.stdout.split())


def public_objects():
    modules = [pc, *filter(inspect.ismodule, (getattr(pc, name) for name in pc.__all__))]
    return [getattr(module, name) for module in modules for name in module.__all__]


def public_constructors():
    """The names of the constructor's arguments, for each public module and named tuple."""
    return {
        kind: list(inspect.signature(kind).parameters)
        for kind in filter(inspect.isclass, public_objects())
        if issubclass(kind, eqx.Module | tuple)
    }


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
    public = public_objects()
    hints = [x for f in filter(inspect.isfunction, public) for x in f.__annotations__.values()]
    for hint in hints:
        hints.extend(hint if isinstance(hint, list) else typing.get_args(hint))
    ours = {x for x in hints if inspect.isclass(x) and x.__module__.startswith("pcdyn")}
    assert pc.Comparison in ours
    assert ours <= set(filter(inspect.isclass, public))


def test_the_constructors_in_core_show_only_what_a_user_gives():
    shown = {
        kind.__name__: arguments
        for kind, arguments in public_constructors().items()
        if kind.__module__.startswith("pcdyn.core.") and arguments
    }
    assert shown == {
        "Events": ["times", "channels", "size"],
        "Function": ["function", "edges", "max_step"],
        "Lag": ["time", "paths", "reads_input"],
        "Noise": ["mean", "std", "seed", "interval", "size"],
        "Output": ["path", "gain", "offset", "through", "delay"],
        "Poisson": ["rate_hz", "size", "seed"],
        "Pulses": ["onsets", "width", "amplitude"],
        "Recalled": ["now", "past"],
        "Result": ["ts", "recordings", "state", "stats"],
        "Sampled": ["ts", "values", "interpolation"],
        "State": ["flow", "held", "clock", "dt"],
        "Step": ["on", "off", "amplitude", "baseline"],
        "Triangle": ["width", "scale"],
    }


def test_no_model_or_input_shows_a_field_that_it_does_not_print():
    for kind, arguments in public_constructors().items():
        if issubclass(kind, eqx.Module):
            fields = dataclasses.fields(kind)
            internal = {x.name for x in fields if x.name.startswith("_") or not x.repr}
            assert not internal.intersection(arguments), kind


def test_internal_fields_survive_a_copy_and_a_saved_file(tmp_path):
    state = pc.State({"x": np.ones(1)}, origin={"p": np.ones(1)}, dithered=False)
    copied = dataclasses.replace(state, flow={})
    assert copied.origin is state.origin and not copied.dithered

    inputs = pc.Poisson(pc.Step(1.0)), pc.Poisson(5.0).counted(0.1), pc.Noise().over(0.0, 2.0)
    for given in inputs:
        pc.save(tmp_path / "input.pcdyn", given)
        assert eqx.tree_equal(pc.load(tmp_path / "input.pcdyn").model, given)


def test_the_modules_of_core_import_each_other_in_no_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    root = Path(pc.__file__).parents[1]
    imports = {}
    for file in (root / "pcdyn" / "core").rglob("*.py"):
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        imports[module] = set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imports[module].add(node.module)
                imports[module].update(f"{node.module}.{alias.name}" for alias in node.names)
    assert "pcdyn.core.exports" in imports["pcdyn.core.result"]
    graphlib.TopologicalSorter(imports).prepare()  # It raises an error that lists any circle.


def test_only_the_command_line_names_flags():
    package = Path(pc.__file__).parent
    files = [*package.rglob("*.py"), *package.rglob("*.html")]
    naming = {x.parent.name for x in files if re.search(r"(?<!-)--[a-z]", x.read_text("utf-8"))}
    assert naming == {"cli"}
