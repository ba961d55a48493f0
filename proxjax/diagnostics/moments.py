"""A weighted cloud's covariance, the map that undoes it, and a sample of the cloud."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from proxjax._internal.meshes import vary
from proxjax._internal.xla import select, squared_norms

LEAST_VARIANCE = 1e-30
TRIMMINGS, OUTLYING = 8, 8  # rounds; and standard deviations of a Gaussian's squared radius


class Whitening(NamedTuple):
    """The mean, and the Cholesky factor of the covariance."""

    mean: Float[Array, " p"]
    root: Float[Array, "p p"]

    def apply(self, points: Float[Array, "N p"]) -> Float[Array, "N p"]:
        return solve_triangular(self.root, (points - self.mean[None]).T, lower=True).T

    @property
    def log_volume(self) -> Array:
        return jnp.log(jnp.diagonal(self.root)).sum()


def too_few(weights: Float[Array, " N"], columns: int) -> Array:
    """Whether weights that sum to 1 lie on too few points for a covariance."""
    return jnp.sum(weights**2) * (columns + 3) > 1


def whitening(points: Array, weights: Array, apart: Any = False) -> Whitening:
    """For weights that sum to 1. The coordinates that are `apart` are scaled, but not mixed."""
    mean, columns = weights @ points, points.shape[1]
    centred = points - mean[None]
    covariance = (centred * weights[:, None]).T @ centred
    variances = jnp.diagonal(covariance)
    apart = jnp.broadcast_to(apart | too_few(weights, columns), (columns,))
    covariance = jnp.where(apart[:, None] | apart[None], jnp.diag(variances), covariance)
    # The ridge keeps a flat cloud's factor real, whatever the rounding.
    ridge = 4 * columns * float(jnp.finfo(points.dtype).eps) * variances + LEAST_VARIANCE
    return Whitening(mean, jnp.linalg.cholesky(covariance + jnp.diag(ridge)))


def bulk(points: Float[Array, "N p"], weights: Float[Array, " N"]) -> Float[Array, " N"]:
    """The weights without the outliers, which would otherwise decide the covariance."""
    points, weights = lax.stop_gradient((points, weights))
    columns = points.shape[1]

    def trimmed(_: Any, kept: Array) -> Array:
        radii = squared_norms(whitening(points, kept).apply(points))
        inner = jnp.where(radii <= columns + OUTLYING * math.sqrt(2 * columns), weights, 0)
        spread = (points != points[jnp.argmax(inner)][None]).any(axis=1) & (inner > 0)
        return select(spread.any(), inner / inner.sum(), kept)

    return lax.fori_loop(0, TRIMMINGS, trimmed, vary(weights, points))


def priorities(weights: Float[Array, " N"]) -> Float[Array, " N"]:
    """Each weight over a uniform draw. Those above any level are a fair sample of the cloud."""
    draws = jax.random.uniform(jax.random.key(0), weights.shape, weights.dtype)
    return lax.stop_gradient(weights) / (1 - draws)


def sample(weights: Float[Array, " N"], size: int) -> tuple[Int[Array, " M"], Float[Array, " M"]]:
    """At most `size` particles, and weights with which they stand for the cloud.

    This is Duffield, Lund and Thorup's priority sampling, so it passes over the weightless.
    """
    if len(weights) <= size:
        return jnp.arange(len(weights)), weights
    levels, chosen = lax.top_k(priorities(weights), size + 1)
    raised = jnp.maximum(weights[chosen[:-1]], levels[-1])
    return chosen[:-1], raised / raised.sum()
