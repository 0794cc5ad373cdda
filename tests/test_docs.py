"""Every public name has an example, every example runs, and the README prints what it shows."""

import doctest
import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import drm
import gllvm

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path for package in ("drm", "gllvm") for path in (ROOT / package).rglob("*.py"))
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCES
    if ">>> " in path.read_text(encoding="utf-8")
]
# What the library's own parts ask of each other. The reference leaves these out.
INTERNAL = {
    "drm.Fit": {"restricted", "stratum", "posterior_variables", "extra_sections"},
    "drm.Model": {"descriptions", "default_method", "arguments", "stack", "penalty"},
    "drm.Tree": {"graph", "size", "tip_nodes", "ancestors"},
    "drm.Mesh": {"elements", "project"},
    "gllvm.Fit": {"level", "link_residual", "named_quantities", "posterior_variables", "extra_sections"},
    "gllvm.Model": {"default_method", "arguments", "stack"},
    "drm.families": {"describe", "restore", "resolve", "gaussian_by_variance"},
}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def public(path, owner):
    """The dotted name and the object of all that `owner` offers. A family's methods are for those who write one."""
    if inspect.ismodule(owner):
        own = [name for name, f in inspect.getmembers(owner, inspect.isfunction) if f.__module__ == owner.__name__]
        members = {name: getattr(owner, name) for name in getattr(owner, "__all__", own)}
    elif inspect.isclass(owner) and not issubclass(owner, drm.families.Family):
        members = {
            n: m for n, m in vars(owner).items() if inspect.isfunction(m) or type(m) in (property, cached_property)
        }
    else:
        return
    for name, member in members.items():
        is_borrowed = owner is gllvm and member is getattr(drm, name, None)
        if not (name.startswith("_") or name in INTERNAL.get(path, ()) or is_borrowed):
            yield f"{path}.{name}", member
            yield from public(f"{path}.{name}", member)


PUBLIC = dict([*public("drm", drm), *public("gllvm", gllvm)])


def test_every_public_name_has_an_example():
    assert {"drm.Fit.coef", "drm.Fit.idata", "drm.families.poisson", "gllvm.datasets.community"} <= PUBLIC.keys()
    assert not [
        name for name, each in PUBLIC.items() if not inspect.ismodule(each) and ">>> " not in (each.__doc__ or "")
    ]


def test_the_reference_lists_every_exported_name():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert not [name for name in PUBLIC if name.count(".") == 1 and not re.search(rf": {name}\b", text)]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_in_docstrings(module):
    failed, attempted = doctest.testmod(importlib.import_module(module), verbose=False)
    assert attempted and not failed


def test_the_readme_prints_what_it_shows(capsys):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == shown
    assert pyplot.get_fignums()
