"""The entropy of the law that a weighted cloud stands for.

Nearest neighbours alone are biased by several nats in 50 dimensions. So the cloud is fitted with
one Gaussian, or with one on each side of a cut, whose entropy is known; and neighbours estimate
only how far it falls short of that, against a Gaussian sample that shares their bias.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import digamma, xlogy
from jaxtyping import Array, Bool, Float

from proxjax._internal import blocks, distances, limits
from proxjax._internal.xla import matvec, squared_norms
from proxjax.diagnostics.moments import whitening
from proxjax.domains import Domain

NEIGHBOUR = 4  # the k-th nearest, so that a few near copies of a particle do no harm
FEW_DIMENSIONS = 2  # up to here neighbours alone have no bias to speak of
CUT_ITERATIONS, THRESHOLDS = 12, 33


def entropy(particles: Float[Array, "N p"], weights: Float[Array, " N"], domain: Domain) -> Array:
    """-∫ρ log ρ, for weights that sum to 1."""
    size, columns = particles.shape
    limits.require_pairs(size, "the entropy")
    weights = _merge_copies(particles, weights)
    if type(domain) is not Domain:
        return _by_neighbours(particles, weights, domain)
    if columns <= FEW_DIMENSIONS:
        shape = whitening(particles, weights)
        return shape.log_volume + _by_neighbours(shape.apply(particles), weights, domain)
    sides = _best_cut(lax.stop_gradient(particles), lax.stop_gradient(weights))
    return _fitted(particles, weights, sides) - _shortfall(particles, weights, sides)


def _merge_copies(particles: Array, weights: Array) -> Array:
    """The weights, with those of equal particles given to the first of them."""
    indices = jnp.arange(len(particles))

    def first(rows: Array) -> Array:
        equal = distances.by_differences(rows, particles) == 0
        return jnp.where(equal, indices[None], len(indices)).min(axis=1)

    return (
        jnp.zeros_like(weights).at[blocks.map_rows(first, particles, len(particles))].add(weights)
    )


def _kth_distances(points: Array, groups: Array, weights: Array, domain: Domain, k: int) -> Array:
    """To the k-th nearest other point of the same group, squared; and the mass out to there."""
    indices = jnp.arange(len(points))

    def block(rows: tuple[Array, Array, Array]) -> Array:
        others = (rows[1][:, None] == groups[None]) & (rows[2][:, None] != indices[None])
        squares = jnp.where(
            others & (weights > 0)[None], domain.squared_distances(rows[0], points), jnp.inf
        )

        def next_nearest(_: Any, reach: Array) -> Array:
            further = jnp.where(squares > reach[:, None], squares, jnp.inf).min(axis=1)
            return jnp.where(further < jnp.inf, further, reach)

        reach = lax.fori_loop(0, k, next_nearest, jnp.full_like(squares[:, 0], 1e-30))
        within = (squares <= reach[:, None]).astype(weights.dtype)
        counts = matvec(within, jnp.ones_like(weights))
        return jnp.stack([reach, matvec(within, weights), jnp.maximum(counts, 1)], axis=1)

    return blocks.map_rows(block, (points, groups, indices), 2 * len(points))


def _by_neighbours(points: Array, weights: Array, domain: Domain) -> Array:
    """Kozachenko and Leonenko's estimate, with the mass in each ball in place of its count."""
    reach, mass, count = _kth_distances(
        points, jnp.zeros(len(points)), weights, domain, NEIGHBOUR
    ).T
    mean = jnp.where(mass > 0, mass / count, 1)
    log_mass = jnp.log(mean) + digamma(count)
    return weights @ (domain.log_ball(points, jnp.sqrt(reach)) - log_mass)


def _parts(weights: Array, sides: Bool[Array, " N"]) -> tuple[Array, Float[Array, "2 N"]]:
    """The mass on each side of a cut, and the weights within it. An empty side copies the whole."""
    split = jnp.stack([jnp.where(sides, 0, weights), jnp.where(sides, weights, 0)])
    masses = split.sum(axis=1)
    split = jnp.where(masses[:, None] > 0, split, weights[None])
    return masses, split / split.sum(axis=1, keepdims=True)


