"""A weighted cloud's covariance, and the map that undoes it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

LEAST_VARIANCE = 1e-30


class Whitening(NamedTuple):
    """The mean, and the Cholesky factor of the covariance."""

    mean: Float[Array, " p"]
    root: Float[Array, "p p"]

    def apply(self, points: Float[Array, "N p"]) -> Float[Array, "N p"]:
        return solve_triangular(self.root, (points - self.mean[None]).T, lower=True).T

    @property
    def log_volume(self) -> Array:
        return jnp.log(jnp.diagonal(self.root)).sum()


def whitening(points: Array, weights: Array, diagonal: bool | Array = False) -> Whitening:
    """For weights that sum to 1. With too few points for a covariance, it is `diagonal`."""
    mean, columns = weights @ points, points.shape[1]
    centred = points - mean[None]
    covariance = (centred * weights[:, None]).T @ centred
    variances = jnp.diagonal(covariance)
    diagonal |= jnp.sum(weights**2) * (columns + 3) > 1
    # The ridge keeps a flat cloud's factor real, whatever the rounding.
    ridge = 4 * columns * float(jnp.finfo(points.dtype).eps) * variances + LEAST_VARIANCE
    covariance = jnp.where(diagonal, jnp.diag(variances), covariance) + jnp.diag(ridge)
    return Whitening(mean, jnp.linalg.cholesky(covariance))
