"""The field of k(‖u - v‖) in linear time: deposit on a lattice, convolve by FFT, and interpolate.

Whatever the lattice cannot do well is summed over pairs, or else reported.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from proxjax._internal import blocks, splines
from proxjax._internal.meshes import zeros
from proxjax._internal.program import trace
from proxjax._internal.xla import largest, unfused, when_cheap
from proxjax.domains import Domain
from proxjax.energies import bulk
from proxjax.energies.field import Field
from proxjax.energies.lattice_check import is_wrong
from proxjax.energies.profile import Profile, elementwise
from proxjax.energies.radial_pairs import Group, at_points

# With δ minus the second difference, 1 + δ/3 + 31δ²/360 undoes two cubic splines to sixth order.
SHARPEN = np.array([0, 0, 1, 0, 0]) + np.array([0, -1, 2, -1, 0]) / 3
SHARPEN += 31 / 360 * np.array([1, -4, 6, -4, 1])
QUADRATURE_NODES = 8
ROUNDINGS = 64  # of the largest potential, that an FFT may add


class Lattice(NamedTuple):
    """Nodes around a `middle`, which is an offset from the centre of the bulk."""

    middle: Float[Array, " p"]
    spacing: Float[Array, " p"]

    def positions(self, offsets: Float[Array, "p N"], side: int) -> Float[Array, "p N"]:
        return (offsets - self.middle[:, None]) / self.spacing[:, None] + (side - 1) / 2

    def covers(self, offsets: Float[Array, "p N"], side: int) -> Bool[Array, " N"]:
        return bulk.reach(self.positions(offsets, side) - (side - 1) / 2) <= (side - 3) / 2


def on_lattice(
    profile: Profile, domain: Domain, side: int, sources: Group, targets: Group
) -> tuple[Field, Bool[Array, ""]]:
    """The field at the targets, and whether it passed the check. They may be the sources."""
    centre, members, farthest = bulk.find_bulk(domain, sources.points, sources.weights)
    origins, places = (bulk.coordinates(domain, a.points, centre) for a in (sources, targets))
    box = bulk.bounds(origins, members)
    main = _around(domain, box, side)
    # A bulk that is one point gives a lattice no scale, and is summed as one more straggler.
    a_point = (box == 0).all()
    core = sources._replace(weights=jnp.where(members & ~a_point, sources.weights, 0))
    stragglers = sources._replace(weights=jnp.where(members, 0, sources.weights)).take(farthest)
    point = centre, jnp.where(members & a_point, sources.weights, 0).sum(), jnp.int32(-2)
    stragglers = Group(*map(lambda a, b: jnp.concatenate([a, b[None]]), stragglers, point))

    # Targets outside it: a few are summed over pairs, and any more get a wider lattice.
    covered = main.covers(places, side)
    claims = jnp.where(targets.weights != 0, jnp.inf, bulk.reach(places))  # stragglers come first
    lone = largest(jnp.where(covered, -1, claims), bulk.STRAGGLERS)
    rest = (~covered).at[lone].set(False)
    both = bulk.bounds(
        jnp.concatenate([box.T, places], axis=1), jnp.append(jnp.ones(2, bool), rest)
    )
    levels = jax.tree.map(
        lambda *a: jnp.stack(a), (main, covered), (_around(domain, both, side), rest)
    )

    def solve(level: tuple[Lattice, Array]) -> tuple[Array, Array]:
        lattice, served = level
        positions = lattice.positions(origins, side), lattice.positions(places, side)
        return _solve(profile, domain, lattice, side, core, targets, positions, served)

    solved = trace(solve, (main, covered))

    def add_level(so_far: tuple[Array, Array], level: tuple) -> tuple[tuple[Array, Array], None]:
        def added() -> tuple[Array, Array]:
            sums, failed = solved(level)
            return jnp.where(level[1][:, None], sums, so_far[0]), failed | so_far[1]

        return when_cheap(level[1].any(), added, so_far), None

    sums, failed = lax.scan(add_level, jax.tree.map(zeros, solved.outputs), levels)[0]

    def with_pairs() -> Array:
        far = jnp.column_stack(at_points(profile, domain, stragglers, targets))
        own = jnp.column_stack(at_points(profile, domain, sources, targets.take(lone)))
        total = sums + far
        return total.at[lone].set(jnp.where(covered[lone, None], total[lone], own))

    needed = stragglers.weights.any() | ~covered.all()
    return Field.of(when_cheap(needed, with_pairs, sums)), ~failed


def _around(domain: Domain, box: Float[Array, "2 p"], side: int) -> Lattice:
    extent = (box[1] - box[0]).max()
    spacing = jnp.where(extent > 0, extent, 1) / (side - 4)
    # A period is a whole number of cells, so that the images of a singularity lie on nodes too.
    low, high, periodic = lax.stop_gradient(domain.walls(box))
    period = jnp.where(periodic, high - low, 1)
    whole = period / jnp.maximum(jnp.floor(period / spacing), 1)
    return Lattice(box.mean(axis=0), jnp.where(periodic, whole, spacing))


def _solve(
    profile: Profile,
    domain: Domain,
    lattice: Lattice,
    side: int,
    sources: Group,
    targets: Group,
    positions: tuple[Array, Array],
    served: Bool[Array, " M"],
) -> tuple[Float[Array, "M 1+p"], Bool[Array, ""]]:
    """The field on one lattice, and whether it is wrong at a probe among the `served` targets."""
    columns = len(lattice.spacing)
    kernel = _sampled(profile, domain, lattice.spacing, side)
    for axis in range(columns):
        kernel = lax.slice_in_dim(splines.blur(kernel, SHARPEN, axis), 2, -2, axis=axis)
    masses = splines.deposit_all(positions[0], sources.weights, side)
    potentials = _convolve(kernel, masses)
    is_source = targets.labels >= 0
    own_weights = jnp.where(is_source, sources.weights[targets.labels], 0)

    def block(rows: tuple[Array, Array]) -> Array:
        stencil, slopes = splines.cubic(rows[0].T, side)
        found = splines.interpolate(splines.around(stencil, potentials), stencil.values, slopes)
        # Less what each particle would feel of itself, which on a fine lattice is not small.
        overlaps = (_overlaps(stencil.values, other) for other in (stencil.values, slopes))
        own = splines.interpolate(kernel[(slice(4),) * columns][..., None], *overlaps)
        return jnp.stack([a - rows[1] * b for a, b in zip(found, own, strict=True)], axis=1)

    sums = blocks.map_rows(block, (positions[1].T, own_weights), splines.width(columns))
    potential = sums[:, 0] + profile.at_zero * sources.weights.sum()
    gradient = sums[:, 1:] / lattice.spacing[None]

    # One probe is where the cloud is densest, since that is where a collapse begins.
    densest = jnp.stack(jnp.unravel_index(jnp.argmax(masses), masses.shape)).astype(sums.dtype)
    gaps = jnp.where(served, bulk.reach(positions[1] - densest[:, None]), jnp.inf)
    chosen = bulk.spread_over(served, jnp.argmin(gaps))
    noise = ROUNDINGS * float(jnp.finfo(sums.dtype).eps) * jnp.abs(potentials).max()
    # A point that is no source may lie on one, whose force the sum over pairs leaves out.
    nearest = jnp.abs(jnp.diff(kernel[(slice(3),) * columns])).max() * sources.weights.max()
    spacing = lattice.spacing.min()
    slack = (noise + jnp.where(is_source[chosen], 0, nearest)) / spacing
    probes = targets.take(chosen), gradient[chosen], slack
    wrong = is_wrong(profile, domain, spacing, side, sources, *probes)
    return jnp.column_stack([potential, gradient]), wrong


def _sampled(profile: Profile, domain: Domain, spacing: Array, side: int) -> Array:
    """k less its value at 0, at offsets of -2 to side + 2 nodes; a pole gets its cell's mean."""
    columns, dtype = len(spacing), spacing.dtype

    def squares(cells: np.ndarray) -> Array:
        offsets = jnp.asarray(cells, dtype)[None] * spacing[:, None]
        gaps = (domain.difference(a, jnp.zeros((), dtype), k) for k, a in enumerate(offsets))
        return functools.reduce(
            jnp.add, jnp.meshgrid(*(a * a for a in gaps), indexing="ij", sparse=True)
        )

    nodes, shares = np.polynomial.legendre.leggauss(QUADRATURE_NODES)
    nodes = (nodes + 1) / 2  # cubed, to crowd them at the pole
    shares = functools.reduce(np.multiply.outer, [1.5 * nodes**2 * shares] * columns)
    mean = jnp.sum(jnp.asarray(shares, dtype) * profile.values(squares(nodes**3 / 2)))

    all_squares = squares(np.arange(-2, side + 3))
    same = all_squares < spacing.min() ** 2 / 4
    distances = jnp.sqrt(jnp.where(same, spacing.min() ** 2, all_squares))
    rise = elementwise(profile.k, distances) - profile.at_zero
    # Across a tight cloud k is so flat that rounding is all of that difference. The integral of k'
    # keeps its digits, and is taken wherever the two agree.
    slopes = (elementwise(profile.slope, (0.5 + t) * distances) for t in (-(12**-0.5), 12**-0.5))
    integral = distances * sum(slopes) / 2
    rounding = 2 * float(jnp.finfo(dtype).eps) * jnp.abs(profile.at_zero)
    rise = jnp.where(jnp.abs(integral - rise) <= rounding, integral, rise)
    return unfused(
        lambda: jnp.where(
            same, jnp.where(profile.has_pole(spacing.min()), mean - profile.at_zero, 0), rise
        )
    )


def _convolve(kernel: Array, masses: Array) -> Array:
    """For a kernel that is even in each axis, and given at offsets of 0 to `side` nodes."""
    side, level = len(masses), lax.stop_gradient(kernel.mean())  # a constant would cost digits
    even = jnp.pad(kernel - level, (0, side - 1), "reflect")
    spectrum = jnp.fft.rfftn(masses, even.shape, range(even.ndim))
    spectrum *= jnp.fft.rfftn(even).real.astype(spectrum.dtype)
    return jnp.fft.irfftn(spectrum)[(slice(side),) * even.ndim] + level * masses.sum()


def _overlaps(a: Float[Array, "p S N"], b: Float[Array, "p S N"]) -> Float[Array, "p S N"]:
    """The sums of a_m b_n over the nodes that are 0, 1, ... apart."""
    nodes = range(a.shape[1])
    sums = (sum(a[:, m] * b[:, n] for m in nodes for n in nodes if abs(m - n) == d) for d in nodes)
    return unfused(lambda: jnp.stack(list(sums), axis=1))
