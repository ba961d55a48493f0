"""Where the particles live: all of space, a box with walls or periodic sides, or a sphere."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from proxjax._internal import checks
from proxjax._internal.distances import FEW_COORDINATES, by_differences
from proxjax._internal.xla import matvec, squared_norms, unfused, when_cheap

PERIODS_PER_WIDTH = 8  # a Gaussian under an eighth of a period wide has one image that counts
QUADRATURE_NODES = 64
NO_WALL = 1e3  # widths, at which distance a wall reflects nothing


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


class Sphere(Domain):
    """The unit sphere. `init` scales the particles onto it.

    Args:
        columns: the numbers of the coordinates that lie on it; by default all. The rest are free.
    """

    columns: tuple[int, ...] | None = eqx.field(static=True, default=None)
    is_free: ClassVar[bool] = False

    def __init__(self, columns: Sequence[int] | None = None) -> None:
        given = np.asarray(0 if columns is None else columns)
        if columns is not None and (given.ndim != 1 or given.dtype.kind not in "iu"):
            raise ValueError(f"columns must be a list of coordinates' numbers, got {columns!r}")
        self.columns = None if columns is None else tuple(given.tolist())

    def fitted(self, particles: Array) -> "Sphere":
        size = particles.shape[1]
        given = range(size) if self.columns is None else self.columns
        chosen = sorted({k % size for k in given if -size <= k < size})
        if len(chosen) < len(given):
            raise ValueError(f"columns must be distinct and under {size}, got {list(given)}")
        if len(chosen) < 2:
            raise ValueError("particles must have 2 columns or more on a sphere, got 1")
        checks.require(
            "particles", particles, lambda v: v[:, chosen].any(axis=1), "non-zero on a sphere"
        )
        return Sphere(None if len(chosen) == size else chosen)

    def on_sphere(self, columns: int) -> np.ndarray:
        return np.isin(range(columns), self.columns or range(columns))

    def _join(self, curved: Array, flat: Any = 0) -> Array:
        """The first in the sphere's coordinates, and the second in the others."""
        if self.columns is None:
            return curved
        return jnp.where(self.on_sphere(curved.shape[1])[None], curved, flat)

    def project(self, points: Array) -> Array:
        inverse_radii = jax.lax.rsqrt(squared_norms(self._join(points)))
        return self._join(points * inverse_radii[:, None], points)

    def tangent(self, points: Array, vectors: Array) -> Array:
        normals = self._join(points)
        return vectors - matvec(normals * vectors, jnp.ones_like(points[0]))[:, None] * normals

    def travel(self, points: Array, velocities: Array, time: Any) -> tuple[Array, Array]:
        # The small number makes it differentiable at rest.
        speed = jnp.sqrt(squared_norms(self._join(velocities)) + 1e-24)[:, None]
        cosine, sine = jnp.cos(time * speed), jnp.sin(time * speed)
        ends = self._join(cosine * points + sine / speed * velocities, points + time * velocities)
        turned = self._join(cosine * velocities - sine * speed * points, velocities)
        return self.project(ends), turned

    def is_direct(self, points: Array, offsets: Array) -> Array:
        return squared_norms(self._join(offsets)) < math.pi**2

    def paths(self, a: Array, b: Array) -> tuple[Array, Array]:
        on = self.on_sphere(a.shape[1])
        chords = (jnp.sqrt(by_differences(a[:, on], side[:, on])) for side in (b, -b))
        angles = 2 * jnp.arctan2(*chords)
        stretch = jnp.maximum(jnp.sinc(angles / math.pi), jnp.finfo(a.dtype).eps)
        straight = 0 if on.all() else by_differences(a[:, ~on], b[:, ~on])
        return angles**2 + straight, (int(on.sum()) - 2) * jnp.log(stretch)

    def log_kernel_mass(self, width: Array, columns: int) -> Array:
        # The kernel is von Mises and Fisher's, of concentration 1/width².
        curved = int(self.on_sphere(columns).sum())
        reach = jnp.minimum(width * (math.sqrt(curved) + 6) * math.pi / 2, math.pi)
        flat = super().log_kernel_mass(width, columns - curved)
        return _log_cap(reach, curved, 1 / width**2) + flat

    def kernel_variance(self, variance: Array, columns: int) -> Array:
        # A chord is shorter than its arc. This gives both laws the same mean cosine, to order s⁴.
        on = self.on_sphere(columns)
        matched = variance / (1 + variance * (5 - int(on.sum())) / 6)
        return matched if on.all() else jnp.where(on, matched, variance)

    def max_width(self) -> float:
        return 0.5


def _wrapped(gap: Array, period: Array, wraps: Array) -> Array:
    return gap - jnp.where(wraps, period, 0) * jnp.round(gap / period)


def log_unit_ball(dimension: int) -> float:
    return dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2 + 1)


def _log_cap(angle: Array, columns: int, concentration: Any) -> Array:
    """log ∫exp(κ(cos φ - 1)) over the part of the sphere within an angle of its pole."""
    nodes, weights = checks.cast(np.polynomial.legendre.leggauss(QUADRATURE_NODES), angle.dtype)
    phi = angle * (nodes + 1) / 2
    terms = (columns - 2) * jnp.log(jnp.sin(phi)) - 2 * concentration * jnp.sin(phi / 2) ** 2
    equator = math.log(columns - 1) + log_unit_ball(columns - 1)
    return equator + jnp.log(angle / 2) + jax.nn.logsumexp(terms + jnp.log(weights))
