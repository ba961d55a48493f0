"""The density that a weighted cloud stands for."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from proxjax._internal import blocks, checks
from proxjax._internal.jit import jitted
from proxjax._internal.xla import matvec
from proxjax.diagnostics.moments import whitening
from proxjax.domains import Box, Domain, Sphere
from proxjax.state import State, over_lanes, require_state, without_optimizer

# Candidate bandwidths, as multiples of the one that suits a Gaussian.
FACTORS = tuple(2 ** (k / 2) for k in range(-12, 4))
MAX_HELD_OUT, MAX_PAIRS = 2048, 2**25  # bound the work of choosing among them
LIKELIHOOD_SLACK = 2  # nats, over all the held-out particles
OUTLIER_FLOOR = 0.02  # of the widest estimate; it keeps a lone particle from setting the bandwidth


def density(state: State, points: Float[ArrayLike, "M p"]) -> Float[Array, " M"]:
    """The cloud's probability density at each point. It integrates to 1 over the domain.

    It is a weighted Gaussian kernel estimate, shaped by the cloud's covariance, with the bandwidth
    that gives the best leave-one-out likelihood. A batch of states gives a batch.
    """
    require_state(state)
    columns, array = state.particles.shape[-1], checks.floats("points", points)
    if array.ndim == 1 and columns == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != columns or not len(array):
        raise ValueError(f"points must have shape (M, {columns}), got {array.shape}")
    checks.finite("points", array)
    return _density(array, without_optimizer(state))


@jitted
def _density(points: Array, state: State) -> Array:
    return over_lanes(lambda one: _estimate(one, points.astype(one.particles.dtype)), state)


def _estimate(state: State, points: Array) -> Array:
    domain, particles, weights = state.domain, state.particles, state.weights / state.weights.sum()
    columns = particles.shape[1]
    inside, points = domain.contains(points), domain.project(points)
    centre = particles[jnp.argmax(weights)]
    offsets = jnp.stack(
        [domain.difference(particles[:, k], centre[k], k) for k in range(columns)], 1
    )
    shape = whitening(offsets, weights, diagonal=type(domain) is not Domain)
    scale: Array = jnp.ones((), weights.dtype)
    log_volume = jnp.zeros_like(scale)
    if type(domain) is Domain:
        particles, points = (shape.apply(a - centre[None]) for a in (particles, points))
        log_volume = shape.log_volume
    else:
        spreads = jnp.diagonal(shape.root)
        scale = jnp.sqrt(jnp.mean(spreads**2)) if isinstance(domain, Sphere) else spreads

    def estimate(at: Array, factor: Array, leave_out: bool) -> Array:
        """The logarithm, since in many dimensions the kernel's mass is out of float32's range."""
        limit = domain.max_widths() if isinstance(domain, Box) else jnp.inf
        width = jnp.minimum(factor * scale, limit)

        def block(rows: Array) -> Array:
            kernel = domain.kernel(rows, particles, width)
            if leave_out:  # with its copies, or they would ask for no bandwidth at all
                kernel = jnp.where(domain.squared_distances(rows, particles) == 0, 0, kernel)
            return matvec(kernel, weights)

        sums = blocks.map_rows(block, at, 2 * len(particles))
        return jnp.log(sums) - domain.log_kernel_mass(width, columns)

    size = len(particles)
    held_out = slice(None, None, math.ceil(size / min(MAX_HELD_OUT, max(MAX_PAIRS // size, 128))))
    usual = jnp.sum(weights**2) ** (1 / (domain.dimension(columns) + 4))
    factors = usual * jnp.asarray(FACTORS, weights.dtype)
    logs = lax.map(lambda factor: estimate(particles[held_out], factor, True), factors)
    logs = jnp.logaddexp(logs, math.log(OUTLIER_FLOOR) + logs[-1:])
    scores = matvec(jnp.where(jnp.isfinite(logs[-1:]), logs, 0), weights[held_out])
    # The likelihood is noisy and flat on top, so take the widest that is nearly the best.
    slack = LIKELIHOOD_SLACK * jnp.sum(weights[held_out] ** 2) / weights[held_out].sum()
    best = lax.stop_gradient(jnp.where(scores >= scores.max() - slack, factors, factors[0]).max())
    return jnp.where(inside, jnp.exp(estimate(points, best, False) - log_volume), 0)
