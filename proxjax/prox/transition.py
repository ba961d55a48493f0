"""The kernel of one step's noise, Q_ij = exp(-|c_i - θ'_j|²/2s²), as a linear map.

A small cloud stores it. A large one interpolates it on a lattice, in time linear in N. The width s
is one number, or one for each coordinate. Where it is 0, only equal values are in reach.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from proxjax._internal import splines
from proxjax._internal.splines import Stencil
from proxjax._internal.xla import matvec
from proxjax.domains import Domain
from proxjax.state import State

# By the number of coordinates: up to this many particles, the stored kernel is the faster...
MAX_STORED = {1: 600, 2: 1000, 3: 2000, 4: 4096}
# ...and beyond, a side of the lattice has this many nodes for each N^(1/2p).
NODES = {1: 8, 2: 20, 3: 11}
MAX_NODES = 2048
EDGE_WIDTHS = 5  # standard deviations of noise between a covered particle and the lattice's edge


class Transition(NamedTuple):
    """Q times a vector over new particles, Qᵀ times one over old, and where both hold.

    `overlaps` gives each old particle's Σ_k exp(-|c_i - c_k|²/4s²), which the noise does not enter.
    """

    gather: Callable[[Array], Array]
    spread: Callable[[Array], Array]
    covered: Bool[Array, " N"]
    overlaps: Callable[[], Array]


def fits(size: int, columns: int) -> bool:
    """Whether a cloud of this shape has a kernel here. In more dimensions none is dense."""
    return columns in NODES or size <= MAX_STORED.get(columns, 0)


def usable_width(state: State, variance: Array) -> tuple[Bool[Array, ""], Array]:
    """Whether a kernel of this variance is accurate; and its width, or a harmless one if not."""
    least, most = jnp.finfo(variance.dtype).tiny ** 0.4, state.domain.max_width() ** 2
    variances = variance if state.mobility is None else variance * state.mobility
    usable = (variances > least) & (variances <= most)
    variances = state.domain.kernel_variance(variances, state.particles.shape[1])
    width = jnp.sqrt(jnp.where(usable, variances, 1))
    if state.mobility is None or not _is_small(state.particles):  # a lattice would blur a label
        return usable.all(), width
    frozen = state.mobility == 0
    return (usable | frozen).all() & usable.any(), jnp.where(frozen, 0, width)


def _is_small(points: Array) -> bool:
    return len(points) <= MAX_STORED[points.shape[1]]


def between(domain: Domain, old: Array, new: Array, width: Array) -> Transition:
    return (stored if _is_small(old) else on_lattice)(domain, old, new, width)


def entries(domain: Domain, old: Float[Array, "*M p"], new: Array, width: Array) -> Array:
    """Q between points that are paired, or that broadcast against each other."""

    def factor(k: int) -> Array:
        a, b = old[..., k], new[..., k]
        if not width.ndim:
            return domain.kernel_along(a, b, width, k)
        moving = domain.kernel_along(a, b, jnp.where(width[k] > 0, width[k], 1), k)
        return jnp.where(width[k] > 0, moving, (a == b).astype(a.dtype))

    return functools.reduce(jnp.multiply, map(factor, range(old.shape[-1])))


def table(domain: Domain, old: Array, new: Array, width: Array) -> Float[Array, "M N"]:
    """Q between all pairs."""
    if width.ndim:
        return entries(domain, old[:, None], new[None], width)
    return domain.kernel(old, new, width)


def stored(domain: Domain, old: Array, new: Array, width: Array) -> Transition:
    kernel = table(domain, old, new, width)
    covered = jnp.ones(len(old), bool)

    def overlaps() -> Array:
        return matvec(table(domain, old, old, math.sqrt(2) * width), covered.astype(old.dtype))

    return Transition(lambda v: matvec(kernel, v), lambda v: matvec(v, kernel), covered, overlaps)


def on_lattice(domain: Domain, old: Array, new: Array, width: Array) -> Transition:
    """Particle in cell: deposit on the nodes, blur along each axis, and interpolate back.

    The nodes are at most `width` apart, so a cloud that is too wide is covered only in part. The
    two splines add a variance of spacing²/2, which the blur leaves out.
    """
    size, columns = old.shape
    side = _side(size, columns)
    centre, spacing = _place(domain, old, width, side)
    offsets = jnp.arange(side, dtype=old.dtype) - (side - 1) / 2

    def blurs_for(width: Array) -> list[Array]:
        rests = jnp.sqrt(width**2 - spacing**2 / 2)
        gains = width / rests
        return [
            gains[k] * domain.kernel_among(centre[k], spacing[k] * offsets, rests[k], k)
            for k in range(columns)
        ]

    def cells(points: Array) -> Array:
        return domain.offsets(points, centre).T / spacing[:, None]

    def apply(blurs: list[Array], source: Stencil, target: Stencil, vector: Array) -> Array:
        total = splines.deposit(source, vector, side)
        for blur in blurs:  # each product moves its axis to the back
            if columns == 1:
                total = matvec(blur, total)
            else:
                total = jnp.tensordot(total, blur, (0, 0), precision="highest")
        return splines.interpolate(splines.around(target, total), target.values)[0]

    inner = (side - 2) / 2 - EDGE_WIDTHS * width / spacing
    covered = (jnp.abs(cells(old)) <= inner[:, None]).all(axis=0)
    before, after = (splines.quadratic(cells(a) + (side - 1) / 2, side) for a in (old, new))
    blurs, wider = blurs_for(width), blurs_for(math.sqrt(2) * width)
    return Transition(
        gather=functools.partial(apply, blurs, after, before),
        spread=functools.partial(apply, blurs, before, after),
        covered=covered,
        overlaps=functools.partial(apply, wider, before, before, covered.astype(old.dtype)),
    )


def _side(size: int, columns: int) -> int:
    return min(2 * EDGE_WIDTHS + 3 + round(NODES[columns] * size ** (0.5 / columns)), MAX_NODES)


def _place(domain: Domain, points: Array, width: Array, side: int) -> tuple[Array, Array]:
    """The lattice's centre and spacing: around the whole cloud if it fits, or else its middle."""
    low, high = points.min(axis=0), points.max(axis=0)
    spacing = jnp.minimum(width, (high - low + 2 * EDGE_WIDTHS * width) / (side - 3))
    # A particle, since the mean may lie in the gap between two modes.
    middle = points[jnp.argmin(jnp.square(points - points.mean(axis=0, keepdims=True)).sum(axis=1))]
    slack = jnp.maximum((high - low) / 2 + EDGE_WIDTHS * width - (side - 3) / 2 * spacing, 0)
    return middle.clip((low + high) / 2 - slack, (low + high) / 2 + slack), spacing
