"""A Griffe extension that makes the reference show what a user can call."""

import importlib
import inspect
import re
from typing import Any

import griffe

import drm

EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class Reference(griffe.Extension):
    """`coef = tables.coef` makes a method and `poisson = Poisson` a constructor, though the source shows values."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name == "drm":
            for name in drm.families.__all__:
                pkg["families"].set_member(name, _function(name, getattr(drm.families, name), is_method=False))
        _tidy(pkg)


def _tidy(parent: griffe.Object) -> None:
    for name, member in list(parent.members.items()):
        if member.is_alias:
            continue
        if parent.name == "Fit" and member.is_attribute:
            value = getattr(importlib.import_module(parent.module.path).Fit, name, None)
            if inspect.isfunction(value):
                parent.set_member(name, member := _function(name, value, is_method=True))
        if member.docstring:
            member.docstring.value, examples = EXAMPLE.subn(r"```pycon\n\g<0>\n```", member.docstring.value)
            if parent.is_class and not examples:
                del parent.members[name]  # tests/test_docs.py holds that only internal members lack an example
        _tidy(member)


def _function(name: str, value: Any, is_method: bool) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            each.name,
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=None if each.default is each.empty else repr(each.default),
        )
        for each in list(inspect.signature(value).parameters.values())[is_method:]
    ]
    docstring = griffe.Docstring(inspect.getdoc(value) or "")
    return griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=docstring)
