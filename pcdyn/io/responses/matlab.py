"""MATLAB files: the structures of EEGLAB, ERPLAB and FieldTrip, or else plain variables."""

import contextlib
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pcdyn.core.errors import InputError
from pcdyn.io.reading import MAX_BYTES, shorten
from pcdyn.io.responses.eeg.block import Block
from pcdyn.io.responses.eeg.eeglab import is_eeglab, is_erplab, read_eeglab, read_erplab
from pcdyn.io.responses.eeg.fieldtrip import is_fieldtrip, read_fieldtrip
from pcdyn.io.responses.eeg.recording import EegRecording
from pcdyn.io.responses.tables.matlab_variables import variables_as_table
from pcdyn.io.responses.tables.table import Table

_Program = Literal["EEGLAB", "ERPLAB", "FieldTrip"]

# As many as the largest file holds in single precision, without compression.
_MAX_NUMBERS = MAX_BYTES // 4
# The major version that SciPy reports for format 7.3, which is HDF5.
_HDF5_VERSION = 2


def read_matlab(path: Path, time: str | int | None = None) -> tuple[str, EegRecording | Table]:
    """The program that wrote a MATLAB file, and what it holds. `time` may name a variable."""
    variables = _load_variables(path)
    if is_eeglab(variables):  # EEGLAB saves the fields of its structure as variables.
        return "EEGLAB", EegRecording([read_eeglab(path, variables)])
    if is_fieldtrip(variables) and ("dimord" in variables or "fsample" in variables):
        raise InputError("FieldTrip's structure was saved as its fields. Save it without -struct.")

    programs = _eeg_variables(variables)
    if not programs:
        for name, value in variables.items():
            if _contains_eeg(value):
                raise _nested_eeg_error(name)
        return "MATLAB", variables_as_table(variables, time)

    blocks = []
    for name, program in programs.items():
        for block in _read_structure(path, name, variables[name], program):
            blocks.append(replace(block, variable=name) if len(programs) > 1 else block)
    return ", ".join(sorted(set(programs.values()))), EegRecording(blocks)


def _load_variables(path: Path) -> dict[str, Any]:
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
        shapes = [shape for _, shape, _ in pymatreader.whosmat(path)]
        if sum(math.prod(shape) for shape in shapes) > _MAX_NUMBERS:
            raise too_large

    # The warnings are about those objects, whose contents format 7.3 keeps in "#subsystem#".
    with warnings.catch_warnings(action="ignore"):
        variables = pymatreader.read_mat(path, ignore_fields=["#subsystem#"])

    major_version, _ = matfile_version(path, appendmat=False)
    if major_version == _HDF5_VERSION:
        # It is read in an order that differs between runs, and the positions of columns must not.
        return _sorted_by_name(variables)
    return variables


def _sorted_by_name(struct: dict[str, Any]) -> dict[str, Any]:
    """A structure with its fields in order, and those of the structures inside it."""
    ordered = {}
    for name in sorted(struct):
        value = struct[name]
        ordered[name] = _sorted_by_name(value) if isinstance(value, dict) else value
    return ordered


def _eeg_variables(variables: dict[str, Any]) -> dict[str, _Program]:
    """The variables to read as EEG, each with the program whose structure it is."""
    programs: dict[str, _Program] = {}
    for name, value in variables.items():
        program = _program_of(value)
        if program is not None:
            programs[name] = program
    if "ERP" not in programs:
        return programs
    # A saved workspace also has the epochs that the averages came from, and copies in ALLERP.
    return {
        name: program
        for name, program in programs.items()
        if program == "ERPLAB" and name != "ALLERP"
    }


def _program_of(value: Any) -> _Program | None:
    """The program whose structure this is, if any."""
    if not isinstance(value, dict):
        return None
    if is_erplab(value):
        return "ERPLAB"
    if is_eeglab(value):
        return "EEGLAB"
    if is_fieldtrip(value):
        return "FieldTrip"
    return None


def _contains_eeg(value: Any) -> bool:
    """Whether one of those programs' structures lies anywhere inside a value."""
    if isinstance(value, dict):
        return _program_of(value) is not None or _contains_eeg(list(value.values()))
    return isinstance(value, list) and any(_contains_eeg(item) for item in value)


def _read_structure(
    path: Path, name: str, struct: dict[str, Any], program: _Program
) -> list[Block]:
    if _is_structure_array(struct, program):
        raise _nested_eeg_error(name)
    if program == "ERPLAB":
        return read_erplab(struct)
    if program == "FieldTrip":
        return [read_fieldtrip(path, name, struct)]
    if name != "EEG":
        raise InputError(f"MNE does not find an EEGLAB set in {name!r}. Save it with pop_saveset.")
    return [read_eeglab(path, struct)]


def _is_structure_array(struct: dict[str, Any], program: _Program) -> bool:
    """Whether this is an array of structures, which is loaded as one whose fields are all lists."""
    if not all(isinstance(field, list) for field in struct.values()):
        return False
    if program == "FieldTrip" and "avg" not in struct:
        # One set of epochs can have only lists too, but it has a single list of labels.
        return isinstance(struct["label"][0], list)
    return True


def _nested_eeg_error(name: str) -> InputError:
    return InputError(
        f"{shorten(name)!r} has EEG structures inside it. Save each as a variable of its own, "
        "with a file for each subject."
    )
