"""The field of k(‖u - v‖), summed exactly over pairs, with no array of pairs by coordinates."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from proxjax._internal import blocks, limits
from proxjax._internal.distances import FEW_COORDINATES, by_product
from proxjax._internal.meshes import mesh_of, zeros
from proxjax._internal.program import trace
from proxjax._internal.xla import by_backend, matvec, on_cpu, squared_norms, unfused, when
from proxjax.domains import Domain
from proxjax.energies.field import Field
from proxjax.energies.profile import Profile

CPU_TILE, ACCELERATOR_TILE = 1024, 4096  # particles a side
LANES = 16  # of a vector register; a side that is no multiple of them is slower
SAMPLE = 16  # particles, whose median is the origin of a tile's products
MAX_SUBTRACTED = 2  # coordinates; in so few, products gain little and often lose digits
MAX_MEASURED = 6  # ...and up to so many, that is still true of products for the distances
MAX_CANCELLATION = 256  # by which a product's terms may exceed it; it then errs by up to 3e-5


class Group(NamedTuple):
    """Points and their weights. Two with the same label are one particle."""

    points: Float[Array, "M p"]
    weights: Float[Array, " M"]
    labels: Int[Array, " M"]

    def take(self, index: Array) -> "Group":
        return Group(*(part[index] for part in self))


def group(points: Array, weights: Array) -> Group:
    return Group(points, weights, jnp.arange(len(points), dtype=jnp.int32))


def at_points(profile: Profile, domain: Domain, sources: Group, targets: Group) -> Field:
    """Σ_j ρ_j k(‖x - θ_j‖) and its gradient, at each target x."""
    limits.require_interaction(len(sources.points), len(targets.points))

    def block(rows: Group) -> Array:
        return _tile(profile, domain, rows, sources, both_ways=False)[0]

    return Field.of(blocks.map_rows(block, targets, 2 * len(sources.points)))


def among(profile: Profile, domain: Domain, cloud: Group) -> Field:
    """The same at the sources themselves, where one table serves both ends of its pairs."""
    size = len(cloud.points)
    limits.require_interaction(size, size)
    count = math.ceil(size / (CPU_TILE if on_cpu() else ACCELERATOR_TILE)) | 1
    if count == 1 or mesh_of(cloud) is not None:
        return at_points(profile, domain, cloud, cloud)
    # The last group is filled up with weightless copies.
    places = jnp.arange(count * LANES * math.ceil(size / count / LANES), dtype=jnp.int32).reshape(
        count, -1
    )
    groups = cloud.take(places % size)
    groups = groups._replace(weights=jnp.where(places < size, groups.weights, 0))

    def pair(turn: Array) -> tuple[Array, Array]:
        # With an odd number of groups, each meets the next half of them, and so all meet once.
        return turn % count, (turn % count + turn // count) % count

    def both(turn: Array) -> list[Array]:
        i, j = pair(turn)
        return _tile(profile, domain, groups.take(i), groups.take(j), both_ways=True)

    turns = jnp.arange(count * (count + 1) // 2, dtype=jnp.int32)
    tile = trace(both, turns[0])

    def add(sums: Array, turn: Array) -> tuple[Array, None]:
        (i, j), (rows, columns) = pair(turn), jax.checkpoint(tile.__call__)(turn)
        return sums.at[i].add(rows).at[j].add(jnp.where(i == j, 0, columns)), None

    sums = lax.scan(add, zeros(tile.outputs[0], (count, *tile.outputs[0].shape)), turns)[0]
    return Field.of(sums.reshape(places.size, -1)[:size])


def table(entries: Callable[..., Array], domain: Domain, a: Group, b: Group) -> Float[Array, "M N"]:
    """A profile's values or pulls for each pair, in one pass if the coordinates are few."""
    return _stored(entries, lambda: domain.squared_distances(a.points, b.points), a, b)


def _stored(
    entries: Callable[..., Array], squares: Callable[[], Array], a: Group, b: Group
) -> Array:
    # Apart from any other table: XLA would otherwise store each of the stages that they share.
    return unfused(lambda: entries(squares(), a.labels[:, None] == b.labels[None]))


