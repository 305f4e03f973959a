"""For code that builds on pcdyn, as its studies and reports do: errors, arrays and safe files."""

from pcdyn.core.arrays import as_doubles
from pcdyn.core.errors import import_extra, unknown
from pcdyn.core.files import atomic_write, output_folder
from pcdyn.core.plain import plain, to_json
from pcdyn.core.printing import aligned
from pcdyn.core.workers import in_parallel

__all__ = [
    "aligned",
    "as_doubles",
    "atomic_write",
    "import_extra",
    "in_parallel",
    "output_folder",
    "plain",
    "to_json",
    "unknown",
]
