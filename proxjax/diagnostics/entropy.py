"""The entropy of the law that a weighted cloud stands for, by nearest neighbours.

Their error depends on the coordinates, while the entropy itself changes by a known Jacobian. So it
is estimated in two sets: the cloud's own, which suit thin and separate modes; and each coordinate's
normal scores, which suit edges and heavy tails. Structure that neighbours miss makes an estimate
too high, so the lower is taken. Each is measured against a Gaussian sample of the same size, which
removes the bias that comes of the dimension alone.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float, Int

from proxjax._internal import blocks, distances, limits
from proxjax._internal.meshes import vary
from proxjax._internal.xla import largest, squared_norms
from proxjax.diagnostics.moments import bulk, priorities, sample, too_few, whitening
from proxjax.domains import Domain

# More neighbours have less noise, and fewer see finer structure, which matters in more dimensions.
MANY_NEIGHBOURS, FEW_NEIGHBOURS, LOW_DIMENSION = 8, 4, 3
ROUNDS = 4  # in which the metric is fitted to the neighbours
PROBES_PER_COLUMN, MAX_PROBES = 32, 512  # points at which that is done
KNOT_EVERY = 8  # particles, along a coordinate, in the map to its normal scores
MAX_TIED = 0.01  # of the mass, whose coordinate another particle shares, as on a grid
LEAST_LENGTH, LEAST_SQUARE = 1e-15, 1e-30


def entropy(particles: Float[Array, "N p"], weights: Float[Array, " N"], domain: Domain) -> Array:
    """-∫ρ log ρ, for weights that sum to 1. Walls do not enter it."""
    estimate, bound, noise = estimates(particles, weights, domain)
    # The bound is far less noisy in many dimensions, so only a clear shortfall overrides it.
    shortfall = jnp.maximum(bound - estimate, 0)
    return bound - shortfall**5 / (shortfall**4 + (3 * noise) ** 4)


def estimates(particles: Array, weights: Array, domain: Domain) -> tuple[Array, Array, Array]:
    """The entropy by neighbours; that of a Gaussian of the same covariance, which no law exceeds;
    and about the standard error of the first."""
    limits.require_pairs(len(particles), "the entropy")
    columns, weights = particles.shape[1], _merge_copies(particles, weights)
    gaussian = jax.random.normal(jax.random.key(1), particles.shape, particles.dtype)
    # Each particle's part of the entropy that is known: that of the Gaussian sample.
    known = (squared_norms(gaussian) + columns * math.log(2 * math.pi)) / 2
    points = domain.offsets(particles, domain.centre(particles, weights))
    if (on := domain.on_sphere(columns)).any():  # thickened by radii whose entropy is known too
        thickened, radial = _thickened(particles[:, on])
        points, known = points.at[:, on].set(thickened), known - radial

    clouds, even = jnp.stack([points, gaussian]), _evened(weights)
    scores, log_jacobians, tied = jax.vmap(_normal_scores, (0, None))(clouds, even)
    found = lax.map(lambda cloud: _by_neighbours(cloud, even), jnp.concatenate([clouds, scores]))
    own, by_scores = (both[0] - both[1] for both in (found[:2], found[2:] + log_jacobians))
    estimate = even @ known + jnp.where(tied[0], own, jnp.minimum(own, by_scores))
    volumes = jax.vmap(_log_spread, (0, None))(clouds, weights)
    bound = weights @ known + volumes[0] - volumes[1]
    return estimate, bound, jnp.sqrt(columns / 2 * jnp.sum(even**2))


def clumping(particles: Float[Array, "N p"], weights: Float[Array, " N"]) -> Array:
    """The mean log of how much more volume several neighbours take than the nearest does.

    It is about the same for all laws that are smooth at the scale of their particles' spacing. It
    is higher for a sheet that is thinner than that, whose entropy comes out too high.
    """
    white = whitening(particles, bulk(particles, weights)).apply(particles)
    squares = jnp.sum(_neighbours(white, weights, jnp.arange(len(white)))[0] ** 2, axis=2)
    logs = jnp.log(squares + LEAST_SQUARE)
    return white.shape[1] / 2 * weights @ (logs.max(axis=1) - logs.min(axis=1))


def _log_spread(points: Array, weights: Array) -> Array:
    """Half the covariance's log-determinant; in two passes, as one rounds a thin direction away."""
    first = whitening(points, weights)
    return first.log_volume + whitening(first.apply(points), weights).log_volume


def _merge_copies(particles: Array, weights: Array) -> Array:
    """The weights, with those of equal particles given to the first of them."""
    indices = jnp.arange(len(particles))

    def first(rows: Array) -> Array:
        equal = distances.by_differences(rows, particles) == 0
        return jnp.where(equal, indices[None], len(indices)).min(axis=1)

    return (
        jnp.zeros_like(weights).at[blocks.map_rows(first, particles, len(particles))].add(weights)
    )


