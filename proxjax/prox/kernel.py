"""The kernel of the proximal update: the one place where it touches all N × N pairs.

With the potential folded in, old particle i sends its weight to the new ones in proportion to

    K_ij = exp(-(|θ_i - θ'_j|²/2 + h ψ_j)/ε + s_j),

where the log-scaling s is the solver's unknown. A row's scale is free.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from proxjax._internal import blocks, distances
from proxjax._internal.program import trace
from proxjax._internal.xla import any_lane, by_backend, matvec, squared_norms, when_cheap
from proxjax.hyper import Hyper

STORED_ENTRIES = 2**26  # a larger kernel is computed afresh, block by block, at each use
COPIES = 4  # arrays of a block's size that may be alive at once
MAX_ROW_SHIFT = 20  # how far from 0 a row's greatest log-entry may be
PRODUCT_RANGE = 500  # distances by product cost 6e-8 R²/ε in L1, so they serve up to this R²/ε


class Problem(NamedTuple):
    """One proximal update, with weights of mass 1."""

    weights: Float[Array, " N"]
    old: Float[Array, "N p"]
    new: Float[Array, "N p"]
    potential: Float[Array, " N"]
    hyper: Hyper


def transport(problem: Problem, scaling: Float[Array, " N"]) -> Callable[[Array], Array]:
    """The map z -> Kᵀ(ρ / Kz). At z = 1 it gives the weight that each new particle receives."""
    size = len(scaling)
    rows, log_kernel = _log_kernel(problem, scaling)

    def pull(kernel: Array, weights: Array, z: Array) -> Array:
        sent = weights / matvec(kernel, z)
        return matvec(sent, kernel)

    if size**2 <= STORED_ENTRIES:
        kernel = blocks.map_rows(lambda block: jnp.exp(log_kernel(block)), rows, COPIES * size)
        return lambda z: pull(kernel, problem.weights, z)
    return lambda z: blocks.sum_rows(
        lambda block, weights: pull(jnp.exp(log_kernel(block)), weights, z),
        rows,
        problem.weights,
        COPIES * size,
    )


def log_received(problem: Problem, scaling: Float[Array, " N"]) -> Float[Array, " N"]:
    """The logarithm of `transport` at z = 1: slower, but right where that underflows."""
    rows, log_kernel = _log_kernel(problem, scaling)

    def block(rows: Any, weights: Array) -> Array:
        log_plan = jax.nn.log_softmax(log_kernel(rows), axis=1) + jnp.log(weights)[:, None]
        return jax.nn.logsumexp(log_plan, axis=0)

    return blocks.sum_rows(block, rows, problem.weights, COPIES * len(scaling), log=True)


def _log_kernel(problem: Problem, scaling: Array) -> tuple[Any, Callable[[Any], Array]]:
    """What describes each row, and log K on a block of them, with row maxima near 0."""
    _, old, new, potential, hyper = problem
    cost = _cost(old, new, hyper.epsilon)

    def logits(points: Array, own_potential: Array, own_scaling: Array) -> Array:
        # Differences first: neighbours' values may be large, and nearly equal.
        climb = potential[None] - own_potential[:, None]
        boost = scaling[None] - own_scaling[:, None]
        return boost - (cost(points) / 2 + hyper.step_size * climb) * (1 / hyper.epsilon)

    def row_maxima() -> Array:
        return blocks.map_rows(lambda rows: logits(*rows).max(axis=1), rows, COPIES * len(new))

    # A row's maximum lies between its diagonal entry and its best score at no cost. While those
    # are close, their middle serves as well, and spares a pass over all pairs.
    rows = (old, potential, scaling)
    score = scaling - hyper.step_size / hyper.epsilon * (potential - potential.min())
    low, high = -squared_norms(old - new) / (2 * hyper.epsilon), score.max() - score
    shift = lax.stop_gradient(
        when_cheap(jnp.max(high - low) > 2 * MAX_ROW_SHIFT, row_maxima, (low + high) / 2)
    )
    return (*rows, shift), lambda rows: logits(*rows[:3]) - rows[3][:, None]


def _cost(old: Array, new: Array, epsilon: Array) -> Callable[[Array], Array]:
    if new.shape[1] <= distances.FEW_COORDINATES:
        return lambda points: distances.by_differences(points, new)
    centre = lax.stop_gradient(new.mean(axis=0, keepdims=True))
    radius = jnp.maximum(*(squared_norms(cloud - centre).max() for cloud in (old, new)))
    wide = any_lane(radius > PRODUCT_RANGE * epsilon)

    def cost(points: Array) -> Array:
        exact = trace(lambda: distances.by_differences(points, new))
        return by_backend(
            cpu=lambda: lax.cond(
                wide, exact, lambda: distances.by_product(points - centre, new - centre)
            ),
            accelerator=exact,
        )

    return cost
