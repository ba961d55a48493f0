"""The field of any interaction W, which may be singular at θ = θ': from all pairs, or a few."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from proxjax._internal import blocks, limits
from proxjax._internal.meshes import vary, zeros
from proxjax._internal.program import count_primitive, trace
from proxjax._internal.xla import any_lane, by_backend, matvec, unfused
from proxjax.energies.base import current_domain
from proxjax.energies.field import Field
from proxjax.energies.profile import tends_to

ROUNDINGS = 8  # that may lie between 1 and the product of a unit vector with itself
LEAST_SIZE = 1e-9  # of a coordinate, for a few roundings of it to make a distance
LOOP_ROWS = 64  # in a block of points that meets one partner at a time
MAX_PICKS = 8  # of single coordinates; in the loop, each costs a pass over them all

Interaction = Callable[[Array, Array], Array]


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


class Target(NamedTuple):
    """A point that feels the field; a partner to stand in for a singular one; and its mover."""

    theta: Float[Array, " p"]
    stand_in: Float[Array, " p"]
    diagonal: Diagonal
    mover: Int[Array, ""] | None


COORDINATES_FIRST = Target(1, 1, 0, 0)  # type: ignore[arg-type]


def of_all(
    W: Interaction,
    particles: Float[Array, "N p"],
    weights: Float[Array, " N"],
    points: Float[Array, "M p"],
    movers: Int[Array, " M"] | None,
) -> Field:
    """Σ_j ρ_j W(x, θ_j) and its gradient, at each point x.

    Where W is singular, a point feels no force from particles at that same point; nor from its
    mover, which would no longer be where it was.
    """
    limits.require_interaction(len(particles), len(points))
    # A mover keeps the energy that it has with itself, since it feels no force from that.
    targets = _targets(
        points, diagonals(W, points if movers is None else particles[movers]), movers
    )
    indices = jnp.arange(len(particles), dtype=jnp.int32)

    def in_a_loop() -> Array:
        def block(targets: Target) -> Array:
            return _accumulate(W, targets, lambda each: each, (particles, weights, indices), None)

        return blocks.map_blocks(block, targets, LOOP_ROWS)

    def in_tables(term: Callable[..., Array] = _term) -> Array:
        columns = unfused(lambda: particles.T)  # the long axis last, or a CPU will not vectorise

        def at(target: Target) -> Array:
            def total(theta: Array) -> Array:
                each = jax.vmap(functools.partial(term, W, theta, target), (1, 0))
                return matvec(each(columns, indices), weights)

            value, gradient = jax.value_and_grad(total)(target.theta)
            return jnp.concatenate([value[None], gradient])

        return blocks.map_rows(jax.vmap(at), targets, particles.size)

    def guarded_if_singular() -> Array:
        # The guard makes XLA store a table for each coordinate that W picks.
        singular = any_lane(~targets.diagonal.smooth.all())
        return lax.cond(singular, in_tables, functools.partial(in_tables, _unguarded))

    picks = count_primitive(trace(jax.grad(W), points[0], points[0]), "pad")
    cpu = guarded_if_singular if picks > MAX_PICKS else in_a_loop
    return Field.of(by_backend(cpu=cpu, accelerator=in_tables))


def of_a_batch(
    W: Interaction,
    diagonal: Diagonal,
    particles: Float[Array, "N p"],
    weights: Float[Array, " N"],
    points: Float[Array, "M p"],
    key: PRNGKeyArray,
    size: int,
) -> Field:
    """An estimate of that field with no bias, from `size` partners a point (Jin, Li and Liu 2020).

    The partners are drawn in proportion to their weights. Point i meets draws i to i + size - 1.
    """
    chances = lax.stop_gradient(weights)
    drawn = _draw(key, chances, len(points) + size - 1)
    columns = unfused(lambda: particles[drawn].T)
    # The same number for all; but this way it has the derivative in each partner's own weight.
    shares = weights[drawn] / chances[drawn] * (chances.sum() / size)

    def block(rows: tuple[Target, Array]) -> Array:
        targets, places = rows

        pool = [
            lax.dynamic_slice_in_dim(a, places[0], len(places) + size - 1, axis=-1)
            for a in (columns, shares)
        ]

        def partners(shift: Array) -> tuple[Any, ...]:
            return *(lax.dynamic_slice_in_dim(a, shift, len(places), axis=-1) for a in pool), None

        return _accumulate(W, targets, partners, jnp.arange(size, dtype=jnp.int32), 1)

    rows = _targets(points, diagonal, None), jnp.arange(len(points), dtype=jnp.int32)
    sums = by_backend(
        cpu=lambda: blocks.map_blocks(block, rows, LOOP_ROWS),
        accelerator=lambda: block(rows),
    )
    return Field.of(sums)


def diagonals(W: Interaction, points: Float[Array, "M p"]) -> Diagonal:
    return jax.vmap(functools.partial(_on_diagonal, W))(lax.stop_gradient(points))


def _targets(points: Array, diagonal: Diagonal, movers: Array | None) -> Target:
    diagonal = Diagonal(*(jnp.broadcast_to(part, len(points)) for part in diagonal))
    stand_ins = jax.vmap(_beside)(lax.stop_gradient(points), diagonal.shrink)
    return Target(points, stand_ins, diagonal, movers)


def _term(W: Interaction, theta: Array, target: Target, partner: Array, index: Any) -> Array:
    squares = (target.theta - partner) ** 2
    same = jnp.sum(squares) == 0
    if (on := current_domain().on_sphere(len(theta))).any():  # it can cost ten times the time
        gap, blur = jnp.sum(jnp.where(on, squares, 0)), 4 * (1 - target.diagonal.shrink)
        ending = (gap < blur / 2) | (gap > 4 - 2 * blur)
        partner *= jnp.where(on & ending, target.diagonal.shrink, 1)
    if target.mover is not None:
        same |= index == target.mover
    # A singular pair is replaced, and not only masked: its derivative would still be NaN.
    singular = same & ~target.diagonal.smooth
    value = W(theta, jnp.where(singular, target.stand_in, partner))
    return jnp.where(singular, target.diagonal.value, value)


def _unguarded(W: Interaction, theta: Array, target: Target, partner: Array, index: Any) -> Array:
    return W(theta, partner)


def _accumulate(
    W: Interaction, targets: Target, partners: Callable[[Any], tuple], turns: Any, axis: int | None
) -> Float[Array, "M 1+p"]:
    """In each turn every target meets one partner: its own along `axis`, or else the same one.

    A CPU is several times as fast at this as at summing a table of the pairs.
    """
    # Stored, or XLA would keep the coordinates last in memory, which is up to five times slower.
    thetas, stand_ins = unfused(lambda: (targets.theta.T, targets.stand_in.T))
    targets = targets._replace(theta=thetas, stand_in=stand_ins)
    term = jax.value_and_grad(functools.partial(_term, W))
    terms = jax.vmap(term, (1, COORDINATES_FIRST, axis, None), (0, 1))

    def meet(turn: Any) -> tuple[Array, Array]:
        partner, weight, index = partners(turn)
        values, gradients = terms(thetas, targets, partner, index)
        return weight * values, jnp.atleast_2d(weight) * gradients

    meeting = trace(meet, jax.tree.map(lambda a: a[0], turns))
    start = jax.tree.map(zeros, meeting.outputs)
    again = jax.checkpoint(meeting.__call__, prevent_cse=False)  # so a gradient stores no pairs

    def add(sums: tuple[Array, Array], turn: Any) -> tuple[tuple[Array, Array], None]:
        return jax.tree.map(jnp.add, sums, again(turn)), None

    values, gradients = lax.scan(add, start, turns)[0]
    return jnp.column_stack([values, gradients.T])


def _draw(key: PRNGKeyArray, weights: Float[Array, " N"], count: int) -> Int[Array, " count"]:
    """Indices in proportion to the weights, with no search: at random from a systematic sample."""
    size, (phase_key, pick_key) = len(weights), jax.random.split(key)
    # Summed as whole numbers and small remainders, or rounding would favour some particles.
    expected = weights * (size / weights.sum())
    nearest = jnp.round(expected)
    phase = jax.random.uniform(phase_key, dtype=weights.dtype)
    rests = jnp.floor(jnp.cumsum(expected - nearest) + phase)
    ends = jnp.cumsum(nearest.astype(jnp.int32)) + rests.astype(jnp.int32)
    blank = vary(jnp.zeros(size, jnp.int32), ends)
    sample = jnp.cumsum(blank.at[ends].add(1, mode="drop", wrap_negative_indices=False))
    drawn = sample[jax.random.randint(pick_key, (count,), 0, size, jnp.int32)].clip(0, size - 1)
    return jnp.where(weights[drawn] > 0, drawn, jnp.argmax(weights).astype(jnp.int32))


def _on_diagonal(W: Callable[..., Array], theta: Array) -> Diagonal:
    """From W at (θ, θ) and around it, since rounding may hide a singularity at the point itself."""
    near = ROUNDINGS * float(jnp.finfo(theta.dtype).eps)

    sizes = jnp.where(jnp.abs(theta) < LEAST_SIZE, LEAST_SIZE, theta)

    def probe(nudge: Array) -> tuple[Array, Array]:
        slope = jax.value_and_grad(lambda a: W(a, theta + nudge * sizes))
        (value, gradient), (_, curvature) = jax.jvp(slope, (theta,), (jnp.ones_like(theta),))
        return value, jnp.isfinite(value + gradient + curvature).all()

    nudges = near * jnp.array([0, 1, -1, -16, -256], theta.dtype)
    values, regular = lax.stop_gradient(jax.vmap(probe)(nudges))
    ends = ~regular[1] & regular[2]
    # Towards a limit the increments dwindle; towards a pole or a logarithm's they do not.
    nearer, further = jnp.abs(values[2] - values[3]), jnp.abs(values[3] - values[4])
    settles = nearer <= further / 2 + 1e-3 * jnp.abs(values[2])
    no_formula = jnp.isnan(values[0]) & jnp.isfinite(values[2])  # as for sin(r)/r
    finite = jnp.where(ends | regular[0] | no_formula, settles, jnp.isfinite(values[0]))
    shrink = jnp.where(ends, 1 - near, jnp.ones((), theta.dtype))
    # Derivatives in W's parameters are taken just off the point, where they are not NaN.
    off = jnp.where(ends | no_formula | tends_to(values[0], values[4], values[2]), near * sizes, 0)
    value = W(theta, jnp.where(finite, theta - off, _beside(theta, shrink)))
    value += lax.stop_gradient(jnp.where(ends | no_formula, 0, values[0] - value))
    return Diagonal(regular[0] & ~ends & settles, jnp.where(finite, value, 0), shrink)


def _beside(theta: Array, shrink: Array) -> Array:
    """Another point at which W is defined, at no round distance."""
    return jnp.where(shrink < 1, 0.9371 * theta, theta + 0.0371 + 1e-3 * jnp.abs(theta))
