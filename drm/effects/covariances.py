"""How the members of a block covary within a level: each kind gives a factor L, with covariance L L'."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from drm.arrays import Bools, Floats, Ints
from drm.effects.factor import Atoms, CovarianceFactor
from drm.effects.parameters import Parameter
from drm.effects.regression import Regression

START = 0.5  # an SD starts at this share of its scale
MAX_UNSTRUCTURED = 120  # effects that are freely correlated: 7,260 parameters, whose Hessian takes 0.4 GB


class Setting(NamedTuple):
    """What a covariance needs to know of its block."""

    name: str
    labels: tuple[str, ...]
    scale: Floats  # for each member, the SD at which it moves its predictor by about one unit
    linear: bool  # whether to let the entries of L be the parameters, where the model is the same

    def sds(self, members: list[int], labels: tuple[str, ...] = ()) -> Atoms:
        """One SD for each of these members; if linear, a signed one, for which 0 is an ordinary value."""
        labels, scale = labels or tuple(self.labels[m] for m in members), self.scale[members]
        if self.linear:
            return Atoms(
                "identity", Parameter(f"root_{self.name}", "root", labels, "real", START * scale, np.diag(scale))
            )
        origin, basis = np.log(START * scale), np.eye(len(members))
        return Atoms("exp", Parameter(f"sd_{self.name}", "sd", labels, "positive", origin, basis, scale))


class Covariance(Protocol):
    def factor(self, setting: Setting) -> CovarianceFactor: ...


@dataclass(frozen=True, eq=False)
class Correlated:
    """Sets of members, unstructured within a set and independent between sets.

    Within a set, L[i, j] = sd_i z_ij prod_{k<j} sqrt(1 - z_ik^2), with z_ii = 1 and the partial correlations
    z = tanh(link). So z_i0 is a plain correlation with the first member. A regression over the levels may stand in
    for any log SD, and for any z_i0.
    """

    sets: tuple[tuple[int, ...], ...]
    sd_models: Mapping[int, Regression] = field(default_factory=dict)
    pair_models: Mapping[tuple[int, int], Regression] = field(default_factory=dict)
    symmetric: bool = False  # mix a modelled first pair as (c u + d v, c u - d v), which matters if levels are related

    def is_constant(self, members: tuple[int, ...]) -> bool:
        return not any(m in self.sd_models or (members[0], m) in self.pair_models for m in members)

    def factor(self, setting: Setting) -> CovarianceFactor:
        free = [members for members in self.sets if setting.linear and self.is_constant(members)]
        linked = [members for members in self.sets if not (setting.linear and self.is_constant(members))]
        atoms: list[Atoms] = []
        number: dict[tuple[str, object], int] = {}

        def add(new: Atoms, keys: list) -> None:
            if keys:
                number.update({(new.function, key): len(number) + i for i, key in enumerate(keys)})
                atoms.append(new)

        cells = [(i, j) for members in free for at, i in enumerate(members) for j in members[: at + 1]]
        if cells:
            add(Atoms("identity", _root(setting, cells)), cells)
        if linked:
            constant = [m for members in linked for m in members if m not in self.sd_models]
            add(setting._replace(linear=False).sds(constant), constant)
            pairs = [(j, i) for members in linked for at, j in enumerate(members) for i in members[at + 1 :]]
            pairs = [pair for pair in pairs if pair not in self.pair_models]
            labels = tuple(f"{setting.labels[j]}, {setting.labels[i]}" for j, i in pairs)
            origin, basis = np.zeros(len(pairs)), np.eye(len(pairs))
            partial = Parameter(f"partial_{setting.name}", "partial", labels, "correlation", origin, basis)
            for function in ("tanh", "sech"):
                add(Atoms(function, partial), pairs)
        for member, model in self.sd_models.items():
            add(Atoms("exp", model), [member])
        for pair, model in self.pair_models.items():
            for function in ("tanh", "sech", *(_HALF_ANGLES if self.symmetric else ())):
                add(Atoms(function, model), [pair])

        column = {member: at for at, member in enumerate(m for members in self.sets for m in members)}
        entries = [(i, column[j], 1.0, [number["identity", (i, j)]]) for i, j in cells]
        for members in linked:
            for at, i in enumerate(members):
                remainder = [number["exp", i]]
                for j in members[: at + 1]:
                    product = remainder if i == j else [*remainder, number["tanh", (j, i)]]
                    if self.symmetric and members[:2] in self.pair_models and j in members[:2]:
                        # The first two columns turn by [[c, d], [d, -c]], with c^2 - d^2 the pair's correlation.
                        c, d = (number[function, members[:2]] for function in _HALF_ANGLES)
                        turn = [(1.0, c), (1.0, d)] if j == members[0] else [(1.0, d), (-1.0, c)]
                        entries += [(i, column[k], sign, [*product, atom]) for k, (sign, atom) in zip(members, turn)]
                    else:
                        entries.append((i, column[j], 1.0, product))
                    if i != j:
                        remainder = [*remainder, number["sech", (j, i)]]
        return CovarianceFactor.of(len(setting.labels), atoms, entries)

    def links(self, setting: Setting, matrix: Floats, margin: float) -> Iterator["Element"]:
        """The inverse of `factor`, for the sets that no regression acts on."""
        labels = setting.labels
        for members in filter(self.is_constant, self.sets):
            root = _triangular_root(matrix[np.ix_(members, members)], setting.scale[list(members)], margin)
            left = np.sqrt(
                np.cumsum(root[:, ::-1] ** 2, axis=1)[:, ::-1]
            )  # the SD not yet explained by earlier members
            for a, i in enumerate(members):
                if setting.linear:
                    for b, j in enumerate(members[: a + 1]):
                        yield f"root_{setting.name}", f"{labels[i]}, {labels[j]}", root[a, b]
                    continue
                yield f"sd_{setting.name}", labels[i], np.log(left[a, 0])
                for b, j in enumerate(members[:a]):
                    yield (
                        f"partial_{setting.name}",
                        f"{labels[j]}, {labels[i]}",
                        np.arcsinh(root[a, b] / left[a, b + 1]),
                    )


type Element = tuple[str, str, float]  # a parameter's name, one of its labels, and a link-scale value


def _triangular_root(matrix: Floats, scale: Floats, margin: float) -> Floats:
    """A Cholesky factor that a singular matrix has too, with a diagonal of at least `margin` in units of `scale`."""
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    root = np.linalg.qr((vectors * np.sqrt(values.clip(0))).T, mode="r").T
    root = root * np.where(root.diagonal() < 0, -1, 1)
    np.fill_diagonal(root, root.diagonal().clip(max(margin, 1e-12)))
    return scale[:, None] * root


_HALF_ANGLES = ("sqrt((1 + tanh) / 2)", "sqrt((1 - tanh) / 2)")


def _root(setting: Setting, cells: list[tuple[int, int]]) -> Parameter:
    """Free entries of a triangular L. A variance of 0 and a correlation of 1 are then ordinary points."""
    row, column = np.array(cells).T
    labels = tuple(f"{setting.labels[i]}, {setting.labels[j]}" for i, j in cells)
    scale = setting.scale[row]
    return Parameter(f"root_{setting.name}", "root", labels, "real", START * scale * (row == column), np.diag(scale))


@dataclass(frozen=True, eq=False)
class Common:
    """Independent members with one SD: L = sd I."""

    def factor(self, setting: Setting) -> CovarianceFactor:
        count = len(setting.labels)
        sd = setting._replace(scale=np.exp(np.log(setting.scale).mean(keepdims=True))).sds([0], ("common",))
        return CovarianceFactor.of(count, [sd], [(m, m, 1.0, [0]) for m in range(count)])

    def links(self, setting: Setting, matrix: Floats, margin: float) -> Iterator[Element]:
        sd = max(np.sqrt(matrix.diagonal().mean()), max(margin, 1e-12) * setting.scale.min())
        yield (f"root_{setting.name}", "common", sd) if setting.linear else (f"sd_{setting.name}", "common", np.log(sd))


@dataclass(frozen=True, eq=False)
class Known:
    """One member whose covariance is its source's: L = 1."""

    def factor(self, setting: Setting) -> CovarianceFactor:
        return CovarianceFactor.of(1, [], [(0, 0, 1.0, [])])


