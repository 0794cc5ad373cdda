"""Every source against a dense covariance that is worked out another way."""

import pickle
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import dendropy
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist, pdist

from drm import sources


class Case(NamedTuple):
    source: sources.Source
    kernel: Callable  # from the shape in the user's units to K, over the levels and then `new`
    new: object = ()
    error: float = 1e-10


def shuffled(labels):
    return np.random.default_rng(0).permutation(list(labels)).tolist()


def shared_paths(newick, tips):
    tree = dendropy.Tree.get(data=newick, schema="newick", preserve_underscores=True)
    paths = {tip.taxon.label: {tip, *tip.ancestor_iter()} - {tree.seed_node} for tip in tree.leaf_node_iter()}
    height = max(sum(node.edge.length for node in path) for path in paths.values())
    return np.array([[sum(node.edge.length for node in paths[a] & paths[b]) for a in tips] for b in tips]), height


TREES = {
    "random": sources.random_tree(25, seed=1).newick(),
    "star": "(a:1,b:1,c:1,d:2);",
    "single children and a root edge": "((((a:1):2,b:0.5,e:4):1,(c:1,d:0.1):3):0.5):7;",
    "zero lengths": "((a:0,b:0,c:1):1,((d:1,e:2):0,f:1):0,g:0,((h:1,i:0):0,j:1):2);",
    "tiny lengths": "((a:1e-13,b:1e-12):1,((c:1,d:1):1e-14,e:1):1e-3,f:2e3);",
    "ladder": "(" * 30 + "t0:1" + "".join(f",t{k + 1}:{k + 1}):1" for k in range(30)) + ";",
}


def tree_case(newick, model):
    tips = shuffled(sources.read_tree(newick).tips)
    shared, height = shared_paths(newick, tips)
    apart = shared.diagonal()[:, None] + shared.diagonal() - 2 * shared

    def kernel(alpha):
        if alpha is None:
            return shared / height
        return np.exp(-alpha * apart) * np.expm1(-2 * alpha * shared) / np.expm1(-2 * alpha * height)

    return Case(sources.phylo(tips[:-1], newick, model=model), kernel, tips[-1:], error=1e-9)


def interaction_case():
    trees = TREES["random"], TREES["zero lengths"]
    pairs = [(f"t{k}", tip) for k in (9, 2, 3, 20, 14) for tip in "gdabh"][::2]
    new = [("t9", "d"), ("t1", "d"), ("t1", "e"), ("t25", "j"), ("t24", "c"), ("t3", "f"), ("t1", "g")]
    (first, h1), (second, h2) = (shared_paths(tree, side) for tree, side in zip(trees, zip(*pairs, *new)))
    return Case(sources.phylo_interaction(pairs, *trees), lambda _: first * second / h1 / h2, new)


def pedigree_case(seed):
    """A closed population with selfing and unknown parents, by the tabular method."""
    rng, n = np.random.default_rng(seed), 60
    parents = np.array([rng.integers(max(i - 8, 0), i, 2) if i > 3 else [-1, -1] for i in range(n)])
    parents[rng.random((n, 2)) < 0.1] = -1
    parents[20] = 18
    A = np.zeros((n + 1, n + 1))
    for i, (sire, dam) in enumerate(parents):
        A[i, :i] = A[:i, i] = (A[sire, :i] + A[dam, :i]) / 2
        A[i, i] = 1 + A[sire, dam] / 2
    table = pd.DataFrame({"id": np.arange(n) + 1, "sire": parents[:, 0] + 1, "dam": parents[:, 1] + 1})
    order = rng.permutation(n)
    labels = [str(i + 1) for i in order]
    source = sources.animal(labels[:40], table.sample(frac=1, random_state=seed))
    return Case(source, lambda _: A[np.ix_(order, order)], labels[40:])


def gram(n, rank):
    root = np.random.default_rng(n).normal(size=(n, rank)) / np.sqrt(rank)
    return root @ root.T


def matrix_case(K, argument="K", error=1e-10):
    labels, order = [f"g{i}" for i in range(len(K))], shuffled(range(len(K)))
    given = K if argument == "K" else np.linalg.inv(K).round(13)
    levels = [labels[i] for i in order]
    source = sources.relmat(levels[:-3], **{argument: pd.DataFrame(given, labels, labels)[levels]})
    return Case(source, lambda _: K[np.ix_(order, order)], levels[-3:], error)


