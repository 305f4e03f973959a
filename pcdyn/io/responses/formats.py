"""Which format a file with a recorded response is in."""

from pathlib import Path
from typing import Literal

from pcdyn.core.errors import InputError
from pcdyn.io.reading import reading

Format = Literal["ABF", "NWB", "MNE", "MATLAB", "a table"]
"""A format, worded to follow "this is" in a message."""

_HEAD_BYTES = 16
_ZIP_SIGNATURE = b"PK"
_OLD_OFFICE_SIGNATURE = b"\xd0\xcf"
_HDF5_SIGNATURE = b"\x89HDF"
_ABF2_SIGNATURE = b"ABF2"
_UNREAD_SPREADSHEETS = (".xls", ".ods", ".numbers")


def format_of(path: Path) -> Format:
    """The format of a file, by its first bytes and its name."""
    suffix = path.suffix.lower()
    with reading(path, "a file"), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        # The suffix alone does not settle it, since text can be saved under such a name too.
        is_binary = head.startswith((_ZIP_SIGNATURE, _OLD_OFFICE_SIGNATURE))
        if suffix in _UNREAD_SPREADSHEETS and is_binary:
            raise InputError(f"pcdyn does not read {suffix} files. Save it as xlsx or CSV.")
        if suffix == ".fdt":
            raise InputError("This holds only an EEGLAB set's samples. Give its .set file.")

    if suffix == ".abf" or head.startswith(_ABF2_SIGNATURE):
        return "ABF"
    if path.name.lower().endswith((".fif", ".fif.gz")):
        return "MNE"
    if _is_matlab(head, suffix):
        return "MATLAB"
    if suffix == ".nwb" or head.startswith(_HDF5_SIGNATURE):
        return "NWB"
    return "a table"


def _is_matlab(head: bytes, suffix: str) -> bool:
    # From version 5 on, a file starts with text such as "MATLAB 5.0 MAT-file".
    has_banner = head[len("MATLAB 5.0") :].startswith(b" MAT")
    # Version 4 starts with a small 32-bit integer, which has a zero byte.
    is_version_4 = suffix == ".mat" and b"\0" in head[:4]
    return has_banner or is_version_4 or suffix == ".erp"
