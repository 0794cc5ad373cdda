"""Trees as people have them."""

import io
import pickle
import subprocess
import sys

import dendropy
import jax
import numpy as np
import pytest
from Bio import Phylo
from numpy.testing import assert_allclose, assert_array_equal

from drm.errors import DataError, FormulaError
from drm.sources import phylo, random_tree, read_tree, read_trees

PLAIN = "((Homo_sapiens:1,'O''Neil é':1):1,c:2);"
TIPS = ("Homo_sapiens", "O'Neil é", "c")
SHARED = [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]
NEXUS = """#NEXUS
begin taxa; dimensions ntax=3; taxlabels c Homo_sapiens 'O''Neil é'; end;
begin trees;
translate 1 c, 2 Homo_sapiens, 3 'O''Neil é';
tree one = [&R] ((2:1,3[&rate=0.1,hpd={1,2}]:1):1,1:2);
end;
"""
SPELLINGS = {
    "plain": PLAIN,
    "comments and support": "[made today] ((Homo_sapiens[x]:1,'O''Neil é':1[&y=2])95/0.9:1,c:2)root:5;",
    "Windows": "\ufeff((Homo_sapiens:1e0,\r\n  'O''Neil é' : 1.0):1,\r\n c:2);\r\n\r\n",
    "Nexus": NEXUS,
    "Nexus on Windows": "\ufeff" + NEXUS.lower().replace("homo", "Homo").replace("o''n", "O''N").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_text_and_files(text, tmp_path):
    path = tmp_path / "tree (dated, 2).txt"
    path.write_bytes(text.encode())
    for source in (text, path, str(path)):
        tree = read_tree(source)
        assert tree.tips == TIPS
        assert_allclose(tree.covariance(), SHARED)


def test_trees_of_other_libraries():
    for other in (
        dendropy.Tree.get(data=PLAIN, schema="newick", preserve_underscores=True),
        Phylo.read(io.StringIO(PLAIN), "newick"),
        Phylo.read(io.StringIO("#NEXUS\nbegin trees;\ntree t = ((a:1,'b c':1):1,c:2);\nend;"), "nexus"),
    ):
        assert read_tree(other).tips in (TIPS, ("a", "b c", "c"))
        assert_allclose(read_tree(other).covariance(), SHARED)


def test_newick_and_pickle_lose_nothing():
    for tree in (random_tree(40, seed=1), read_tree("(((a:1e-20)'x (y)':0.1,'[b]':0,A:3)0.9:1,'1-2':2)r;")):
        for copy in (read_tree(tree.newick()), pickle.loads(pickle.dumps(tree))):
            assert copy.labels == tree.labels and not copy.length.flags.writeable
            assert_array_equal(copy.parent, tree.parent)
            assert_array_equal(copy.length, tree.length)


def test_random_trees_are_ultrametric_and_repeatable():
    for tips in (2, 3, 50):
        assert_allclose(np.diag(random_tree(tips, seed=2).covariance()), np.ones(tips))
    assert random_tree(9, seed=2).newick() == random_tree(9, seed=2).newick() != random_tree(9, seed=3).newick()


def test_a_ladder_ten_thousand_deep():
    limit, n = sys.getrecursionlimit(), 10_000
    tree = read_tree("(" * n + "t0:1" + "".join(f",t{k + 1}:{k + 1}):1" for k in range(n)) + ";")
    assert sys.getrecursionlimit() == limit
    assert read_tree(tree.newick()).labels == tree.labels
    for model in ("BM", "OU"):
        source = phylo(tree.tips, tree, model=model)
        assert_allclose(source.variance(0.3)[: n + 1], 1)
        with jax.enable_x64(True):
            traced = jax.jit(source.correlate)(np.random.default_rng(1).standard_normal((source.nodes, 1)), 0.3)
        assert_allclose(traced, source.draw(np.random.default_rng(1), 0.3, 1), atol=1e-11)


def test_several_trees_are_never_cut_to_the_first():
    assert len(read_trees(PLAIN + "\n" + PLAIN)) == 2
    with pytest.raises(DataError, match="2 trees.*read_trees"):
        read_tree(PLAIN + PLAIN)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("((a:1,b:-0.5):1,c:2);", "branch to 'b' has length -0.5"),
        ("((a:1,b:1),c:2);", "ancestor of 'a', 'b' has no length"),
        ("((a,b),c);", "no branch lengths"),
        ("((a:1,b:1):1,a:2);", "repeated.*'a'"),
        ("#NEXUS\nbegin trees; tree t = ((a:1,b:1):1,a:2); end;", "'a' is repeated"),
        ("((a:1,:1):1,c:2);", "Tip 2.*after 'a'"),
        ("((a:1,b:x):1,c:2);", "line 1"),
        ("((a b:1,d:1):1,c:2);", "single quotes"),
        ("((a:1,b:1):1,c:2", "cannot be read"),
        ("#NEXUS\nbegin taxa; dimensions ntax=1; taxlabels a; end;", "no tree"),
        (np.eye(2), "vcv"),
    ],
)
def test_faulty_trees(source, message):
    with pytest.raises(DataError, match=message):
        read_tree(source)


@pytest.mark.parametrize(("content", "message"), [(PLAIN.encode("latin-1"), "UTF-8"), (b"\n", "no tree")])
def test_faulty_files(content, message, tmp_path):
    (tmp_path / "tree").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_tree(tmp_path / "tree")


def test_labels_go_on_to_other_tips_and_ancestors():
    source = phylo(["c d", "2"], "(((a:1,2.0:1)Aves:1,c_d:1)100:1,((e:1,node8:1)x:1,f:1)x:1);")
    assert list(source.labels) == ["c d", "2", "a", "e", "node8", "f", "node7", "node8'", "Aves", "node10", "node11"]
    assert_allclose(3 * source.variance(0), [2, 3, 3, 3, 3, 2, 0, 1, 2, 1, 2])


def test_matching_species():
    with pytest.raises(DataError, match="'Homo sapien' is in the data but not in the tree.*mean 'Homo_sapiens'"):
        phylo(["c", "Homo sapien"], PLAIN)
    with pytest.raises(DataError, match="one spelling"):
        phylo(["Homo sapiens", "Homo_sapiens"], PLAIN)
    with pytest.raises(DataError, match="'a b c'"):
        phylo(["a b c"], "('a_b c':1,'a b_c':1);")
    with pytest.raises(DataError, match="'d'.*not in the tree"):
        phylo(["c"], PLAIN).extend(["d"], 0)
    assert_allclose(phylo(["a b", "a_b"], "(a_b:1,'a b':2);").variance(0)[:2], [1, 0.5])


def test_a_covariance_in_place_of_the_tree():
    vcv = 2 * read_tree(PLAIN).covariance()
    assert_allclose(phylo(["c", "Homo sapiens"], vcv=vcv).variance(0), 2)
    for options in ({}, {"tree": PLAIN, "vcv": vcv}, {"vcv": vcv, "model": "OU"}, {"tree": PLAIN, "model": "EB"}):
        with pytest.raises(FormulaError):
            phylo(["c"], **options)


def test_tree_libraries_load_on_first_use():
    script = "import sys, drm.sources; assert not {'dendropy', 'Bio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