def sampling_case():
    V = block_diag(gram(3, 9), 2, gram(4, 2), 0, 1e-4 * gram(2, 5))
    variances, source = sources.sampling_covariance(V)
    return Case(source, lambda _: V - np.diag(variances))


def space_case(twins=True, **options):
    xy = 1e3 * np.random.default_rng(3).random((20, 2)) + 5e6
    if twins:
        xy[4] = xy[11]
    labels, between = [f"s{i}" for i in range(20)], pdist(xy[:16])
    fixed = options.get("range") or np.median(between[between > 0])
    source = sources.spatial(labels[:16], pd.DataFrame(xy, labels).iloc[::-1], **options)
    return Case(source, lambda r: np.exp(-cdist(xy, xy) / (r or fixed)) + 1e-6 * np.eye(20), labels[16:], 1e-9)


def mesh_case(**options):
    xy = pd.DataFrame(40 * np.random.default_rng(4).random((15, 2)), [f"s{i}" for i in range(15)])
    mesh = sources.mesh(xy, nodes=80)
    C, G = np.zeros((2, len(mesh.vertices), len(mesh.vertices)))
    P = np.zeros((len(xy), len(C)))
    for triangle in mesh.triangles:
        corners = np.column_stack([np.ones(3), mesh.vertices[triangle]])
        hats, area = np.linalg.inv(corners), abs(np.linalg.det(corners)) / 2
        C[triangle, triangle] += area / 3
        G[np.ix_(triangle, triangle)] += area * hats[1:].T @ hats[1:]
        heights = np.column_stack([np.ones(len(xy)), xy]) @ hats
        inside = (heights >= 0).all(axis=1)
        P[np.ix_(inside, triangle)] = heights[inside]

    def kernel(r):
        k2 = 8 / (r or options["range"]) ** 2
        return 4 * np.pi * k2 * P @ np.linalg.solve(k2**2 * C + 2 * k2 * G + G @ np.linalg.solve(C, G), P.T)

    return Case(sources.spatial(xy.index[:11], mesh=mesh, **options), kernel, xy.iloc[11:])


def series_case(times, new_times):
    pairs = shuffled((k, i) for k in range(2) for i in range(k, len(times)))
    pairs = [("ab"[k], times[i]) for k, i in pairs] + [("alone", times[0])]
    new = [(name, time) for name in ("b", "unseen", "a") for time in new_times]
    ids, at = map(np.array, zip(*pairs, *new))
    return Case(sources.ar1(*zip(*pairs)), lambda phi: (ids[:, None] == ids) * phi ** abs(at[:, None] - at), new)


BLOCKS = block_diag(gram(5, 9), np.ones((4, 4)), 3, 0, gram(6, 3), 1e-3)
STEPS = abs(np.arange(120)[:, None] - np.arange(120))
CASES = {
    "independent": lambda: Case(sources.independent(["b", "a"]), lambda _: np.eye(4), ["c", "d"]),
    **{f"{m} {name}": lambda t=tree, m=m: tree_case(t, m) for name, tree in TREES.items() for m in ("BM", "OU")},
    "interaction": interaction_case,
    "pedigree": lambda: pedigree_case(1),
    "another pedigree": lambda: pedigree_case(2),
    "K": lambda: matrix_case(gram(12, 30)),
    "singular K": lambda: matrix_case(gram(12, 4)),
    "K in blocks": lambda: matrix_case(BLOCKS),
    "ill-conditioned K": lambda: matrix_case(np.exp(-((STEPS / 30) ** 2)), error=1e-6),
    "dense Q": lambda: matrix_case(gram(12, 30), "Q"),
    "sparse Q": lambda: matrix_case(0.6**STEPS, "Q"),
    "diagonal Q": lambda: matrix_case(np.diag(np.arange(1.0, 7)), "Q"),
    "V": sampling_case,
    "coords": space_case,
    "coords, fixed range": lambda: space_case(range=150),
    "coords, free range": lambda: space_case(twins=False, range=None),
    "mesh": mesh_case,
    "mesh, fixed range": lambda: mesh_case(range=25),
    "ar1": lambda: series_case([2001, 2002, 2003, 2004, 2006, 2011], [1999, 2005, 2003, 2008, 2009, 2013, 2014]),
    "ar1, no unit gap": lambda: series_case([0, 3, 5, 10], [1, 12]),
    "ar1, even gaps": lambda: series_case([0, 2, 4, 10], [1, 12]),
    "ar1, fractional gaps": lambda: series_case([0.1, 0.25, 0.7, 3.0], [0.0, 0.3, 0.5, 4.2]),
}
SHAPED = [name for name in CASES if name.startswith(("OU", "ar1")) or name in ("mesh", "coords, free range")]
POINTS = (-1.3, 0.0, 1.2)


