"""The field of an interaction W, summed over pairs, where W may be singular at θ = θ'."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from proxjax._internal import blocks, limits
from proxjax._internal.xla import unfused
from proxjax.energies.field import Field

ROUNDINGS = 8  # that may lie between 1 and the product of a unit vector with itself


class Diagonal(NamedTuple):
    """How W behaves at (θ, θ).

    Attributes:
        smooth: whether it has two derivatives there.
        value: its limit there, or 0 if that is infinite.
        shrink: a factor for partners within rounding of θ or -θ. It is just under 1 if W ends
            there, as arccos(u·v) does on the sphere, so that rounding takes no pair past that end.
    """

    smooth: Bool[Array, ""]
    value: Float[Array, ""]
    shrink: Float[Array, ""]


def mean_field(
    W: Callable[[Array, Array], Array],
    particles: Float[Array, "N p"],
    weights: Float[Array, " N"],
    points: Float[Array, "M p"],
    movers: Int[Array, " M"] | None,
) -> Field:
    """Σ_j ρ_j W(x, θ_j) and its gradient, at each point x.

    Where W is singular, a point feels no force from particles at that same point; nor from its
    mover, which would no longer be where it was.
    """
    limits.require_pairs(round((len(particles) * len(points)) ** 0.5), "an interaction")
    columns = unfused(lambda: particles.T)  # the long axis last, or a CPU will not vectorise

    def at(theta: Array, diagonal: Diagonal, mover: Array | None) -> Array:
        gaps = ((columns[k] - theta[k]) ** 2 for k in range(len(theta)))
        gap, diameter = functools.reduce(jnp.add, gaps), 4 * jnp.sum(theta**2)
        same = gap == 0
        if mover is not None:
            same |= jnp.arange(len(particles), dtype=mover.dtype) == mover
        # A singular pair is replaced, and not only masked: its derivative would still be NaN.
        singular = same & ~diagonal.smooth
        beside = _beside(theta, diagonal.shrink)
        blur = (1 - diagonal.shrink) * diameter
        in_line = (gap < blur / 2) | (gap > diameter - 2 * blur)
        scale = jnp.where(in_line, diagonal.shrink, 1)
        partners = jnp.where(singular[None], beside[:, None], scale[None] * columns)
        values, gradients = jax.vmap(jax.value_and_grad(W), (None, 1), (0, 1))(theta, partners)
        terms = jnp.where(singular, diagonal.value, values), jnp.where(singular[None], 0, gradients)
        return jnp.matmul(jnp.concatenate([terms[0][None], terms[1]]), weights, precision="highest")

    # A mover keeps the energy that it has with itself, since it feels no force from that.
    homes = lax.stop_gradient(points if movers is None else particles[movers])
    rows = points, jax.vmap(functools.partial(_on_diagonal, W))(homes), movers
    sums = blocks.map_rows(lambda block: jax.vmap(at)(*block), rows, particles.size)
    return Field(sums[:, 0], sums[:, 1:])


def _on_diagonal(W: Callable[..., Array], theta: Array) -> Diagonal:
    """From W at (θ, θ) and around it, since rounding may hide a singularity at the point itself."""
    near = ROUNDINGS * float(jnp.finfo(theta.dtype).eps)

    def probe(factor: Array) -> tuple[Array, Array]:
        slope = jax.value_and_grad(lambda a: W(a, factor * theta))
        (value, gradient), (_, curvature) = jax.jvp(slope, (theta,), (jnp.ones_like(theta),))
        return value, jnp.isfinite(value + gradient + curvature).all()

    factors = 1 + near * jnp.array([0, 1, -1, -16, -256], theta.dtype)
    values, regular = lax.stop_gradient(jax.vmap(probe)(factors))
    ends = ~regular[1] & regular[2]
    # Towards a limit the increments dwindle; towards a pole or a logarithm's they do not.
    nearer, further = jnp.abs(values[2] - values[3]), jnp.abs(values[3] - values[4])
    settles = nearer <= further / 2 + 1e-3 * jnp.abs(values[2])
    finite = jnp.where(ends | regular[0], settles, jnp.isfinite(values[0]))
    shrink = jnp.where(ends, 1 - near, jnp.ones((), theta.dtype))
    value = W(theta, jnp.where(finite, shrink * theta, _beside(theta, shrink)))
    return Diagonal(regular[0] & ~ends & settles, jnp.where(finite, value, 0), shrink)


def _beside(theta: Array, shrink: Array) -> Array:
    """Another point at which W is defined, at no round distance."""
    return jnp.where(shrink < 1, 0.9371 * theta, theta + 0.0371 + 1e-3 * jnp.abs(theta))
