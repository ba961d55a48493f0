"""Find the bulk of a cloud, so that a few far particles do not stretch a lattice."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from proxjax._internal.rounding import GOLDEN
from proxjax._internal.xla import largest
from proxjax.domains import Domain

MAX_COLUMNS = 3
PROBES = 16
STRAGGLERS = 32  # at most so many particles are left outside
LEEWAY = 1.5  # none of which is nearer the centre than this times the farthest of the others


class Bulk(NamedTuple):
    """A particle in its middle; which belong to it; and indices that include every straggler."""

    centre: Float[Array, " p"]
    members: Bool[Array, " N"]
    farthest: Int[Array, " S"]


def find_bulk(domain: Domain, particles: Float[Array, "N p"], weights: Array) -> Bulk:
    """Particles of weight 0 are neither members nor stragglers."""
    particles, counted = lax.stop_gradient(particles), weights != 0
    chosen = spread_over(counted)
    gaps = jnp.sqrt(domain.squared_distances(particles[chosen], particles[chosen]))
    centre = particles[chosen[jnp.argmin(gaps.sum(axis=1))]]
    distances = jnp.where(counted, reach(coordinates(domain, particles, centre)), 0)
    farthest = largest(distances, STRAGGLERS + 1)
    return Bulk(centre, counted & (distances <= LEEWAY * distances[farthest].min()), farthest)


def spread_over(allowed: Bool[Array, " N"], preferred: Array | int = -1) -> Int[Array, " PROBES"]:
    """Indices of a few allowed particles, whatever their order. If too few are, they repeat."""
    indices = jnp.arange(len(allowed), dtype=jnp.int32)
    scores = (indices.astype(jnp.uint32) * GOLDEN).astype(jnp.float32)
    scores = jnp.where(allowed, jnp.where(indices == preferred, jnp.inf, scores), -1)
    chosen = largest(scores, PROBES)
    return jnp.where(allowed[chosen], chosen, chosen[0])


def coordinates(domain: Domain, points: Array, centre: Array) -> Float[Array, "p N"]:
    return jnp.stack([domain.difference(a, centre[k], k) for k, a in enumerate(points.T)])


def reach(offsets: Float[Array, "p N"]) -> Float[Array, " N"]:
    return jnp.abs(lax.stop_gradient(offsets)).max(axis=0)


def bounds(offsets: Float[Array, "p N"], counted: Bool[Array, " N"]) -> Float[Array, "2 p"]:
    """The least and the greatest in each coordinate, of these offsets and of 0."""
    inside = jnp.where(counted[None], lax.stop_gradient(offsets), 0)
    return jnp.stack([jnp.minimum(inside.min(axis=1), 0), jnp.maximum(inside.max(axis=1), 0)])


def require_few_columns(name: str, columns: int, remedy: str = "") -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(
            f"particles must have at most {MAX_COLUMNS} columns for {name}, got {columns}{remedy}"
        )
