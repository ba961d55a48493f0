"""Hand each old particle's mass on to the new ones, by the law of its move.

A particle's own offspring is one noisy draw from that law. Where the cloud is dense, spreading its
mass over all the draws nearby averages that noise away.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from proxjax import mobility
from proxjax._internal import checks, xla
from proxjax._internal.jit import jitted
from proxjax.hyper import Hyper, Solver, for_step
from proxjax.prox import transition
from proxjax.prox.update import ProxInfo, prox_update
from proxjax.state import State, require_state
from proxjax.steps.parts import keep_mass

LOOK_EVERY, PROBES = 64, 8  # how often a sparse cloud is looked at, and at how many particles
LEAST_MOVED = 0.02  # of the mass; if less is handed on, the cloud counts as sparse
MAX_SOLVED = 4096  # particles up to which a narrow ε is used
LEAST_EPSILON = 0.25  # of the noise's variance; narrower kernels converge slowly, and gain nothing
LEAST_DENSITY, LEAST_REST = 1e-12, 1e-3  # floors under divisors


class Reweighing(NamedTuple):
    """The last three fields of `StepInfo`."""

    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    skipped: Bool[Array, ""]


def reweigh(
    state: State, drifted: Float[ArrayLike, "N p"], hyper: Hyper, solver: Solver | None = None
) -> tuple[State, Reweighing]:
    """The proximal update of the weights, for the state and drifted points that `move` returned.

    Leaving the weights alone is always a valid step. That is what happens without noise, in more
    than four dimensions, and wherever a particle has few neighbours within the noise's reach. No
    mass passes between the values of a coordinate of mobility 0.
    """
    require_state(state)
    return _reweigh(state, checks.shaped("drifted", drifted, state.particles.shape), hyper, solver)


def idle() -> Reweighing:
    return Reweighing(jnp.zeros((), jnp.int32), jnp.array(True), jnp.array(True))


@jitted
def _reweigh(state: State, drifted: Array, hyper: Hyper, solver: Any) -> tuple[State, Reweighing]:
    (size, columns), dtype = drifted.shape, state.particles.dtype
    if not transition.fits(size, columns):
        return state, idle()
    hyper = for_step(hyper, dtype)
    noisy, width = transition.usable_width(state, hyper.noise_variance)

    due = ~state.resolved & (state.step % LOOK_EVERY == 0)
    dense = xla.when_cheap(due, lambda: _looks_dense(state, drifted, width), state.resolved)
    weights, mass, resolved, report = xla.when_for(size)(
        noisy & dense,
        lambda: _hand_on(state, drifted.astype(dtype), width, hyper, solver),
        (state.weights, state.mass, jnp.array(False), idle()),
    )
    return state.replace(weights=weights, mass=mass, resolved=resolved), report


def _enough_neighbours(size: int) -> float:
    """It grows with the cloud, so that the bias falls as fast as the sampling error."""
    return max(3, math.sqrt(size) / 6)


def _looks_dense(state: State, drifted: Array, width: Array) -> Bool[Array, ""]:
    size = len(drifted)
    stride = max(size // PROBES, 1)
    chosen = (state.step // LOOK_EVERY + stride * jnp.arange(PROBES, dtype=jnp.int32)) % size
    kernel = transition.table(state.domain, drifted[chosen], drifted, math.sqrt(2) * width)
    overlaps = xla.matvec(kernel, jnp.ones_like(state.weights))
    return _neighbours(state, overlaps, drifted[chosen], width).max() > _enough_neighbours(size)


def _neighbours(state: State, overlaps: Array, drifted: Array, width: Array) -> Array:
    """How many others a particle can expect within the noise's reach, Σ Q_ij over j ≠ i.

    The count that the noise then gives would not do. It is large just when the draws fell near the
    particle, so a gate that heeded it would pull mass inward.
    """
    own = transition.entries(state.domain, drifted, drifted, math.sqrt(2) * width)
    return (overlaps - own) * 2 ** (-mobility.dimension(state) / 2)


def _hand_on(
    state: State, old: Array, width: Array, hyper: Hyper, solver: Solver | None
) -> tuple[Array, Array, Array, Reweighing]:
    new, weights, domain = state.particles, state.weights, state.domain
    size = len(new)
    # The solver knows only straight distances, and one width.
    narrow = hyper.narrow and size <= MAX_SOLVED and not domain.has_edges and not width.ndim
    kernel = (transition.stored if narrow else transition.between)(domain, old, new, width)

    covered = kernel.covered.astype(new.dtype)
    volumes = covered / jnp.maximum(kernel.spread(covered), LEAST_DENSITY)
    neighbours = _neighbours(state, kernel.overlaps(), old, width)
    fraction = covered * jnp.clip(neighbours / _enough_neighbours(size) - 1, 0, 1)
    reached = jnp.where(fraction > 0, kernel.gather(volumes), 1)
    own = transition.entries(domain, old, new, width)
    fraction *= reached / (reached + _own_surplus(state, own, volumes, neighbours))
    sent = fraction * weights

    # At ε = s² the proximal fixed point is reached in one iteration.
    received = volumes * kernel.spread(sent / reached)
    info = ProxInfo(jnp.ones((), jnp.int32), jnp.array(True))
    moved = sent.sum()
    if narrow:
        received, info = xla.when(
            (hyper.epsilon < 0.999 * width**2) & (moved > 0),
            lambda: _solve(jnp.where(moved > 0, sent, 1), old, new, volumes, width, hyper, solver),
            (received, info),
        )
    kept = keep_mass(state, jnp.maximum((1 - fraction) * weights + received, 0))
    report = Reweighing(jnp.where(moved > 0, info.iterations, 0), info.converged, moved == 0)
    dense = moved > LEAST_MOVED * kept.mass
    return jnp.where(moved == 0, weights, kept.weights), kept.mass, dense, report


def _own_surplus(state: State, own: Array, volumes: Array, neighbours: Array) -> Array:
    """What a particle's own offspring gets beyond its share a = Q_ii vol_i, to cancel a bias.

    Shares that are scaled to sum to 1 are a ratio estimate, with a bias of order 1/neighbours. The
    offspring is a draw from the true law, so it can stand in for that bias. The first term would do
    so if the other draws were a Poisson sample; the second allows for one draw from each parent.
    """
    dimension = mobility.dimension(state)
    share, expected = own * volumes, jnp.maximum(neighbours, 1) + 2 ** (-dimension / 2)
    one_each = jnp.cbrt(share * volumes / expected + LEAST_DENSITY) * 3 ** (-dimension / 2)
    return jnp.maximum(share / jnp.maximum(1 - share, LEAST_REST) - one_each, -share)


def _solve(
    sent: Array, old: Array, new: Array, volumes: Array, width: Array, hyper: Hyper, solver: Any
) -> tuple[Array, ProxInfo]:
    """With entropy relative to the volumes, at the temperature that the blur has not supplied."""
    variance, h = width**2, hyper.step_size
    epsilon = jnp.clip(hyper.epsilon, LEAST_EPSILON * variance, 0.999 * variance)
    temperature = (variance - epsilon) / (2 * h)
    potential = -(epsilon / h + temperature) * jnp.log(volumes)
    return prox_update(sent, old, new, potential, Hyper(1 / temperature, h, epsilon), solver)
