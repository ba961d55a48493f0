"""Prove that a proximal update would move nothing, without looking at every pair."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from proxjax._internal import distances, limits
from proxjax._internal.xla import squared_norms, when_for
from proxjax.hyper import Hyper
from proxjax.state import Anchor

RETRY_EVERY = 16  # steps between looks at a cloud that was too crowded to skip
ROUNDING_FACTOR = 0.999  # covers the rounding of the bound itself


def can_skip(
    anchor: Anchor,
    step: Int[Array, ""],
    weights: Float[Array, " N"],
    old: Float[Array, "N p"],
    new: Float[Array, "N p"],
    potential: Float[Array, " N"],
    hyper: Hyper,
) -> tuple[Bool[Array, ""], Anchor]:
    """Whether the update changes no weight beyond rounding, and the anchor to keep.

    If every old particle is at least D from every other new one, and at most d from its own, no
    weight changes by a greater fraction than

        N exp(-(D² - d²)/2ε + (h/ε) span(ψ + log(ρ)/β) + span(log ρ)).

    As with a neighbour list, D follows from the anchor's least distance and how far the cloud has
    strayed from it. A NaN anywhere gives False.
    """
    anchor, weights, old, new, potential, hyper = lax.stop_gradient(
        (anchor, weights, old, new, potential, hyper)
    )
    info = jnp.finfo(weights.dtype)
    imbalance = jnp.log(weights.max()) - jnp.log(jnp.maximum(weights.min(), info.tiny))
    pull = hyper.step_size * (jnp.ptp(potential) + imbalance / hyper.beta)
    rounding = math.log(4 * len(weights) / float(info.eps))
    moved = _farthest(new, old)
    needed = jnp.sqrt(moved**2 + 2 * pull + 2 * hyper.epsilon * (imbalance + rounding))

    def clear(gap: Array, strayed: Array | int) -> Array:
        return ROUNDING_FACTOR * gap - 2 * strayed - moved > needed

    def renew() -> tuple[Array, Anchor]:
        gap = _least_distance(old)
        return clear(gap, 0), Anchor(old, gap)

    skip = clear(anchor.gap, _farthest(old, anchor.particles))
    # A new anchor costs a pass over all pairs, so a crowded cloud gets one only now and then.
    worth_a_look = clear(anchor.gap, 0) | (step % RETRY_EVERY == 0)
    return when_for(len(old))(~skip & worth_a_look, renew, (skip, anchor))


def _farthest(a: Array, b: Array) -> Array:
    return jnp.sqrt(squared_norms(a - b).max())


def _least_distance(particles: Array) -> Array:
    """A lower bound, whatever the rounding."""
    limits.require_pairs(len(particles), "paper_step")
    if particles.shape[1] <= distances.FEW_COORDINATES:
        return jnp.sqrt(distances.nearest(particles).min())
    centred = particles - particles.mean(axis=0, keepdims=True)
    roundings = 8 + math.sqrt(particles.shape[1])
    slack = roundings * float(jnp.finfo(particles.dtype).eps) * squared_norms(centred)
    # A pair's slack is at most twice that of its member with the greater norm.
    squared = distances.nearest(centred, distances.by_product) - 2 * slack
    return jnp.sqrt(jnp.maximum(squared.min(), 0))
