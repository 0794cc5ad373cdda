"""Draws under several trees, pooled in equal shares. In each chain the trees take turns."""

from collections.abc import Sequence

import numpy as np

from drm.arrays import Floats
from drm.description import Description
from drm.effects.block import Field
from drm.effects.parameters import Values
from drm.estimates import Draws

OWN = " on its own tree"  # ends the name under which a field's nodes are kept as their own tree numbers them


def pooled(parts: Sequence[np.ndarray]) -> np.ndarray:
    """From (chains, draws, ...) for each tree to one first axis."""
    stacked = parts[0][:, :, None] if len(parts) == 1 else np.stack(parts, axis=2)
    return stacked.reshape(int(np.prod(stacked.shape[:3])), *stacked.shape[3:])


def carried(values: Values, source: Description, target: Description) -> dict[str, Floats]:
    """A source's shape has units that depend on its tree, so it crosses on its natural scale."""
    old, new = source.coordinates.parameters, target.coordinates.parameters
    moves = source is not target
    return {k: new[k].link(old[k].natural(v)) if moves and new[k].kind == "shape" else v for k, v in values.items()}


def pooled_nodes(descriptions: Sequence[Description], nodes: Sequence[dict[str, Floats]]) -> dict[str, Floats]:
    """Results read the nodes through the first tree, with which the others share their tips alone."""
    found = {}
    levels = {field.name: len(block.levels) for block in descriptions[0].blocks for field in block.fields}
    for fields in zip(*(description.fields for description in descriptions)):
        first, parts = fields[0], [own[fields[0].name] for own in nodes]
        if not all(_has_same_nodes(field, first) for field in fields[1:]):
            most = max(field.source.nodes for field in fields)
            found[first.name + OWN] = pooled(
                [np.pad(u, [(0, 0), (0, 0), (0, most - u.shape[2]), (0, 0)]) for u in parts]
            )
            parts = [_at_tips(u, field, first, levels[first.name]) for u, field in zip(parts, fields)]
        found[first.name] = pooled(parts)
    return found


def under_tree(draws: Draws, descriptions: Sequence[Description], at: int) -> Draws:
    """The draws of one tree, as its own description reads them."""
    values, nodes, effects = ({k: v[at :: len(descriptions)] for k, v in part.items()} for part in draws)
    own = {
        f.name: nodes.get(f.name + OWN, nodes[f.name])[:, : f.source.nodes] for f in descriptions[at].fields if nodes
    }
    return Draws(carried(values, descriptions[0], descriptions[at]), own, effects)


def _has_same_nodes(field: Field, first: Field) -> bool:
    a, b = field.source, first.source
    arrays = zip((*a.pattern, field.weights[0], a.labels), (*b.pattern, first.weights[0], b.labels))
    return all(np.array_equal(x, y) for x, y in arrays)


def _at_tips(nodes: Floats, field: Field, first: Field, levels: int) -> Floats:
    """On the first tree's nodes, with its ancestors missing."""
    found, place = field.source.labels.get_indexer(first.source.labels), first.weights[0][:, 0]
    parents = first.source.graph.parent if hasattr(first.source, "graph") else []
    in_data = np.arange(len(place)) < levels
    shared = np.flatnonzero((found >= 0) & (place >= 0) & (~np.isin(place, parents) | in_data))
    moved = np.full((*nodes.shape[:2], first.source.nodes, nodes.shape[-1]), np.nan)
    moved[..., place[shared], :] = nodes[..., field.weights[0][found[shared], 0], :]
    return moved
