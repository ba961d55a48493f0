"""The unit sphere, in all the coordinates or in some."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from proxjax._internal import checks
from proxjax._internal.distances import by_differences
from proxjax._internal.xla import matvec, squared_norms
from proxjax.domains.space import Domain

QUADRATURE_NODES = 64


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


def log_unit_ball(dimension: int) -> float:
    return dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2 + 1)


def _log_cap(angle: Array, columns: int, concentration: Any) -> Array:
    """log ∫exp(κ(cos φ - 1)) over the part of the sphere within an angle of its pole."""
    nodes, weights = checks.cast(np.polynomial.legendre.leggauss(QUADRATURE_NODES), angle.dtype)
    phi = angle * (nodes + 1) / 2
    terms = (columns - 2) * jnp.log(jnp.sin(phi)) - 2 * concentration * jnp.sin(phi / 2) ** 2
    equator = math.log(columns - 1) + log_unit_ball(columns - 1)
    return equator + jnp.log(angle / 2) + jax.nn.logsumexp(terms + jnp.log(weights))
