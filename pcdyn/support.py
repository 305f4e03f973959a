"""For code that builds on pcdyn, as its studies and reports do: errors, arrays and safe files."""

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import import_extra, option_error, unknown
from pcdyn.core.files import atomic_write, output_folder
from pcdyn.core.jsonable import to_json
from pcdyn.core.jsonable import to_jsonable as plain
from pcdyn.core.printing import aligned
from pcdyn.core.progress import ProgressOption, reporting
from pcdyn.core.workers import in_parallel

__all__ = [
    "ProgressOption",
    "aligned",
    "as_doubles",
    "atomic_write",
    "import_extra",
    "in_parallel",
    "option_error",
    "output_folder",
    "plain",
    "reporting",
    "to_json",
    "unknown",
]