def _evened(weights: Array) -> Array:
    """Light particles thinned out, and the rest of them raised: neighbours want even weights."""
    level = jnp.sum(weights**2) * 0.999  # so that rounding drops none of equal weights
    raised = jnp.where(priorities(weights) >= level, jnp.maximum(weights, level), 0)
    return raised / raised.sum()


def _thickened(directions: Array) -> tuple[Array, Array]:
    """Points in space, Gaussian if the directions are uniform; and the entropy that each gains."""
    columns = directions.shape[1]
    squares = squared_norms(
        jax.random.normal(jax.random.key(2), directions.shape, directions.dtype)
    )
    log_scale = (columns / 2 - 1) * math.log(2) + math.lgamma(columns / 2)
    return jnp.sqrt(squares)[:, None] * directions, squares / 2 + log_scale


def _normal_scores(points: Array, weights: Array) -> tuple[Array, Array, Bool[Array, ""]]:
    """Each coordinate made about Gaussian; the entropy that this removes; and whether it has ties.

    The map is linear between knots. Bare ranks would put a thin cloud exactly on a line.
    """
    ranks, last = jnp.arange(len(points)), jnp.sum(weights > 0) - 1
    pieces = jnp.maximum(last // KNOT_EVERY, 1)
    piece = jnp.minimum(ranks // KNOT_EVERY, pieces - 1)
    below, above = piece * KNOT_EVERY, jnp.where(piece < pieces - 1, (piece + 1) * KNOT_EVERY, last)

    def coordinate(values: Array) -> tuple[Array, Array, Array]:
        order = jnp.argsort(jnp.where(weights > 0, values, jnp.inf))
        values, masses, tiny = values[order], weights[order], float(jnp.finfo(values.dtype).eps)
        knots = ndtri((jnp.cumsum(masses) - masses / 2).clip(tiny, 1 - tiny))
        run, rise = (jnp.maximum(a[above] - a[below], LEAST_LENGTH) for a in (values, knots))
        scores = knots[below] + rise * jnp.where(masses > 0, values - values[below], 0) / run
        ties = jnp.where(values == jnp.roll(values, 1), masses, 0).sum()
        return jnp.zeros_like(scores).at[order].set(scores), masses @ jnp.log(run / rise), ties

    scores, logs, ties = jax.vmap(coordinate, 1, (1, 0, 0))(points)
    return scores, logs.sum(), ties.max() > MAX_TIED


def _by_neighbours(points: Array, weights: Array) -> Array:
    """Kozachenko and Leonenko's estimate, less a constant, with masses in place of counts."""
    size, columns = points.shape
    shape = whitening(lax.stop_gradient(points), bulk(points, weights))
    count = min(PROBES_PER_COLUMN * columns, MAX_PROBES)
    probes, probe_weights = sample(lax.stop_gradient(weights), count)

    def rounder(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """In a metric in which neighbours lie equally in all directions."""
        points, log_volume = carry
        steps, found = _neighbours(lax.stop_gradient(points), weights, probes)
        shares = ((found > 0) * probe_weights[:, None]).reshape(-1) + LEAST_SQUARE
        steps = steps.reshape(-1, columns)
        units = steps * jnp.sqrt(columns / (squared_norms(steps) + LEAST_SQUARE))[:, None]
        local = whitening(units, shares / shares.sum(), too_few(weights, columns))
        # No round may stretch a direction much, as a flat cloud would have it do without end.
        local = local._replace(root=local.root + 0.01 * jnp.eye(columns, dtype=points.dtype))
        return local.apply(points), log_volume + local.log_volume

    start = vary((shape.apply(points), shape.log_volume), (points, weights))
    points, log_volume = lax.fori_loop(0, ROUNDS, rounder, start)
    steps, found = _neighbours(points, weights, jnp.arange(size))
    squares = jnp.where(found > 0, jnp.sum(steps**2, axis=2), 0).max(axis=1) + LEAST_SQUARE
    masses = found.sum(axis=1) + LEAST_SQUARE
    return log_volume + weights @ (columns / 2 * jnp.log(squares) - jnp.log(masses))


def _neighbours(
    points: Float[Array, "N p"], weights: Float[Array, " N"], rows: Int[Array, " M"]
) -> tuple[Float[Array, "M k p"], Float[Array, "M k"]]:
    """The steps from each of these rows to its nearest others; and their weights, 0 if none."""
    fixed, indices = lax.stop_gradient(points), jnp.arange(len(points), dtype=rows.dtype)
    count = MANY_NEIGHBOURS if points.shape[1] <= LOW_DIMENSION else FEW_NEIGHBOURS

    def nearest(rows: Array) -> Array:
        others = (rows[:, None] != indices[None]) & (weights > 0)[None]
        squares = jnp.where(others, distances.by_differences(fixed[rows], fixed), jnp.inf)
        return largest(-squares, count)

    near = blocks.map_rows(nearest, rows, 2 * len(points))
    others = near.astype(rows.dtype) != rows[:, None]
    return points[near] - points[rows, None], jnp.where(others, weights[near], 0)
