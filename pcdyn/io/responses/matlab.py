"""MATLAB files: the structures of EEGLAB, ERPLAB and FieldTrip, or else plain variables."""

import contextlib
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from pcdyn.core.errors import InputError
from pcdyn.io.reading import MAX_BYTES, shorten
from pcdyn.io.responses.eeg.eeglab import is_eeglab, is_erplab, read_eeglab, read_erplab
from pcdyn.io.responses.eeg.evoked import Block, Evoked
from pcdyn.io.responses.eeg.fieldtrip import is_fieldtrip, read_fieldtrip
from pcdyn.io.responses.tables.matlab_variables import as_table
from pcdyn.io.responses.tables.table import Table

# As many as the largest file holds in single precision, without compression.
_MAX_NUMBERS = MAX_BYTES // 4


def read_matlab(path: Path, time: Any = None) -> tuple[str, Evoked | Table]:
    """The program that wrote a MATLAB file, and what it holds. `time` may name a variable."""
    variables = _load(path)
    if is_eeglab(variables):  # EEGLAB saves the fields of its structure as variables.
        return "EEGLAB", Evoked([read_eeglab(path, variables)])
    if is_fieldtrip(variables) and {"dimord", "fsample"} & variables.keys():
        raise InputError("FieldTrip's structure was saved as its fields. Save it without -struct.")

    found = {name: _program(value) for name, value in variables.items()}
    programs = {name: program for name, program in found.items() if program}
    if "ERP" in programs:  # A saved workspace also has the epochs that these averages came from.
        programs = {name: x for name, x in programs.items() if x == "ERPLAB" and name != "ALLERP"}
    if not programs:
        for name, value in variables.items():
            if _holds_eeg(value):
                raise _not_alone(name)
        return "MATLAB", as_table(variables, time)

    blocks = []
    for name, program in programs.items():
        own = _blocks(path, name, variables[name], program)
        blocks += [replace(x, variable=name) for x in own] if len(programs) > 1 else own
    return ", ".join(sorted(set(programs.values()))), Evoked(blocks)


def _load(path: Path) -> dict[str, Any]:
    """The variables of a file of any version. A string, a date or a table is not decoded."""
    import pymatreader
    from scipy.io.matlab import matfile_version

    too_large = InputError(
        f"The limit for a MATLAB file is {MAX_BYTES / 1e6:.0f} MB and {_MAX_NUMBERS:,} numbers. "
        "Save only the channels and the trials that you need."
    )
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    # SciPy cannot list a file with an object in it, such as a string, which has no shape.
    with contextlib.suppress(TypeError):
        if sum(math.prod(shape) for _, shape, _ in pymatreader.whosmat(path)) > _MAX_NUMBERS:
            raise too_large
    with warnings.catch_warnings(action="ignore"):  # About those objects.
        variables = pymatreader.read_mat(path, ignore_fields=["#subsystem#"])
    is_hdf5 = matfile_version(path, appendmat=False)[0] == 2
    return _sorted(variables) if is_hdf5 else variables


def _sorted(struct: dict[str, Any]) -> dict[str, Any]:
    """Format 7.3 is read in an order that differs between runs, and positions must not."""
    return {
        name: _sorted(struct[name]) if isinstance(struct[name], dict) else struct[name]
        for name in sorted(struct)
    }


def _program(value: Any) -> str | None:
    """The program whose structure this is."""
    tests = {"ERPLAB": is_erplab, "EEGLAB": is_eeglab, "FieldTrip": is_fieldtrip}
    return next((name for name in tests if isinstance(value, dict) and tests[name](value)), None)


def _holds_eeg(value: Any) -> bool:
    """Whether such a structure lies anywhere inside a value."""
    if isinstance(value, dict):
        return _program(value) is not None or _holds_eeg(list(value.values()))
    return isinstance(value, list) and any(map(_holds_eeg, value))


def _blocks(path: Path, name: str, struct: dict[str, Any], program: str) -> list[Block]:
    # An array of structures is read as one, in which each field is a list.
    if all(isinstance(field, list) for field in struct.values()) and _is_array(struct, program):
        raise _not_alone(name)
    if program == "ERPLAB":
        return read_erplab(struct)
    if program == "FieldTrip":
        return [read_fieldtrip(path, name, struct)]
    if name != "EEG":
        raise InputError(f"MNE does not find an EEGLAB set in {name!r}. Save it with pop_saveset.")
    return [read_eeglab(path, struct)]


def _is_array(struct: dict[str, Any], program: str) -> bool:
    """FieldTrip's epochs have only lists too, but a single list of labels."""
    return program != "FieldTrip" or "avg" in struct or isinstance(struct["label"][0], list)


def _not_alone(name: str) -> InputError:
    return InputError(
        f"{shorten(name)!r} has EEG structures inside it. Save each as a variable of its own, "
        "with a file for each subject."
    )
