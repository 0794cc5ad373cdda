"""Imports point one way, from results back towards formulas."""

import ast
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A module belongs to the longest name here that it starts with, and may import its own part and the rows above it.
LAYERS = [
    "drm.arrays drm.errors drm.labels drm.lazy drm.kernels drm.lanes drm.threads drm.datasets drm.plots.axes",
    "drm.parallel drm.sparse drm.derivatives drm.formula drm.families",
    "drm.sources",
    "drm.effects",
    "drm.description",
    "drm.specify drm.estimates drm.transfer",
    "drm.laplace drm.quantities",
    "drm.bayes",
    "drm.results",
    "drm.plots",
    "drm.results.fit",
    "drm.model drm.results.compare",
    "drm",
    "drm.demo gllvm",
]
LEVELS = {part: level for level, row in enumerate(LAYERS) for part in row.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("drm", "gllvm")
    for path in (ROOT / package).rglob("*.py")
}


def imports(node: ast.AST) -> Iterator[str]:
    """What runs an import, inside functions too; not what only a type checker reads."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "Imports are absolute."
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in MODULES else node.module for name in names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


@pytest.fixture(scope="module")
def graph():
    return {name: set(imports(ast.parse(path.read_bytes()))) for name, path in MODULES.items()}


def part_of(module):
    part = max((part for part in LEVELS if f"{module}.".startswith(f"{part}.")), key=len)
    assert part != "drm" or module == "drm", f"Give {module} its place in LAYERS."
    return part


def test_each_part_imports_only_those_before_it(graph):
    pairs = [(module, other) for module, others in graph.items() for other in others & MODULES.keys()]
    assert ("gllvm.results", "drm") in pairs
    crossing = [(module, other) for module, other in pairs if part_of(module) != part_of(other)]
    assert not [(module, other) for module, other in crossing if LEVELS[part_of(other)] >= LEVELS[part_of(module)]]


def test_no_module_imports_itself_through_others(graph):
    TopologicalSorter({module: others & MODULES.keys() for module, others in graph.items()}).prepare()


def test_only_the_formula_package_knows_the_parser(graph):
    users = [module for module, others in graph.items() if any(name.split(".")[0] == "formulae" for name in others)]
    assert set(map(part_of, users)) == {"drm.formula"}
