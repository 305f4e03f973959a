"""What MkDocs needs to build a site that works from a folder, with no network."""

import html
import inspect
import json
import posixpath
import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"\]\((\.\./[^)#]+)")
MATH = re.compile(r'<(span|div) class="arithmatex">\s*\\[(\[](.*?)\\[)\]]\s*</\1>', re.DOTALL)


def on_files(files, config):
    """Bring in the files outside docs/ that pages link to: images as they are, the rest listed."""
    for page in files.documentation_pages():
        page.content_string = LINK.sub(
            lambda link, page=page: f"]({_inside(link[1], page, files, config)}",
            page.content_string,
        )
    # A page opened from a folder may start a worker from a blob, but not from a file.
    (search,) = (x for x in files if re.search(r"workers/search\..*js$", x.src_uri))
    shim = f"""if (location.protocol === "file:") {{
        const Native = Worker, code = new Blob([{json.dumps(search.content_string)}]);
        window.Worker = function () {{ return new Native(URL.createObjectURL(code)) }};
    }}"""
    files.append(File.generated(config, config.extra["polyfills"][0], content=shim))


def _inside(link, page, files, config):
    folder = posixpath.dirname(page.src_uri)
    path = posixpath.normpath(posixpath.join(folder, link))
    name = path.removeprefix("../")
    if name == path or not (source := ROOT / name).is_file():
        return link
    if source.suffix in (".png", ".svg"):
        uri, content = f"repository/{name}", source.read_bytes()
    else:
        listing = f"````{source.suffix[1:]}\n{source.read_text('utf-8')}````"
        uri, content = f"repository/{name}.md", f"# {name}\n\n{listing}"
    if uri not in files.src_uris:
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=content, inclusion=unlisted))
    return posixpath.relpath(uri, folder or ".")


def on_page_content(content, **_):
    """Typeset equations as MathML, which needs no script, and let a tap open a picture."""

    def typeset(found):
        display = "block" if found[1] == "div" else "inline"
        return convert(html.unescape(found[2]), display=display)

    content = re.sub(r'<img [^>]*src="(.*?)"[^>]*>', r'<a href="\1">\g<0></a>', content)
    return MATH.sub(typeset, content)


class AsAtRunTime(griffe.Extension):
    """Tell mkdocstrings what the source does not: the lazy names, and the generated __init__s."""

    def on_package(self, *, pkg, **_):
        for module in pkg, *pkg.modules.values():
            if module.is_init_module and module.filepath.with_suffix(".pyi").exists():
                module.exports = list(griffe.dynamic_import(module.path).__all__)
            if module is not pkg:
                module.exports = [x for x in module.exports or () if x not in pkg.exports]
            for name in module.exports:
                value = griffe.dynamic_import(f"{module.path}.{name}")
                if isinstance(value, str):  # Griffe cannot see the names in `a, b = ...`.
                    module.set_member(name, griffe.Attribute(name, value=repr(value)))
                member = module[name].final_target if module[name].is_alias else module[name]
                member.docstring = member.docstring or griffe.Docstring("")  # Or it is left out.
                if member.is_class:
                    _complete(member, value, [*pkg.exports, *module.exports])


def _complete(member, kind, public):
    """Give a class its constructor, and what it inherits from bases that have no entry."""
    for base in (x for x in member.resolved_bases if x.name not in public):
        for name, inherited in base.members.items():
            if inherited.docstring and not (name in member.members and member[name].docstring):
                member.set_member(name, griffe.Alias(name, inherited))
    if inspect.isfunction(kind.__init__):
        given = inspect.signature(kind.__init__).parameters.values()
        parameters = griffe.Parameters(*map(_parameter, given))
        member.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _parameter(given):
    default = None if given.default is given.empty else repr(given.default)
    kind = griffe.ParameterKind(given.kind.description)
    return griffe.Parameter(given.name, kind=kind, default=default)
