"""All of space, and what every domain can be asked."""

import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from proxjax._internal.distances import by_differences


class Domain(eqx.Module):
    """Euclidean space, which is the default, and the base of the other domains."""

    is_free: ClassVar[bool] = True  # whether it is all of space
    has_edges: ClassVar[bool] = False  # walls or joined sides, which straight distances ignore

    def fitted(self, particles: Float[Array, "N p"]) -> "Domain":
        """The domain for a cloud of this shape and dtype. It refuses particles outside."""
        return self

    def project(self, points: Float[Array, "N p"]) -> Float[Array, "N p"]:
        """Points that may have left, put back."""
        return points

    def tangent(self, points: Float[Array, "N p"], vectors: Float[Array, "N p"]) -> Array:
        """The part of each vector that lies along the domain."""
        return vectors

    def travel(self, points: Array, velocities: Array, time: Any) -> tuple[Array, Array]:
        """Free motion for this long: where it ends, and its velocities there."""
        return points + time * velocities, velocities

    def walls(self, points: Float[Array, "N p"]) -> tuple[Array, Array, Bool[Array, " p"]]:
        """In each coordinate: the bounds, which may be infinite, and whether they are joined."""
        far = jnp.full(points.shape[1], jnp.inf, points.dtype)
        return -far, far, jnp.zeros(points.shape[1], bool)

    def on_sphere(self, columns: int) -> np.ndarray:
        """Which coordinates lie on a sphere."""
        return np.zeros(columns, bool)

    def difference(self, a: Float[Array, "*M"], b: Float[Array, "*M"], axis: Any) -> Array:
        """a - b in one coordinate or a slice of them, the short way round."""
        return a - b

    def centre(self, points: Float[Array, "N p"], weights: Float[Array, " N"]) -> Array:
        """A point whose `offsets` keep the cloud in one piece, as far as that can be done."""
        return jnp.zeros_like(points[0])

    def offsets(self, points: Float[Array, "N p"], centre: Float[Array, " p"]) -> Array:
        """`difference` in every coordinate."""
        return jnp.stack([self.difference(a, centre[k], k) for k, a in enumerate(points.T)], 1)

    def kernel_along(self, a: Array, b: Array, width: Array, axis: int) -> Array:
        """The factor of `kernel` that belongs to one coordinate."""
        return jnp.exp(jnp.square(a - b) * (-0.5 / width**2))

    def kernel_among(
        self, centre: Array, offsets: Float[Array, " G"], width: Array, axis: int
    ) -> Array:
        """`kernel_along` between all pairs of points at these offsets from a centre."""
        return self.kernel_along(offsets[:, None], offsets[None], width, axis)

    def kernel(self, a: Float[Array, "M p"], b: Float[Array, "N p"], width: Array) -> Array:
        """The density of a diffusion from each of a to each of b, times `kernel_mass`."""
        return jnp.exp(self.squared_distances(a, b) * (-0.5 / width**2))

    def squared_distances(self, a: Float[Array, "M p"], b: Float[Array, "N p"]) -> Array:
        """By differences, so they hold however far the cloud lies from the origin."""
        return by_differences(a, b)

    def is_direct(self, points: Float[Array, "N p"], offsets: Float[Array, "N p"]) -> Array:
        """Whether travel by each offset is the shortest path to where it ends."""
        return jnp.ones(len(points), bool)

    def paths(self, a: Float[Array, "M p"], b: Float[Array, "N p"]) -> tuple[Array, Any]:
        """The squared length of each shortest path, and the log of how it stretches volume."""
        return self.squared_distances(a, b), 0

    def log_kernel_mass(self, width: Array, columns: int) -> Array:
        return jnp.log(math.sqrt(2 * math.pi) * jnp.broadcast_to(width, (columns,))).sum()

    def kernel_variance(self, variance: Array, columns: int) -> Array:
        """The squared width at which `kernel` spreads as `travel` does under this much noise."""
        return variance

    def max_widths(self) -> Any:
        """In each coordinate, the widest kernel whose mass is accurate."""
        return jnp.inf

    def max_width(self) -> Any:
        """The widest kernel that is accurate as the law of a diffusion."""
        return jnp.min(self.max_widths())

    def contains(self, points: Float[Array, "M p"]) -> Bool[Array, " M"]:
        return jnp.ones(len(points), bool)

    def dimension(self, columns: int) -> int:
        return columns - int(self.on_sphere(columns).any())
