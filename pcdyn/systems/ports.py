"""The inputs of a system's parts, and which entry of `connect` feeds each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pcdyn.core.errors import InputError, unknown
from pcdyn.core.model import INPUT, AbstractModel
from pcdyn.core.named_inputs import refuse_other_case
from pcdyn.core.outputs import AbstractOutput, Output

Parts = Mapping[str, AbstractModel]
Connections = Mapping[str, AbstractOutput]
Shape = tuple[int, ...]


class Port(NamedTuple):
    """One input of one part.

    Attributes:
        part: The part's name.
        name: The input's name within the part.
        path: What the system calls it: "part", or "part.name" if the part has several.
        terms: The outputs that are connected to it. Without any, it takes the system's input of
            the name `path`.
        shape: Its shape, if the part declares that.
    """

    part: str
    name: str
    path: str
    terms: tuple[Output, ...]
    shape: Shape | None


def joined(part: str, path: str) -> str:
    """A path within a part, as a path within the system. A model of one bare array has none."""
    return f"{part}.{path}" if path else part


def prefixed(part: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Values by path within a part, under their paths within the system."""
    return {joined(part, path): value for path, value in values.items()}


def find_ports(parts: Parts, connect: Connections) -> dict[str, Port]:
    """Every port by its path. A key of `connect` that names none is refused."""
    outputs: dict[str, dict[str, AbstractOutput]] = {name: {} for name in parts}
    for key, output in connect.items():
        part, _, name = key.partition(".")
        if part not in parts:
            raise unknown("part to connect", part, parts)
        outputs[part][name] = output

    ports = {}
    for part, model in parts.items():
        for port in _ports_of(part, model.input_shapes(), outputs[part]):
            ports[port.path] = port
    return ports


def source_part(term: Output, parts: Parts) -> str | None:
    """The part that a term reads, or None if it reads an input of the system."""
    first, dot, _ = term.path.partition(".")
    if first in parts:
        return first
    refuse_other_case(first, list(parts), "part", "In an Output, {}")
    if dot and first == INPUT:  # That is how an input is recorded.
        raise InputError(f'Leave out the "input." of "{term.path}". An Output takes its bare name.')
    if dot or not first.isidentifier():
        raise unknown("part", first, parts)
    return None


def _ports_of(part: str, declared: Mapping[str, Shape], outputs: Connections) -> list[Port]:
    """A part's ports, given its connections by the input's name, or by "" for the only one."""
    # A model that declares no inputs is taken to have those that are connected.
    names = list(declared) or [name for name in outputs if name] or [INPUT]
    if "" in outputs:
        if len(names) > 1 or names[0] in outputs:
            choices = ", ".join(f'"{part}.{name}"' for name in names)
            raise InputError(f'"{part}" does not say which input it connects. Use {choices}, once.')
        outputs = {name or names[0]: output for name, output in outputs.items()}

    for name in outputs:
        if name not in names:
            raise unknown(f"input of {part}", name, names)
    return [
        Port(
            part=part,
            name=name,
            path=part if len(names) == 1 else joined(part, name),
            terms=outputs[name].terms if name in outputs else (),
            shape=declared.get(name),
        )
        for name in names
    ]
