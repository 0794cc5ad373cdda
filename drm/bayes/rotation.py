"""The rotation of latent factors: taken out while sampling, and chosen afterwards."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from drm.arrays import Floats, Ints
from drm.bayes.priors import Prior
from drm.bayes.variables import loadings
from drm.description import Description
from drm.effects.block import Block
from drm.effects.parameters import Values

ROUNDS = 8  # of aligning the draws and averaging them

type Turns = dict[str, Floats]  # by block name, orthogonal matrices shaped (..., factors, factors)


class Anchors(NamedTuple):
    """Where neither the likelihood nor the prior sees a rotation, every draw is one of a whole orbit.

    Write the loadings as T R, with R orthogonal and T triangular in the rows of d well-loaded traits. Then R is
    uniform and independent, and T has the density of the loadings times prod |t_kk|^(d - k) (Muirhead 1982, theorem
    2.1.13). Sampling T so leaves the posterior as it is, whichever traits are the anchors.
    """

    traits: dict[str, Ints]  # by block name
    zeros: Ints  # places in theta
    diagonal: Ints
    powers: Floats

    @classmethod
    def choose(cls, description: Description, prior: Prior, values: Values) -> "Anchors":
        traits, zeros, diagonal, powers = {}, [np.empty(0, int)], [np.empty(0, int)], [np.empty(0)]
        for block in description.blocks:
            if block.low_rank and block.low_rank.free(len(block.members)).all() and prior.is_blind_to_rotation(block):
                rank, first = block.low_rank.rank, description.coordinates.slices[f"loadings_{block.name}"].start
                traits[block.name] = linalg.qr(_standardised(block, values).T, pivoting=True)[2][:rank]
                places = first + traits[block.name][:, None] * rank + np.arange(rank)
                zeros.append(places[np.triu_indices(rank, 1)])
                diagonal.append(places.diagonal()[:-1])
                powers.append(np.arange(rank - 1, 0, -1.0))
        return cls(traits, *map(np.concatenate, (zeros, diagonal, powers)))

    def turns(self, description: Description, values: Values) -> Turns:
        """What makes the anchors' loadings triangular, with a positive diagonal."""
        found = {}
        for block in (block for block in description.blocks if block.name in self.traits):
            turn, triangle = np.linalg.qr(loadings(block, values)[self.traits[block.name]].T)
            found[block.name] = turn * np.where(triangle.diagonal() < 0, -1, 1)
        return found


def _standardised(block: Block, values: Values) -> Floats:
    return loadings(block, values) / block.setting.scale[:, None]


def alignment(description: Description, values: Values, reference: Values) -> Turns:
    """For each draw, the rotation or reflection that brings its loadings nearest to their mean (Procrustes).

    Only those that leave the model as it is are allowed. The search for the mean starts at `reference`.
    """
    found = {}
    for block in description.blocks:
        if (low_rank := block.low_rank) is None:
            continue
        draws, centre = _standardised(block, values), _standardised(block, reference)
        turn = np.tile(np.eye(low_rank.rank), (len(draws), 1, 1))
        for _, columns in low_rank.turning_sets(len(block.members)):
            own, target = draws[..., columns], centre[:, columns]
            for _ in range(ROUNDS):
                left, _, right = np.linalg.svd(own.swapaxes(1, 2) @ target)
                target = (own @ left @ right).mean(axis=0)
            turn[:, *np.ix_(columns, columns)] = left @ right @ _principal_axes(target)
        found[block.name] = turn
    return found


def _principal_axes(matrix: Floats) -> Floats:
    """The turn after which the first factor explains most, and each has its largest loading positive."""
    axes = np.linalg.eigh(matrix.T @ matrix)[1][:, ::-1]
    turned = matrix @ axes
    return axes * np.where(turned[abs(turned).argmax(axis=0), np.arange(len(axes))] < 0, -1, 1)


def turn_values(description: Description, values: Values, turns: Turns) -> dict[str, Floats]:
    """Loadings L R and score coefficients alpha R."""
    turned = dict(values)
    for block in (block for block in description.blocks if block.name in turns):
        assert block.low_rank is not None
        turn, name = turns[block.name], f"loadings_{block.name}"
        if name in values:
            turned[name] = (loadings(block, values) @ turn)[..., block.low_rank.free(len(block.members))]
        if block.trend:
            alpha = values[name := block.trend.coefficients.name]
            turned[name] = (alpha.reshape(*alpha.shape[:-1], -1, turn.shape[-1]) @ turn).reshape(alpha.shape)
    return turned


def turn_nodes(description: Description, nodes: dict[str, Floats], turns: Turns) -> dict[str, Floats]:
    """Scores u R, so that the effects (L R) (u R)' are what they were."""
    turned = dict(nodes)
    for block in (block for block in description.blocks if block.name in turns):
        for name in {block.name, f"{block.name}_own"} & nodes.keys():
            turned[name] = nodes[name] @ turns[block.name]
    return turned
