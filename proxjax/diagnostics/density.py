"""The density that a weighted cloud stands for."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from proxjax._internal import blocks, checks
from proxjax._internal.jit import jitted
from proxjax._internal.xla import matvec
from proxjax.diagnostics.moments import bulk, sample, whitening
from proxjax.domains import Box, Domain
from proxjax.mobility import has_frozen
from proxjax.state import State, over_lanes, require_state, without_optimizer

# Candidate bandwidths, widest first, as multiples of the one that suits a Gaussian.
FACTORS = tuple(2 ** (k / 2) for k in (*range(3, -12, -1), *range(-12, -22, -2)))
MAX_HELD_OUT, MAX_PAIRS = 2048, 2**25  # bound the work of choosing among them
LIKELIHOOD_SLACK, PAST_THE_PEAK = 2, 20  # nats, over all the held-out particles
OUTLIER_FLOOR = 0.02  # of the widest estimate; it keeps a lone particle from setting the bandwidth
NEAR_COPY = 0.3  # of the bandwidth
AT_AN_EDGE = 0.003  # of the mass, within a standard deviation of a wall or a seam, for it to count


class Chart(NamedTuple):
    """Coordinates in which the cloud is round, at this `scale`; their domain; and its `bulk`."""

    apply: Callable[[Array], Array]
    domain: Domain
    scale: Array | float
    log_volume: Array | float
    bulk: Float[Array, " N"]


def density(state: State, points: Float[ArrayLike, "M p"]) -> Float[Array, " M"]:
    """The cloud's probability density at each point. It integrates to 1 over the domain.

    It is a weighted Gaussian kernel estimate, shaped by the covariance of the cloud's bulk, with
    the bandwidth that gives the best leave-one-out likelihood. A batch of states gives a batch.
    """
    require_state(state)
    if has_frozen(state):
        raise ValueError(
            "state must have no coordinate of mobility 0, for a density; make a cloud of the "
            "others, as by init(key, state.particles[:, :1], state.weights * chosen)"
        )
    return _density(checks.points(points, state.particles.shape[-1]), without_optimizer(state))


@jitted
def _density(points: Array, state: State) -> Array:
    return over_lanes(lambda one: _estimate(one, points.astype(one.particles.dtype)), state)


def _estimate(state: State, points: Array) -> Array:
    weights, (size, columns) = state.weights / state.weights.sum(), state.particles.shape
    chart = _chart(state.domain, state.particles, weights)
    domain, particles = chart.domain, chart.apply(state.particles)

    def estimate(at: Array, factor: Array, leave_out: bool) -> Array:
        """The logarithm, since in many dimensions the kernel's mass is out of float32's range."""
        width = jnp.minimum(factor * chart.scale, domain.max_widths())

        def block(rows: Array) -> Array:
            kernel = domain.kernel(rows, particles, width)
            if leave_out:  # with its near copies, or they would ask for no bandwidth at all
                kernel = jnp.abs(kernel - domain.kernel(rows, particles, NEAR_COPY * width))
            return matvec(kernel, weights)

        log_mass = domain.log_kernel_mass(width, columns)
        if leave_out:
            hollow = domain.log_kernel_mass(NEAR_COPY * width, columns)
            log_mass += jnp.log1p(-jnp.exp(hollow - log_mass))
        return jnp.log(blocks.map_rows(block, at, 2 * size)) - log_mass

    held_out, shares = sample(chart.bulk, min(MAX_HELD_OUT, max(MAX_PAIRS // size, 128)))
    usual = jnp.sum(weights**2) ** (1 / (domain.dimension(columns) + 4))
    factors = usual * jnp.asarray(FACTORS, weights.dtype)
    logs = lax.map(lambda factor: estimate(particles[held_out], factor, True), factors)
    logs = jnp.logaddexp(logs, math.log(OUTLIER_FLOOR) + logs[:1])
    scores = matvec(jnp.where(jnp.isfinite(logs[:1]), logs, 0), shares) / jnp.sum(shares**2)
    # The first peak from the wide end: a later one fits the spread among near copies.
    past = jnp.cumsum(scores < lax.cummax(scores) - PAST_THE_PEAK) > 0
    scores = jnp.where(past, -jnp.inf, scores)
    # The likelihood is noisy and flat on top, so take the widest that is nearly the best.
    best = lax.stop_gradient(factors[jnp.argmax(scores >= scores.max() - LIKELIHOOD_SLACK)])
    logs = estimate(chart.apply(state.domain.project(points)), best, False)
    if state.mobility is not None:  # for one that was traced, and could not be refused
        logs = jnp.where(jnp.all(state.mobility != 0), logs, jnp.nan)
    return jnp.where(state.domain.contains(points), jnp.exp(logs - chart.log_volume), 0)


def _chart(domain: Domain, particles: Array, weights: Array) -> Chart:
    centre = domain.centre(particles, weights)
    offsets = domain.offsets(particles, centre)
    inner = bulk(offsets, weights)
    spreads = jnp.diagonal(whitening(offsets, inner, apart=True).root)
    if (on := domain.on_sphere(particles.shape[1])).any():
        # A sphere cannot be stretched, so any free coordinates are brought to its scale.
        scale, free = jnp.sqrt(jnp.mean(spreads[on] ** 2)), whitening(offsets, inner, apart=on)
        stretch = jnp.log(jnp.diagonal(free.root)[~on] / scale).sum()
        return Chart(
            lambda a: jnp.where(on[None], a, scale * free.apply(a)), domain, scale, stretch, inner
        )
    if domain.has_edges:
        low, high, periodic = domain.walls(particles)
        half = (high - low) / 2
        low, high = (
            jnp.where(periodic, -half, low - centre),
            jnp.where(periodic, half, high - centre),
        )
        room = jnp.minimum(offsets - low[None], high[None] - offsets)
        # A kernel can be reflected or wrapped only along an axis, so such a coordinate stays one.
        bounded = weights @ (room < spreads[None]).astype(weights.dtype) > AT_AN_EDGE
        shape = whitening(offsets, inner, apart=bounded)
        ends = [(end - shape.mean) / spreads for end in (low, high)]
        ends = [jnp.where(bounded, ends[0], -jnp.inf), jnp.where(bounded, ends[1], jnp.inf)]
        within: Domain = Box(ends[0], ends[1], bounded & periodic)
    else:
        shape, within = whitening(offsets, inner), domain
    return Chart(
        lambda a: shape.apply(domain.offsets(a, centre)), within, 1, shape.log_volume, inner
    )
