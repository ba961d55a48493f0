"""Squared distances between clouds, exactly or by a matrix product."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from proxjax._internal import blocks
from proxjax._internal.meshes import vary
from proxjax._internal.xla import squared_norms, unfused

FEW_COORDINATES = 4  # up to here, differences fuse into one pass and are as fast as a product
GROUP = 16  # coordinates a pass; with 8 or fewer, XLA leaves the loop five times slower


def by_differences(a: Float[Array, "M p"], b: Float[Array, "N p"]) -> Float[Array, "M N"]:
    """Accurate however far the clouds lie from the origin, and never holds M × N × p numbers."""

    @jax.checkpoint
    def part(left: Float[Array, "k M"], right: Float[Array, "k N"]) -> Array:
        squares = (jnp.square(u[:, None] - v[None]) for u, v in zip(left, right, strict=True))
        return functools.reduce(jnp.add, squares)

    def grouped(cloud: Array) -> Float[Array, "groups k N"]:
        padded = jnp.pad(cloud.T, ((0, -cloud.shape[1] % GROUP), (0, 0)))
        return padded.reshape(-1, GROUP, len(cloud))

    if a.shape[1] <= GROUP:
        return part(a.T, unfused(lambda: b.T))
    groups = grouped(a), unfused(lambda: grouped(b))
    zeros = vary(jnp.zeros((len(a), len(b)), a.dtype), groups)
    return lax.scan(lambda total, group: (total + part(*group), None), zeros, groups)[0]


def by_product(a: Float[Array, "M p"], b: Float[Array, "N p"]) -> Float[Array, "M N"]:
    """Fast in many dimensions, but wrong by a few roundings of |a|² + |b|²."""
    left = jnp.column_stack([-2 * a, squared_norms(a), jnp.ones(len(a), a.dtype)])
    right = jnp.column_stack([b, jnp.ones(len(b), b.dtype), squared_norms(b)])
    return jnp.matmul(left, right.T, precision="highest")


def nearest(
    particles: Float[Array, "N p"], distances: Callable[[Array, Array], Array] = by_differences
) -> Float[Array, " N"]:
    """Each particle's squared distance to the closest other one."""
    indices = jnp.arange(len(particles))

    def block(rows: tuple[Array, Array]) -> Array:
        others = rows[1][:, None] != indices[None]
        return jnp.where(others, distances(rows[0], particles), jnp.inf).min(axis=1)

    return blocks.map_rows(block, (particles, indices), len(particles))
