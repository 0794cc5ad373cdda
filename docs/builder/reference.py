"""A Griffe extension that makes the reference show what a user can call."""

import importlib
import inspect
import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class Reference(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        self._tidy(pkg)

    def _tidy(self, parent: griffe.Object) -> None:
        for name, member in list(parent.members.items()):
            if member.is_alias:
                continue
            if member.is_attribute and not member.docstring and (function := _assigned_function(member)):
                parent.set_member(name, member := function)
            if member.docstring:
                member.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", member.docstring.value)
            if (
                parent.is_class
                and name != "__init__"
                and ">>>" not in (member.docstring.value if member.docstring else "")
            ):
                del parent.members[name]  # tests/test_docs.py holds that only internal members lack an example
            else:
                self._tidy(member)


def _assigned_function(attribute: Any) -> griffe.Function | None:
    """`coef = tables.coef` makes a method, and `poisson = Poisson` a constructor, though the source shows a value."""
    owner = importlib.import_module(attribute.module.path)
    is_method = attribute.parent.is_class
    value = getattr(getattr(owner, attribute.parent.name, None) if is_method else owner, attribute.name, None)
    if not (
        inspect.isfunction(value) if is_method else attribute.module.name == "catalogue" and inspect.isclass(value)
    ):
        return None
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in list(inspect.signature(value).parameters.values())[is_method:]
    ]
    docstring = griffe.Docstring(inspect.getdoc(value) or "")
    return griffe.Function(attribute.name, parameters=griffe.Parameters(*parameters), docstring=docstring)
