"""A function k of distance, as tables over pairs. It may be singular at 0."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float

from proxjax._internal.program import at_root

SPARE = 0.0371  # a distance to stand in for 0, at which k is likely to be defined
NEARLY_ZERO, JUST_OFF = (1e-9, 1e-7), 1e-15
VANISHING = 2.0**-12  # of a scale
SAMPLES, JUMP = 64, 0.1  # of k' within a scale; and the least jump, as a share of its largest


class Profile(NamedTuple):
    """Build it with `profile_of`.

    Attributes:
        k: a function of one distance.
        bounded: whether it has a limit at 0.
        at_zero: that limit, or else 0.
        curvature: the limit of k'(r)/r, or 0 if it has none. Only derivatives of forces need it.
    """

    k: Callable[[Array], Array]
    bounded: Bool[Array, ""]
    at_zero: Float[Array, ""]
    curvature: Float[Array, ""]

    def slope(self, distance: Array) -> Array:
        return _derivative(self.k)(distance)

    def has_pole(self, scale: Array) -> Bool[Array, ""]:
        """Whether k has no limit at 0, or one that is only put there, as by a `where`."""
        near, far = lax.stop_gradient((self.k(VANISHING * scale), self.k(scale)))
        rounding = 4 * float(jnp.finfo(far.dtype).eps) * jnp.abs(far)
        return ~self.bounded | (jnp.abs(near - self.at_zero) > jnp.abs(far - near) / 4 + rounding)

    def has_kink(self, scale: Array, extent: int) -> Bool[Array, ""]:
        """Whether k' jumps, at 0 or within this many times the scale."""
        distances = jnp.arange(1, SAMPLES * extent, dtype=scale.dtype) * (scale / SAMPLES)
        slopes = lax.stop_gradient(elementwise(self.slope, distances))
        return jnp.abs(jnp.diff(jnp.pad(slopes, (1, 0)))).max() > JUMP * jnp.abs(slopes).max()

    def values(self, squares: Array, own: Array | bool = False) -> Array:
        """k at these squared distances. `own` marks a particle paired with itself."""
        same = own | (squares == 0)
        return jnp.where(same, self.at_zero, elementwise(self._of_square, _apart(squares, same)))

    def pulls(self, squares: Array, own: Array | bool = False) -> Array:
        """k'(r)/r, by which a pair's difference is multiplied for its gradient."""
        same = own | (squares == 0)
        pulls = 2 * elementwise(_derivative(self._of_square), _apart(squares, same))
        return jnp.where(same, jnp.where(own, 0, self.curvature), pulls)

    def _of_square(self, square: Array) -> Array:
        return at_root(self.k, square)


def profile_of(k: Callable[[Array], Array], dtype: DTypeLike) -> Profile:
    zero = jnp.zeros((), dtype)
    second = _derivative(_derivative(k))
    nearer, near = (k(zero + r) for r in NEARLY_ZERO)
    at_zero, slope, bend, nearer, near = lax.stop_gradient(
        (k(zero), _derivative(k)(zero), second(zero), nearer, near)
    )
    # A formula such as sin(r)/r or r log r has a limit, but gives NaN.
    has_limit = jnp.isnan(at_zero) & (jnp.abs(nearer - near) <= 1e-5 * (1 + jnp.abs(near)))
    bounded, smooth = jnp.isfinite(at_zero) | has_limit, (slope == 0) & jnp.isfinite(bend)
    # Evaluated again off 0, where derivatives in k's parameters may be NaN.
    off = jnp.where(tends_to(at_zero, nearer, k(zero + JUST_OFF)), JUST_OFF, zero)
    place = jnp.where(has_limit, NEARLY_ZERO[0], jnp.where(bounded, off, SPARE))
    curvature = jnp.where(smooth, second(jnp.where(smooth, place, SPARE)), 0)
    value = k(place)
    value += lax.stop_gradient(jnp.where(has_limit, 0, at_zero - value))
    return Profile(k, bounded, jnp.where(bounded, value, 0), curvature)


def tends_to(limit: Array, near: Array, nearer: Array) -> Bool[Array, ""]:
    """Whether these values approach it, as they do not if only a `where` puts it there."""
    slack = jnp.abs(near - limit) / 2 + 1e-3 * jnp.abs(limit)
    return jnp.isfinite(nearer) & (jnp.abs(nearer - limit) <= slack)


def elementwise(function: Callable[[Array], Array], table: Array) -> Array:
    for _ in range(table.ndim):
        function = jax.vmap(function)
    return function(table)


def _derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    # Forwards, so that a `jnp.where` does not pass on the NaN of the side that it leaves out.
    return lambda r: jax.jvp(function, (r,), (jnp.ones_like(r),))[1]


def _apart(squares: Array, same: Array) -> Array:
    # A singular pair is replaced, and not only masked: its derivative would still be NaN.
    return jnp.where(same, SPARE**2, squares)
