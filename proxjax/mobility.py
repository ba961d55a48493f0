"""How fast each coordinate moves, and the species that the frozen ones tell apart.

A state with no mobility costs nothing here. Only `species` needs one.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from proxjax._internal import checks
from proxjax._internal.rounding import GOLDEN
from proxjax.state import State


def scaled(state: State, vectors: Float[Array, "M p"], power: float) -> Float[Array, "M p"]:
    """Each coordinate times this power of its mobility, or 0 if it is frozen."""
    if state.mobility is None:
        return vectors
    frozen = state.mobility[None] == 0
    return jnp.where(frozen, 0, vectors * jnp.where(frozen, 1, state.mobility[None]) ** power)


def keep_frozen(state: State, old: Float[Array, "#M p"], new: Float[Array, "M p"]) -> Array:
    """The new points, with the frozen coordinates of the old ones."""
    return new if state.mobility is None else jnp.where(state.mobility[None] == 0, old, new)


def dimension(state: State) -> Any:
    """In how many directions a particle can move."""
    columns = state.particles.shape[1]
    if state.mobility is None:
        return state.domain.dimension(columns)
    moving = state.mobility != 0
    radii = jnp.any(moving & state.domain.on_sphere(columns)).astype(state.mobility.dtype)
    return moving.sum(dtype=state.mobility.dtype) - radii


def has_frozen(state: State) -> bool:
    """Whether a coordinate can be seen to be frozen. Under `jit` none can."""
    seen = None if state.mobility is None else checks.visible(state.mobility)
    return seen is not None and not seen.all()


def species(state: State) -> Int[Array, " N"]:
    """Numbers from 0, which two particles share only if their frozen coordinates are equal."""
    labels = lax.stop_gradient(keep_frozen(state, state.particles, jnp.zeros_like(state.particles)))
    # Sorted by a hash, as a sort by every coordinate compiles slowly. A clash of two hashes can
    # split a species, but never join two, since neighbours are then compared in full.
    bits = lax.bitcast_convert_type(jnp.where(labels == 0, 0, labels), jnp.uint32)
    bits = bits.reshape(len(labels), -1)
    bits = (bits ^ (bits >> 16) ^ np.arange(bits.shape[1], dtype=np.uint32)[None]) * GOLDEN
    order = jnp.argsort(((bits ^ (bits >> 15)) * GOLDEN).sum(axis=1))
    begins = jnp.pad((labels[order[1:]] != labels[order[:-1]]).any(axis=1), (1, 0))
    return jnp.zeros(len(order), jnp.int32).at[order].set(jnp.cumsum(begins, dtype=jnp.int32))