def _fitted(particles: Array, weights: Array, sides: Array) -> Array:
    """The entropy, if each side were Gaussian."""
    columns = particles.shape[1]

    def gaussian(weights: Array) -> Array:
        # A sample's log-determinant falls short by a known amount, from Wishart's law.
        count = jnp.maximum(1 / jnp.sum(weights**2), 2)
        used = jnp.where(count < columns + 3, 0, jnp.arange(columns, dtype=weights.dtype))
        bias = jnp.sum(digamma((count - 1 - used) / 2) - jnp.log(count / 2)) / 2
        constant = columns / 2 * math.log(2 * math.pi * math.e)
        return constant + whitening(particles, weights).log_volume - bias

    masses, within = _parts(weights, sides)
    return masses @ lax.map(gaussian, within) - xlogy(masses, masses).sum()


def _best_cut(particles: Array, weights: Array) -> Bool[Array, " N"]:
    """The cut between two modes, or none. Any cut bounds the entropy above, so the least wins."""
    columns, shape = particles.shape[1], whitening(particles, weights)
    white, centred = shape.apply(particles), particles - shape.mean[None]
    norms = squared_norms(white)
    # Modes part along the widest axis, or along that of least kurtosis, or of most skewness.
    widest = centred @ jnp.linalg.eigh(shape.root @ shape.root.T)[1][:, -1]
    flattest = white @ jnp.linalg.eigh((white * (weights * norms)[:, None]).T @ white)[1][:, 0]
    skewed = white @ ((weights * norms) @ white)

    def refined(scores: Array) -> Array:
        def again(_: Any, sides: Array) -> Array:  # Fisher's discriminant, once whitened
            return _threshold(white @ (jnp.where(sides, weights, 0) @ white), weights)

        return lax.fori_loop(0, CUT_ITERATIONS, again, _threshold(scores, weights))

    cuts = jax.vmap(refined)(jnp.stack([widest, flattest, skewed]))
    by_spread = _threshold(jnp.log(squared_norms(centred) + 1e-30), weights)
    cuts = jnp.concatenate([jnp.zeros_like(cuts[:1]), cuts, by_spread[None]])

    def score(sides: Array) -> Array:
        # A cut that was fitted to the sample gains this much by chance.
        chance = 2 * columns * jnp.sum(weights**2)
        masses, within = _parts(weights, sides)
        too_few = (masses > 0) & (jnp.sum(within**2, axis=1) * 3 > 1)
        return _fitted(particles, weights, sides) + sides.any() * chance + 1e9 * too_few.any()

    return cuts[jnp.argmin(lax.map(score, cuts))]


def _threshold(scores: Array, weights: Array) -> Bool[Array, " N"]:
    """Otsu's cut of some numbers into two groups."""
    scores = scores - weights @ scores
    spread = jnp.sqrt(weights @ scores**2)
    cuts = spread * jnp.linspace(-3, 3, THRESHOLDS, dtype=scores.dtype)
    above = jnp.where(scores[None] > cuts[:, None], weights[None], 0)
    mass = above.sum(axis=1)
    return scores > cuts[jnp.argmax((above @ scores) ** 2 / (mass * (1 - mass) + 1e-6))]


def _shortfall(particles: Array, weights: Array, sides: Array) -> Array:
    """How far the entropy lies under `_fitted`, by nearest neighbours."""
    size, columns = particles.shape
    coin_key, sample_key = jax.random.split(jax.random.key(0x656E74))
    # Thinned to a sample of about equal weights, which the Gaussian one can then mirror.
    ceiling = jnp.minimum(weights.max(), 2 * jnp.sum(weights**2))
    kept = jax.random.uniform(coin_key, (size,), weights.dtype) * ceiling < weights
    equal = kept.astype(weights.dtype) / kept.sum().astype(weights.dtype)
    within = _parts(equal, sides)[1]

    def log_radii(points: Array) -> Array:
        white = lax.map(lambda own: whitening(points, own).apply(points), within)
        white = jnp.where(sides[:, None], white[1], white[0])
        reach = _kth_distances(white, sides, equal, Domain(), NEIGHBOUR)[:, 0]
        return columns / 2 * equal @ jnp.log(reach)

    gaussian = jax.random.normal(sample_key, particles.shape, particles.dtype)
    own, reference = lax.map(log_radii, jnp.stack([particles, gaussian]))
    # It cannot be negative; and where it is within its own noise, 0 is the better guess.
    shortfall, noise = jnp.maximum(reference - own, 0), (1 + columns / 12) / kept.sum()
    return shortfall**3 / (shortfall**2 + 4 * noise.astype(weights.dtype))
