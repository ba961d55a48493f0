"""The field of a cloud at any points: what a sampler needs to judge a proposal."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from proxjax._internal import checks
from proxjax._internal.jit import jitted
from proxjax._internal.meshes import alike
from proxjax.energies.base import Energy, evaluate_field, within
from proxjax.energies.field import Field
from proxjax.hyper import Hyper
from proxjax.randomness import energy_key
from proxjax.state import State, require_state
from proxjax.steps.parts import penalised


def field(state: State, energy: Energy, hyper: Hyper, points: Float[ArrayLike, "M p"]) -> Field:
    """This cloud's potential ψ and its gradient ∇ψ at each point, with the penalty added.

    At the cloud's own particles they are those of `variation`. An energy that is a plain function
    is called with the points as more particles, of weight 0. If that changes what the others feel,
    as when it tells them apart by index, this raises ValueError, or under `jit` gives NaN.
    """
    require_state(state)
    if state.step.ndim:
        raise ValueError(f"state must be one cloud, got a batch of {len(state.step)}; use jax.vmap")
    result = field_at(state, energy, hyper, checks.points(points, state.particles.shape[1]))
    if (seen := checks.visible(result.potential)) is not None and np.isnan(seen).all():
        raise ValueError(
            "the field is NaN at every point: energy must be defined there, treat all particles "
            "alike, and ignore those of weight 0; if it has a lattice, raise that"
        )
    return result


@jitted
def field_at(
    state: State,
    energy: Energy,
    hyper: Hyper,
    points: Float[Array, "M p"],
    movers: Int[Array, " M"] | None = None,
) -> Field:
    """`field`; or with `movers`, what those particles would feel if they went to the points."""
    state, points = alike(state, jnp.asarray(points, state.particles.dtype))
    cloud = state.particles, state.weights, energy_key(state)
    with within(state):
        return penalised(state, hyper, points, evaluate_field(energy, *cloud, points, movers))
