"""An energy of the density itself, whose flow is a nonlinear diffusion."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from proxjax._internal import blocks, checks, limits, splines
from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.xla import largest, matvec, when_cheap
from proxjax.domains import Box, Domain, log_unit_ball
from proxjax.energies import bulk
from proxjax.energies.base import OnLattice, Variation, current_domain, scalar, unless_coarse
from proxjax.energies.field import Field
from proxjax.energies.profile import elementwise

SIDES = {1: 8192, 2: 256, 3: 96}  # by the number of coordinates
SPACING = 0.6  # in widths, at most
TAPS = 8  # on each side of a blur
EDGE_CELLS = TAPS + 2  # cells between a covered particle and the lattice's edge
FLOOR = 1e-12  # of the mass in one cell; it keeps the density from 0, where f may have no slope
MAX_OVERLAP = 1e-3  # of a blob with all others, for it to count as alone
QUADRATURE_NODES, BLOB_RADIUS = 24, 7  # for the integral over one blob, out to so many widths
COPIES = 6  # of the lattice, that are held at once


class Cells(NamedTuple):
    """A lattice: its middle, its spacing, and in each coordinate the cell that each is a copy of.

    Beyond a wall or a period the cells are mirror images or copies of those within.
    """

    middle: Float[Array, " p"]
    spacing: Float[Array, " p"]
    homes: Int[Array, "p G"]


class Internal(OnLattice):
    """The energy ∫f(K∗ρ) dx, for a Gaussian K, in one to three dimensions.

    As K narrows, this is ∫f(ρ) dx (Carrillo, Craig and Patacchini 2019). f = ρᵐ/(m - 1) gives the
    porous medium equation ∂ρ/∂t = Δρᵐ.

    Args:
        f: a function of one density. Its value at 0 is left out.
        width: K's standard deviation. It should exceed the distance between neighbours.
        lattice: nodes a side, which are 0.6 widths apart; by default 8,192, 256 or 96, by the
            dimension. If the cloud outgrows them, the energy's value is NaN, and so a step's
            `converged` is false.
    """

    _f: Function
    width: Float[Array, ""]
    lattice: int | None = eqx.field(static=True)

    def __init__(
        self, f: Callable[[Array], Array], width: ArrayLike, *, lattice: int | None = None
    ) -> None:
        self._f = hold("f", f, "one density")
        self.width = checks.shaped("width", width, ())
        checks.positive("width", self.width)
        self.lattice = (
            None if lattice is None else checks.count("lattice", lattice, 2 * EDGE_CELLS + 4)
        )

    @property
    def f(self) -> Callable[[Array], Array]:
        return self._f.value

    def numbers_held(self, columns: int) -> int:
        return COPIES * self._side(columns) ** columns

    def _side(self, columns: int) -> int:
        bulk.require_few_columns("Internal", columns)
        return ((self.lattice or SIDES[columns]) + 1) // 2 * 2

    @per_device
    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        cloud = jnp.asarray(particles), jnp.asarray(weights)
        (value, *field), fine = self._variation(*cloud, *cloud)
        return Variation(unless_coarse(fine, value), *field)

    @per_device
    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, points: Array, movers: Any
    ) -> Field:
        """For `proxjax.field`."""
        own = jnp.zeros_like(points[:, 0]) if movers is None else weights[movers]
        (_, *parts), fine = self._variation(particles, weights, points, own)
        # A sampler has just checked this cloud's own field.
        return Field(*parts) if movers is not None else unless_coarse(fine, Field(*parts))

    def _variation(
        self, particles: Array, weights: Array, points: Array, own_weights: Array
    ) -> tuple[Variation, Bool[Array, ""]]:
        """With the field at the points; and whether the lattice was large enough."""
        columns, dtype, domain = particles.shape[1], particles.dtype, current_domain()
        if domain.on_sphere(columns).any():
            raise ValueError("domain must be free, a Box or Periodic for Internal, got a Sphere")
        limits.require_memory({"lattice is too large": self.numbers_held(columns) * dtype.itemsize})
        side, width = self._side(columns), jnp.asarray(self.width, dtype)

        centre, members, _ = bulk.find_bulk(domain, particles, weights)
        middle = centre + bulk.bounds(bulk.coordinates(domain, particles, centre), members).mean(0)
        cells = _cells(domain, middle, SPACING * lax.stop_gradient(width), side)
        origins, places = (
            bulk.coordinates(domain, a, cells.middle) / cells.spacing[:, None]
            for a in (particles, points)
        )
        held, covered = (bulk.reach(a) <= side / 2 - EDGE_CELLS for a in (origins, places))
        floor = lax.stop_gradient(FLOOR * weights.sum() / cells.spacing.prod())
        plain = functools.partial(scalar, "f", self.f)

        def f(density: Array) -> Array:
            return plain(density + floor) - plain(floor)

        masses = splines.deposit_all(origins + (side - 1) / 2, jnp.where(held, weights, 0), side)
        value, potentials = jax.value_and_grad(functools.partial(_integral, f, cells, width))(
            masses
        )

        def block(rows: Array) -> Array:
            stencil, slopes = splines.cubic(rows.T + (side - 1) / 2, side)
            entries = splines.around(stencil, potentials)
            return jnp.stack(splines.interpolate(entries, stencil.values, slopes), axis=1)

        potential, slopes = Field.of(blocks.map_rows(block, places.T, splines.width(columns)))
        inner = Variation(
            value, potential, jnp.where(covered[:, None], slopes / cells.spacing[None], 0)
        )

        def with_the_rest() -> tuple[Variation, Array]:
            """Whatever lies outside the lattice must be alone, and then feels only itself."""
            outside = jnp.where(held, 0, weights)
            chosen = largest(jnp.abs(outside), bulk.STRAGGLERS)
            alone = jax.value_and_grad(functools.partial(_of_one_blob, f, width, columns))
            total = value + jax.vmap(alone)(outside[chosen])[0].sum()
            own = jnp.where(covered, potential, elementwise(lambda m: alone(m)[1], own_weights))

            def overlaps(rows: tuple[Array, Array]) -> Array:
                kernel = domain.kernel(rows[0], particles[chosen], math.sqrt(2) * width)
                return matvec(kernel, (outside[chosen] != 0).astype(dtype)) - rows[1]

            itself = (~covered & (own_weights != 0)).astype(dtype)
            crowded = blocks.map_rows(overlaps, (points, itself), len(chosen)) > MAX_OVERLAP
            low, high = bulk.bounds(origins, held & (weights != 0))[:, :, None]
            fringe = ~covered & (bulk.reach(places - places.clip(low, high)) < EDGE_CELLS)
            fine = ~(crowded | fringe).any() & (jnp.count_nonzero(outside) <= len(chosen))
            return inner._replace(value=total, potential=own), fine

        return when_cheap(~(held.all() & covered.all()), with_the_rest, (inner, jnp.array(True)))


def _cells(domain: Domain, middle: Array, spacing: Array, side: int) -> Cells:
    """Cells near this size and around this middle, whose faces lie on any wall that they reach."""
    low, high, periodic = lax.stop_gradient(domain.walls(middle[None]))
    half = jnp.where(periodic, (high - low) / 2, 0)
    low, high = jnp.where(periodic, middle - half, low), jnp.where(periodic, middle + half, high)
    has_low, has_high = (jnp.abs(wall - middle) < side * spacing for wall in (low, high))
    length = jnp.where(has_low & has_high, high - low, spacing)
    spacing = length / jnp.ceil(length / spacing)
    wall = jnp.where(has_low, low, jnp.where(has_high, high, middle))
    middle = wall + spacing * jnp.round((middle - wall) / spacing)
    # In units of cells, from the first one's centre, so that rounding can break no tie.
    first, last = (jnp.round((wall - middle) / spacing) + (side - 1) / 2 for wall in (low, high))
    inside = Box(jnp.where(has_low, first, -jnp.inf), jnp.where(has_high, last, jnp.inf), periodic)
    nodes = jnp.broadcast_to(jnp.arange(side, dtype=middle.dtype)[:, None], (side, len(middle)))
    return Cells(middle, spacing, jnp.round(inside.project(nodes)).T.astype(jnp.int32))


def _integral(f: Callable[[Array], Array], cells: Cells, width: Array, masses: Array) -> Array:
    # A cubic spline has spread each mass by a variance of a third of a cell's square.
    variances = (width / cells.spacing) ** 2 - 1 / 3
    steps = jnp.arange(-TAPS, TAPS + 1, dtype=masses.dtype)
    taps = jax.nn.softmax(-(steps**2)[None] / (2 * variances[:, None]), axis=1)
    for row, homes in zip(taps, cells.homes, strict=True):  # each moves its axis to the back
        blurred = splines.blur(masses, row)
        masses = jnp.moveaxis(jnp.zeros_like(blurred).at[homes].add(blurred), 0, -1)
    volume = cells.spacing.prod()
    return volume * elementwise(f, masses / volume).sum()


def _of_one_blob(f: Callable[[Array], Array], width: Array, columns: int, mass: Array) -> Array:
    nodes, shares = np.polynomial.legendre.leggauss(QUADRATURE_NODES)
    radii = BLOB_RADIUS * (nodes + 1) / 2
    areas = columns * math.exp(log_unit_ball(columns)) * radii ** (columns - 1)
    heights = np.exp(-(radii**2) / 2) / (2 * math.pi) ** (columns / 2)
    shells, heights = checks.cast((BLOB_RADIUS / 2 * shares * areas, heights), mass.dtype)
    return width**columns * jnp.sum(shells * elementwise(f, mass * heights / width**columns))
