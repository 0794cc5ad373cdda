"""Reading trees: Newick and Nexus through DendroPy, and the tree objects of DendroPy and Biopython."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from drm.errors import DataError
from drm.sources.tree import Tree


def read_tree(source: Any) -> Tree:
    """Read one tree from a Newick or Nexus file, from such text, or from a DendroPy or Biopython tree.

    >>> read_tree("((wren:1,robin:1):1,swift:2);").tips
    ('wren', 'robin', 'swift')
    """
    trees = read_trees(source)
    if len(trees) > 1:
        raise DataError(f"Found {len(trees)} trees where one is needed. Choose one, as in `read_trees(source)[0]`.")
    return trees[0]


def read_trees(source: Any) -> list[Tree]:
    """Read every tree in anything that `read_tree` takes, or in a list of such things.

    >>> [tree.height for tree in read_trees("(a:1,b:1); (a:3,b:2);")]
    [1.0, 3.0]
    """
    if isinstance(source, Tree):
        return [source]
    if isinstance(source, str | os.PathLike):
        text = _text(source)
        return read_trees(_parse(text) if text.strip() else [])
    if hasattr(source, "seed_node"):
        return [_flatten(source.seed_node, _dendropy_node)]
    if hasattr(getattr(source, "root", None), "clades"):
        return [_flatten(source.root, _biopython_node)]
    if not isinstance(source, list | tuple) and not hasattr(source, "taxon_namespace"):
        raise DataError(
            f"A {type(source).__name__} is not a tree. Give a Newick or Nexus path, Newick text, or a DendroPy or "
            "Biopython tree; a covariance matrix goes in `vcv = ...`."
        )
    if not len(source):
        raise DataError("Found no tree. Newick text looks like '((a:1,b:1):1,c:2);'.")
    return [tree for item in source for tree in read_trees(item)]


def _text(source: str | os.PathLike[str]) -> str:
    if isinstance(source, str) and re.search(r"\(.*[:,].*\)|;\s*$", source, re.DOTALL) and not os.path.isfile(source):
        return source.removeprefix("\ufeff")
    try:
        return Path(source).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"'{source}' is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None


def _parse(text: str) -> Any:
    import dendropy

    nexus = text.lstrip().upper().startswith("#NEXUS")
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 2 * text.count("("))  # DendroPy recurses into each clade
    try:
        return dendropy.TreeList.get(
            data=text,
            schema="nexus" if nexus else "newick",
            taxon_namespace=dendropy.TaxonNamespace(is_case_sensitive=True),
            case_sensitive_taxon_labels=True,
            preserve_underscores=True,
            suppress_leaf_node_taxa=not nexus,  # only a translate table needs taxa, and they are slow
            extract_comment_metadata=False,
        )
    except dendropy.utility.error.DataParseError as error:
        if repeated := error.message.partition("Duplicate taxon labels: ")[2]:
            raise DataError(
                f"The tip '{repeated}' is repeated in the tree at line {error.line_num}. Remove or rename the repeat; "
                "tips that are named by numbers need a TAXA block in a Nexus file."
            ) from None
        place = f" at line {error.line_num}, column {error.col_num}" if error.line_num else ""
        raise DataError(
            f"The tree cannot be read{place}: {error.message.rstrip('.')}. "
            "A tree ends with ';', and a label with spaces or punctuation needs single quotes."
        ) from None
    finally:
        sys.setrecursionlimit(limit)


def _dendropy_node(node: Any) -> tuple[Any, Any, Any]:
    return node.child_nodes(), node.edge.length, node.label if node.taxon is None else node.taxon.label


def _biopython_node(clade: Any) -> tuple[Any, Any, Any]:
    quoted = re.fullmatch("'(.*)'", str(clade.name))  # its Nexus reader leaves the quotes on
    return clade.clades, clade.branch_length, quoted[1].replace("''", "'") if quoted else clade.name


def _flatten(root: Any, read: Callable[[Any], tuple[Any, Any, Any]]) -> Tree:
    """Walk in preorder without recursion; `read` gives a node's children, branch length and label."""
    nodes: list[tuple[int, Any, Any]] = []
    stack = [(root, -1)]
    while stack:
        node, parent = stack.pop()
        children, length, name = read(node)
        stack += [(child, len(nodes)) for child in reversed(children)]
        nodes.append((parent, length, name))
    return Tree(*zip(*nodes))
