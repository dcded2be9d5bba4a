"""What can be told about a template before a run. It is parsed here, never evaluated."""

from collections.abc import Iterator, Set

import jinja2
from jinja2 import nodes

from perdure.blocks.confined_main import Templates
from perdure.graph.explain import Finding, suggest

_TEMPLATES = Templates()
_GIVEN = {"loop", "caller", "varargs", "kwargs", "self", *_TEMPLATES.globals}


def check_template(pin: str, source: str, names: Set[str] | None) -> Iterator[Finding]:
    """`names` are the keys of `values`, or None if they are not known until the run."""
    try:
        used = _parts(source)
    except jinja2.TemplateSyntaxError as error:
        hint = "Correct it, or put {% raw %} and {% endraw %} around braces that are meant as text."
        yield Finding((pin,), "invalid-template", f"Line {error.lineno} of the template: {error.message}", hint)
        return
    except (RecursionError, ValueError):
        yield Finding((pin,), "invalid-template", "The template is too intricate to read.", "Simplify it.")
        return
    for node in used:
        if isinstance(node, nodes.Filter) and node.name not in _TEMPLATES.filters:
            hint = suggest(node.name, sorted(_TEMPLATES.filters), "The filters are")
            yield Finding((pin,), "invalid-template", f'The template has no filter "{node.name}".', hint)
    for name in sorted(_needed(used) - names) if names is not None else ():
        hint = suggest(name, sorted(names or ()), f"Set or wire values.{name}. The values are")
        yield Finding((pin,), "unknown-name", f'The template uses "{name}", which is not among its values.', hint)


def names_needed(source: str) -> set[str]:
    """Of a template that has passed its check."""
    return _needed(_parts(source))


def _parts(source: str) -> list[nodes.Node]:
    return list(_TEMPLATES.parse(source).find_all((nodes.Name, nodes.Filter, nodes.Test, nodes.Macro)))


def _needed(used: list[nodes.Node]) -> set[str]:
    known = set(_GIVEN)
    for node in used:
        if isinstance(node, nodes.Macro) or (isinstance(node, nodes.Name) and node.ctx != "load"):
            known.add(node.name)
        elif isinstance(node, nodes.Filter | nodes.Test) and node.name in ("default", "d", "defined", "undefined"):
            known.update([node.node.name] if isinstance(node.node, nodes.Name) else ())
    return {node.name for node in used if isinstance(node, nodes.Name)} - known


def parts_read(source: str, name: str) -> list[tuple[str | int, ...]]:
    """The plain paths that a template reads within one of its values, the deepest first."""

    def path_of(node: nodes.Node) -> tuple[str | int, ...] | None:
        if isinstance(node, nodes.Name):
            return () if node.name == name else None
        if not isinstance(node, nodes.Getattr | nodes.Getitem) or (start := path_of(node.node)) is None:
            return None
        key = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
        return (*start, key) if isinstance(key, str) or (isinstance(key, int) and 0 <= key < 100) else None

    tree = _TEMPLATES.parse(source)
    methods = [call.node for call in tree.find_all(nodes.Call)]
    found = [path_of(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem)) if node not in methods]
    return sorted(filter(None, found), key=len, reverse=True)