@cache
def build(name):
    case = CASES[name]()
    return case._replace(source=pickle.loads(pickle.dumps(case.source)))


def node_covariance(source, a):
    return np.linalg.inv(source.matrix(a).toarray())


@pytest.mark.parametrize("name", CASES)
def test_the_field_and_its_extension_have_the_dense_covariance(name):
    source, kernel, new, error = build(name)
    assert (source.shape is not None) == (name in SHAPED)
    for a in POINTS:
        expected = kernel(source.shape.value(a) if source.shape else None)
        n = len(expected) - len(new)
        rows, residual = source.projection[:n].toarray(), np.zeros_like(expected)
        if len(new):
            weights, covariance = source.extend(new, a)
            rows = np.vstack([rows, weights.toarray()])
            residual[n:, n:] = sparse.csr_array(covariance).toarray()
        assert_allclose(rows @ node_covariance(source, a) @ rows.T + residual, expected, atol=error, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_pattern_logdet_and_variance(name):
    source, _, _, error = build(name)
    rows, columns = source.pattern
    assert (rows >= columns).all() and (rows == columns).sum() == source.nodes
    assert len(set(zip(rows, columns))) == len(rows)
    assert source.labels.is_unique and source.projection.shape == (len(source.labels), source.nodes)
    for a in POINTS:
        covariance, P = node_covariance(source, a), source.projection.toarray()
        assert_allclose(source.precision(a).logdet, -np.linalg.slogdet(covariance)[1], atol=10 * error)
        nominal = 1 if name.startswith("mesh") else np.diag(P @ covariance @ P.T)
        assert_allclose(source.variance(a), nominal, atol=error)


@pytest.mark.parametrize("name", SHAPED)
def test_slopes_equal_differences(name):
    source, h = build(name).source, 0.01
    for a in POINTS:
        values = np.array([np.append(*source.precision(a + k * h)) for k in range(-3, 4)])
        stencils = (
            np.array([-1, 9, -45, 0, 45, -9, 1]) / 60 / h,
            np.array([2, -27, 270, -490, 270, -27, 2]) / 180 / h**2,
        )
        for slope, stencil in zip(source.slopes(a), stencils):
            assert (abs(np.append(*slope) - stencil @ values) <= 1e-9 * (1 + abs(values[3]))).all()


class Basis:
    """In place of a generator, so that draws become the columns of a root of the covariance."""

    def standard_normal(self, shape):
        return np.eye(*shape)


@pytest.mark.parametrize("name", CASES)
def test_draws_have_the_covariance_of_the_nodes(name):
    source, _, _, error = build(name)
    with jax.enable_x64(True):
        traced = np.asarray(jax.jit(source.correlate)(np.eye(source.nodes), 0.4))
    for root in (traced, source.draw(Basis(), 0.4, source.nodes)):
        assert_allclose(root @ root.T, node_covariance(source, 0.4), atol=error, rtol=0)


@pytest.mark.parametrize("name", ["OU ladder", "mesh", "coords, free range", "ar1", "ar1, fractional gaps"])
def test_gradients_of_the_non_centred_map(name):
    source, rng = build(name).source, np.random.default_rng(5)
    z, direction, weights = rng.normal(size=(3, source.nodes, 2))
    with jax.enable_x64(True):
        f = jax.jit(jax.value_and_grad(lambda x: (weights * source.correlate(z + x[0] * direction, x[1])).sum()))
        for a in POINTS:
            x = np.array([0, a])
            differences = [(f(x + step)[0] - f(x - step)[0]) / 2e-5 for step in 1e-5 * np.eye(2)]
            assert_allclose(f(x)[1], differences, rtol=1e-6)