@dataclass(frozen=True, eq=False)
class LowRank:
    """L = the loadings, members by `rank`. In `pattern`, a number fixes a loading and NaN frees it.

    No loading is fixed to pin down the rotation: the optimiser steps across it, and results choose one afterwards.
    """

    rank: int
    pattern: Floats | None = None
    scores: Regression | None = None  # the scores have mean X alpha, with this regression's design over the levels
    residual_scores: bool = True  # False leaves the scores at their mean: a constrained ordination

    def factor(self, setting: Setting) -> CovarianceFactor:
        count = len(setting.labels)
        pattern = np.full((count, self.rank), np.nan) if self.pattern is None else self.pattern
        member, column = np.nonzero(pattern != 0)
        free = np.isnan(pattern[member, column])
        labels = tuple(f"{setting.labels[m]}, LV{k + 1}" for m, k in zip(member[free], column[free]))
        scale = setting.scale[member[free]]
        # Any start of full rank will do until the residuals suggest a better one.
        origin = START * scale * np.cos(np.pi * column[free] * (member[free] + 0.5) / count) / np.sqrt(self.rank)
        loadings = Parameter(f"loadings_{setting.name}", "loadings", labels, "real", origin, np.diag(scale), scale)
        product: Ints = np.where(free, np.cumsum(free) - 1, -1)[:, None]
        constant = np.where(free, 1.0, pattern[member, column])
        return CovarianceFactor(count, self.rank, (Atoms("identity", loadings),), member, column, constant, product)

    def free(self, members: int) -> Bools:
        return np.ones((members, self.rank), bool) if self.pattern is None else np.isnan(self.pattern)

    def filled(self, loadings: Floats, members: int) -> Floats:
        """The matrix that has these free loadings."""
        matrix = np.empty((members, self.rank)) if self.pattern is None else self.pattern.copy()
        matrix[self.free(members)] = loadings
        return matrix

    def turning_sets(self, members: int) -> list[tuple[Ints, Ints]]:
        """The free rows and the columns of each set of factors that may turn into one another without changing the
        model: they have the same loadings fixed, and all of those at 0."""
        free, sets = self.free(members), dict[bytes, list[int]]()
        for column in np.flatnonzero(~self.filled(np.zeros(free.sum()), members).any(axis=0)).tolist():
            sets.setdefault(free[:, column].tobytes(), []).append(column)
        return [(np.flatnonzero(free[:, columns[0]]), np.array(columns)) for columns in sets.values()]

    def score_coefficients(self, setting: Setting) -> Parameter:
        """alpha, predictors by rank, laid out by rows."""
        assert self.scores is not None
        single = self.scores.parameter
        labels = tuple(f"{term}, LV{k + 1}" for term in single.labels for k in range(self.rank))
        basis = np.kron(single.basis, np.eye(self.rank)).astype(float)
        origin = basis @ (START * np.eye(single.size, self.rank).ravel())
        return Parameter(f"lv_{setting.name}", "lv", labels, "real", origin, basis, np.repeat(single.scale, self.rank))

    def symmetries(self) -> list[Floats]:
        """The matrices G for which (L, alpha) -> (L (I + e G), alpha (I - e G')) leaves the model as it is."""
        unit, pairs = np.eye(self.rank), [(a, b) for a in range(self.rank) for b in range(self.rank)]
        if self.residual_scores:
            turns = [np.outer(unit[a], unit[b]) - np.outer(unit[b], unit[a]) for a, b in pairs if a < b]
        else:
            turns = [np.outer(unit[a], unit[b]) for a, b in pairs]
        if self.pattern is None:
            return turns
        # A pattern keeps a symmetry when the symmetry moves none of the fixed loadings, whatever the free ones are.
        fixed, generic = ~np.isnan(self.pattern), np.nan_to_num(self.pattern, nan=1.0)
        return [turn for turn in turns if not (generic @ turn)[fixed].any()]
