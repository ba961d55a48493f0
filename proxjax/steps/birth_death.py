"""A sampler that crosses barriers: a particle dies in one place and is born in another.

Each jump passes a Metropolis–Hastings test, after Lindsey, Weare and Zhang (2022). So the constants
here set how fast the law is reached, and never which law it is.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from proxjax import mobility
from proxjax._internal import blocks
from proxjax._internal.xla import select
from proxjax.energies.base import Energy, Variation
from proxjax.hyper import Hyper, Solver
from proxjax.randomness import normal, step_key
from proxjax.state import State, StepInfo
from proxjax.steps.contract import compile_step
from proxjax.steps.field import field_at
from proxjax.steps.metropolis import (
    adjusted_move,
    passes,
    require_gibbs_law,
    temperature,
    unforeseen,
)
from proxjax.steps.parts import advance, variation

PARTICLES_PER_JUMPER = 8
CENTRES = 128
WIDTH = 0.7  # of a centre's Gaussian, over the distance to its nearest fellow, per coordinate


class Mixture(NamedTuple):
    """The law of a proposed birth: a Gaussian on each of the centres that are `used`."""

    centres: Float[Array, "K p"]
    widths: Float[Array, " K"]
    used: Bool[Array, " K"]


@compile_step
def birth_death_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """Let some particles jump to where others are; then take `metropolis_step`.

    It has that step's stationary law, and finds the masses of modes that no particle could travel
    between. It does not find a mode that holds no particle, and its steps are not time.
    `info.extra` has the shares of the proposed `jumps`, and of the moves (`acceptance`), that were
    accepted. The weights are left alone.
    """
    interacting = require_gibbs_law(state, energy, hyper).interacting
    before = variation(state, energy, hyper)
    state, here, jumps = _jump(state, energy, hyper, before, interacting)
    state, acceptance, sound = adjusted_move(state, energy, hyper, here, interacting)
    shares = {"jumps": jumps, "acceptance": acceptance}
    return advance(state), StepInfo(before.value, converged=sound, extra=shares)


def _jump(
    state: State, energy: Energy, hyper: Hyper, before: Variation, interacting: bool
) -> tuple[State, Variation, Float[Array, ""]]:
    """The state after the jumps, its variation, and the share of them that was accepted."""
    particles, weights = state.particles, state.weights
    jumpers = _spread_out(state, "jumpers", math.ceil(len(weights) / PARTICLES_PER_JUMPER))
    # A jump is judged by the particles that stay alone, so its way back would be judged alike.
    stays = jnp.ones(len(weights), bool).at[jumpers].set(False)
    mixture = _mixture(state, stays, hyper.noise_variance**0.5)
    staying = jnp.where(stays, weights, 0)
    staying *= weights.sum() / jnp.where(staying.any(), staying.sum(), 1)
    rest = state.replace(weights=staying)

    old = particles[jumpers]
    new, inside = _draw(state, mixture, len(jumpers))
    new = mobility.keep_frozen(state, old, new)
    left, reached = (field_at(rest, energy, hyper, at, jumpers).potential for at in (old, new))
    log_ratio = _log_density(state, mixture, old) - _log_density(state, mixture, new)
    accepted = inside & passes(state, "jump", log_ratio + (left - reached) / temperature(hyper))
    new = select(accepted, new, old)
    jumped = state.replace(particles=particles.at[jumpers].set(new))
    after, share = variation(jumped, energy, hyper), accepted.mean(dtype=weights.dtype)
    if not interacting:
        return jumped, after, share

    # A second test, of all the jumps together, for the change of energy that the first did not see.
    seen = jnp.zeros_like(weights).at[jumpers].set(jnp.where(accepted, reached - left, 0))
    typical_weight = weights @ (weights / weights.sum())
    surprise = unforeseen(state, jumped, hyper, after.value - before.value, seen) / typical_weight
    together = passes(state, "jumps together", -surprise / temperature(hyper))
    particles, here, share = select(
        together, (jumped.particles, after, share), (particles, before, 0 * share)
    )
    return state.replace(particles=particles), here, share


def _spread_out(state: State, stream: str, count: int) -> Int[Array, " count"]:
    """Distinct indices at random, one from each stretch of the cloud, which spares a shuffle."""
    size = len(state.weights)
    draws = jax.random.randint(step_key(state, stream), (count + 1,), 0, size, jnp.int32)
    stretch = size // count
    return (draws[0] + stretch * jnp.arange(count, dtype=jnp.int32) + draws[1:] % stretch) % size


def _unlabelled(state: State, points: Array) -> Array:
    """All made alike in their frozen coordinates. A jumper keeps its own, whoever its parent is."""
    return jax.lax.stop_gradient(mobility.keep_frozen(state, state.particles[:1], points))


def _mixture(state: State, stays: Bool[Array, " N"], fallback: Array) -> Mixture:
    chosen = _spread_out(state, "centres", min(CENTRES, len(stays)))
    centres, used = _unlabelled(state, state.particles[chosen]), stays[chosen]
    squares = state.domain.squared_distances(centres, centres)
    nearest = jnp.where(used[None] & (squares > 0), squares, jnp.inf).min(axis=1)
    widths = WIDTH * jnp.sqrt(nearest / mobility.dimension(state))
    return Mixture(centres, jnp.where(nearest < jnp.inf, widths, fallback), used)


def _draw(state: State, mixture: Mixture, count: int) -> tuple[Array, Bool[Array, " count"]]:
    """Points from the mixture, and whether each may be used."""
    picks = jax.random.randint(step_key(state, "parents"), (count,), 0, len(mixture.used))
    centres, widths, used = (part[picks] for part in mixture)
    noise = state.domain.tangent(centres, normal(step_key(state, "births"), centres))
    offsets = widths[:, None] * mobility.scaled(state, noise, 0)
    points = state.domain.travel(centres, offsets, 1)[0]
    return points, used & state.domain.is_direct(centres, offsets)


def _log_density(state: State, mixture: Mixture, points: Array) -> Float[Array, " M"]:
    """That of the points which `_draw` lets through, up to a constant."""
    centres, widths, used = mixture
    heights = jnp.where(used, -mobility.dimension(state) * jnp.log(widths), -jnp.inf)

    def block(rows: Array) -> Array:
        squares, log_stretch = state.domain.paths(rows, centres)
        terms = heights[None] - squares * (0.5 / widths**2)[None] - log_stretch
        return jax.nn.logsumexp(terms, axis=1)

    return blocks.map_rows(block, _unlabelled(state, points), 2 * len(centres))
