"""A box, with walls that reflect or sides that are joined."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from proxjax._internal import checks
from proxjax._internal.distances import FEW_COORDINATES
from proxjax._internal.xla import unfused, when_cheap
from proxjax.domains.space import Domain

PERIODS_PER_WIDTH = 8  # a Gaussian under an eighth of a period wide has one image that counts
NO_WALL = 1e3  # widths, at which distance a wall reflects nothing


class Box(Domain):
    """A box whose walls reflect. See `Periodic` for one whose sides are joined.

    Args:
        low, high: one number, or one for each coordinate. An infinite bound is no wall.
        periodic: whether the sides are joined instead; one flag, or one for each coordinate.
    """

    low: Float[Array, " p"]
    high: Float[Array, " p"]
    periodic: Bool[Array, " p"]
    is_free: ClassVar[bool] = False
    has_edges: ClassVar[bool] = True

    def __init__(self, low: ArrayLike, high: ArrayLike, periodic: ArrayLike = False) -> None:
        self.low, self.high = checks.floats("low", low), checks.floats("high", high)
        self.periodic = checks.numbers("periodic", periodic).astype(bool)
        checks.require("high - low", self.high - self.low, lambda v: v > 0, "positive")

    def fitted(self, particles: Array) -> "Box":
        columns = particles.shape[1]
        if odd := {np.shape(a) for a in jax.tree.leaves(self)} - {(), (columns,)}:
            raise ValueError(f"domain must have {columns} coordinates, got bounds of {odd.pop()}")
        xp: Any = np if all(checks.visible(a) is not None for a in jax.tree.leaves(self)) else jnp
        low, high = (xp.full(columns, a, particles.dtype) for a in (self.low, self.high))
        periodic = xp.full(columns, self.periodic) & (high - low < np.inf)
        if xp is np:
            inside = "within the box's walls"
            checks.require(
                "particles", particles, lambda v: periodic | (v == v.clip(low, high)), inside
            )
        return Box(low, high, periodic)

    def _bounds(self) -> tuple[Array, Array, Array, Array]:
        """The bounds made finite, whether both were, and the period with the mirror image."""
        low, high = (jnp.where(jnp.isfinite(a), a, 0) for a in (self.low, self.high))
        closed = jnp.isfinite(self.low) & jnp.isfinite(self.high)
        return (
            low,
            high,
            closed,
            jnp.where(closed, jnp.where(self.periodic, 1, 2) * (high - low), 1),
        )

    def project(self, points: Array) -> Array:
        return self.travel(points, jnp.zeros_like(points), 0)[0]

    def travel(self, points: Array, velocities: Array, time: Any) -> tuple[Array, Array]:
        low, high, closed, period = (a[None] for a in self._bounds())
        free = points + time * velocities
        walled = ~self.periodic[None]
        # A point just past a wall is only reflected: a detour by a far one would cost its digits.
        turns = jnp.floor((free - low) / period + 0.25 * walled.astype(free.dtype))
        free -= jnp.where(closed, period * turns, 0)
        under, over = walled & (free < self.low[None]), walled & (free > self.high[None])
        folded = jnp.where(under, 2 * low - free, jnp.where(over, 2 * high - free, free))
        # Rounding can leave a point just outside.
        ends = folded + jax.lax.stop_gradient(folded.clip(self.low[None], self.high[None]) - folded)
        return ends, jnp.where(under | over, -velocities, velocities)

    def walls(self, points: Array) -> tuple[Array, Array, Array]:
        return self.low, self.high, self.periodic

    def difference(self, a: Array, b: Array, axis: Any) -> Array:
        return _wrapped(a - b, self._bounds()[3][axis], self.periodic[axis])

    def centre(self, points: Array, weights: Array) -> Array:
        radius = self._bounds()[3] / (2 * math.pi)
        angles = jax.lax.stop_gradient(points) / radius[None]
        mean = radius * jnp.arctan2(weights @ jnp.sin(angles), weights @ jnp.cos(angles))
        return jnp.where(self.periodic, mean, 0)

    def kernel_along(self, a: Array, b: Array, width: Array, axis: int) -> Array:
        low, high, closed, period = (part[axis] for part in self._bounds())
        has_low, has_high = jnp.isfinite(self.low[axis]), jnp.isfinite(self.high[axis])
        below, above = (a - low) + (b - low), (high - a) + (high - b)
        nearer = jnp.where(has_low & (~has_high | (below < above)), below, above)
        direct, mirrored = (
            jnp.exp(gap**2 * (-0.5 / width**2)) for gap in (_wrapped(a - b, period, closed), nearer)
        )
        return direct + jnp.where((has_low | has_high) & ~self.periodic[axis], mirrored, 0)

    def kernel_among(self, centre: Array, offsets: Array, width: Array, axis: int) -> Array:
        return super().kernel_among(centre, centre + offsets, width, axis)

    def kernel(self, a: Array, b: Array, width: Array) -> Array:
        """The product of `kernel_along`, for points inside, in far fewer exponentials."""
        scales = jnp.broadcast_to(1 / width, b.shape[1:])
        direct = jnp.exp(-0.5 * self._scaled_squares(a, b, scales))
        walled = ~self.periodic & (jnp.isfinite(self.low) | jnp.isfinite(self.high))

        def rooms(points: Array) -> Float[Array, "p 2 N"]:
            """The distances to both walls, in widths."""
            low, high = self._bounds()[:2]
            gaps = jnp.stack([points.T - low[:, None], high[:, None] - points.T], axis=1)
            exists = jnp.isfinite(jnp.stack([self.low, self.high], axis=1)) & walled[:, None]
            return jnp.where(exists[..., None], gaps.clip(0) * scales[:, None, None], NO_WALL)

        def reflect(kernel: Array, both: tuple[Array, Array]) -> tuple[Array, None]:
            # The nearest mirror image over the direct path, in one coordinate.
            products = (u[:, None] * v[None] for u, v in zip(*both, strict=True))
            return kernel * (1 + jnp.exp(-2 * jnp.minimum(*products))), None

        def reflected() -> Array:
            both = unfused(lambda: (rooms(a), rooms(b)))
            return jax.lax.scan(reflect, direct, both, unroll=FEW_COORDINATES)[0]

        return when_cheap(walled.any(), reflected, direct)

    def squared_distances(self, a: Array, b: Array) -> Array:
        return self._scaled_squares(a, b, jnp.ones(b.shape[1], b.dtype))

    def _scaled_squares(self, a: Array, b: Array, scales: Float[Array, " p"]) -> Array:
        period = self._bounds()[3]
        # Stored, or XLA would work each of them out again for every pair.
        rows, period, turns, scales = unfused(
            lambda: (b.T, period, jnp.where(self.periodic, 1 / period, 0), scales)
        )
        gaps = (a[:, k, None] - row[None] for k, row in enumerate(rows))
        squares = (
            ((gap - period[k] * jnp.round(gap * turns[k])) * scales[k]) ** 2
            for k, gap in enumerate(gaps)
        )
        return functools.reduce(jnp.add, squares)

    def is_direct(self, points: Array, offsets: Array) -> Array:
        short = 2 * jnp.abs(offsets) < (self.high - self.low)[None]
        return self.contains(points + offsets) & jnp.all(short | ~self.periodic[None], axis=1)

    def max_widths(self) -> Float[Array, " p"]:
        _, _, closed, period = self._bounds()
        return jnp.where(closed, period / PERIODS_PER_WIDTH, jnp.inf)

    def contains(self, points: Array) -> Array:
        inside = (points >= self.low[None]) & (points <= self.high[None])
        return jnp.all(self.periodic[None] | inside, axis=1)


def Periodic(low: ArrayLike = -math.pi, high: ArrayLike = math.pi) -> Box:
    """A circle or a torus: each coordinate wraps from `high` to `low`, unless they are infinite."""
    return Box(low, high, periodic=True)


def _wrapped(gap: Array, period: Array, wraps: Array) -> Array:
    return gap - jnp.where(wraps, period, 0) * jnp.round(gap / period)