def _tile(profile: Profile, domain: Domain, a: Group, b: Group, both_ways: bool) -> list[Array]:
    """The field of b at a; and with `both_ways`, that of a at b."""
    exact = functools.partial(_by_differences, profile, domain, a, b, both_ways)
    if a.points.shape[1] <= MAX_SUBTRACTED or domain.has_edges:
        return exact()

    def quick_where_accurate() -> list[Array]:
        sums, inaccurate = _by_products(profile, domain, a, b, both_ways)
        return when(inaccurate, exact, sums)

    exact = trace(exact)  # type: ignore[assignment]
    return by_backend(cpu=quick_where_accurate, accelerator=exact)


def _tables(profile: Profile, domain: Domain, a: Group, b: Group) -> list[Array]:
    parts = profile.values, profile.pulls
    if a.points.shape[1] <= FEW_COORDINATES:
        return [table(part, domain, a, b) for part in parts]
    squares = domain.squared_distances(a.points, b.points)
    return [_stored(part, lambda: squares, a, b) for part in parts]


def _by_differences(
    profile: Profile, domain: Domain, a: Group, b: Group, both_ways: bool
) -> list[Array]:
    values, pulls = _tables(profile, domain, a, b)

    def totals(terms: Array, sign: int) -> list[Array]:
        return [matvec(terms, b.weights), sign * matvec(a.weights, terms)][: 1 + both_ways]

    def along(_: None, coordinate: tuple[Array, Array, Array]) -> tuple[None, list[Array]]:
        left, right, axis = coordinate
        return None, totals(pulls * domain.difference(left[:, None], right[None], axis), -1)

    columns = a.points.shape[1]
    coordinates = *unfused(lambda: (a.points.T, b.points.T)), jnp.arange(columns)
    few = columns <= FEW_COORDINATES
    gradients = lax.scan(jax.checkpoint(along), None, coordinates, unroll=few)[1]
    return [jnp.column_stack([v, g.T]) for v, g in zip(totals(values, 1), gradients, strict=True)]


def _by_products(
    profile: Profile, domain: Domain, a: Group, b: Group, both_ways: bool
) -> tuple[list[Array], Bool[Array, ""]]:
    """With A = k'(r)/r the gradient is θ·(Aρ) - A(ρθ). Also whether that lost too many digits."""
    centre = lax.stop_gradient(jnp.median(b.points[:: len(b.points) // SAMPLE + 1], axis=0))
    left, right = a.points - centre[None], b.points - centre[None]
    losses = []
    if left.shape[1] <= MAX_MEASURED:
        values, pulls = _tables(profile, domain, a, b)
    else:
        squares = unfused(lambda: by_product(left, right))
        # Only a near pair loses digits, and its two ends are about equally far from the centre.
        least = squared_norms(left)[:, None] * (2 / MAX_CANCELLATION)
        near = _stored(lambda s, own: ((s <= least) & ~own).astype(s.dtype), lambda: squares, a, b)
        losses.append(matvec(near, jnp.ones_like(b.weights)).any())
        values, pulls = (
            _stored(part, lambda: jnp.maximum(squares, least), a, b)
            for part in (profile.values, profile.pulls)
        )

    def masses(points: Array, weights: Array) -> Array:
        return jnp.column_stack([weights, weights[:, None] * points])

    moments = unfused(lambda: jnp.matmul(pulls, masses(right, b.weights), precision="highest"))
    ends = [(matvec(values, b.weights), left, moments)]
    if both_ways:
        rows = unfused(lambda: masses(left, a.weights).T)
        moments = unfused(lambda: jnp.matmul(rows, pulls, precision="highest"))
        ends.append((matvec(a.weights, values), right, moments.T))
    sums = []
    for potential, points, moments in ends:
        gradient = points * moments[:, :1] - moments[:, 1:]
        forces, terms = (jnp.sqrt(squared_norms(v)) for v in (gradient, moments[:, 1:]))
        losses.append((terms > MAX_CANCELLATION * jnp.maximum(forces, forces.mean())).any())
        sums.append(jnp.column_stack([potential, gradient]))
    return sums, jnp.stack(losses).any()
