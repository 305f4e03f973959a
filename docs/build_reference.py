"""Write reference.md from the public names and their docstrings."""

import inspect
import re
from pathlib import Path

import pcdyn

PAGE = Path(__file__).with_name("reference.md")
HEADING = "# API reference\n\n`make reference` builds this page from the docstrings."


def signature(member):
    """The parameters with their simple defaults. Types are in the source."""
    try:
        parameters = inspect.signature(member).parameters.values()
    except ValueError:
        return ""
    shown = []
    for parameter in parameters:
        if parameter.name not in ("self", "cls"):
            default = parameter.default
            simple = default is parameter.empty or isinstance(default, str | int | float | None)
            default = default if simple or default == () else ...
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def markdown(member):
    """A Google-style docstring, with its sections as lists."""

    def as_list(section):
        items = re.sub(r"\n {8,}", " ", section[2])
        items = re.sub(r"(?m)^    ([*\w, ]+): ", r"- `\1`: ", items)
        return f"{section[1]}:\n{re.sub(r'(?m)^    ', '', items)}"

    text = inspect.cleandoc(member.__doc__ or "")
    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):((?:\n    .*)+)", as_list, text)


def entry(name, member):
    parts = [f"### {name}", f"`{name}{signature(member)}`" if callable(member) else ""]
    parts.append(markdown(member))
    for label, value in vars(member).items() if inspect.isclass(member) else ():
        method = value.fget if isinstance(value, property) else getattr(member, label, None)
        defined_here = getattr(method, "__module__", None) == member.__module__
        if not label.startswith("_") and callable(method) and defined_here and method.__doc__:
            call = "" if isinstance(value, property) else signature(method)
            parts.append(f"**`.{label}{call}`** {markdown(method)}")
    return "\n\n".join(filter(None, parts))


def page():
    top = {name: getattr(pcdyn, name) for name in sorted(pcdyn.__all__, key=str.lower)}
    sections, seen = [HEADING], []
    for module in [pcdyn, *filter(inspect.ismodule, top.values())]:
        sections.append(f"## {module.__name__}")
        prefix = "" if module is pcdyn else module.__name__.removeprefix("pcdyn.") + "."
        for name in sorted(module.__all__, key=str.lower):
            member = getattr(module, name)
            if callable(member) and member not in seen:
                seen.append(member)
                sections.append(entry(prefix + name, member))
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
