"""A step's random numbers. They follow from the step number, so a run in pieces is the whole."""

import zlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal.xla import unfused
from proxjax.state import State

# Faster on a CPU than the default. Philox is faster still, but cannot be sharded in jax 0.10.
NOISE_GENERATOR = "threefry4x32"


def step_key(state: State, stream: str = "") -> PRNGKeyArray:
    """A key for this step. Each stream's name gives another, independent of the noise too."""
    return jax.random.fold_in(_key(state, slice(2, 4), "threefry2x32"), zlib.crc32(stream.encode()))


def step_noise(state: State) -> Float[Array, "N p"]:
    """This step's standard normal variates, one for each coordinate. `move` uses these."""
    return normal(_key(state, slice(4), NOISE_GENERATOR), state.particles)


def energy_key(state: State) -> PRNGKeyArray:
    """The key for minibatches."""
    return _key(state, slice(2), "threefry2x32")


def normal(key: PRNGKeyArray, like: Array) -> Array:
    # The same numbers in any shape; but a CPU draws them five times slower into short rows.
    return unfused(lambda: jax.random.normal(key, (like.size,), like.dtype)).reshape(like.shape)


def _key(state: State, words: slice, generator: str) -> PRNGKeyArray:
    # Threefry is built to take a counter in its key, which spares a fold_in.
    return jax.random.wrap_key_data(
        state.seed[words] ^ state.step.astype(jnp.uint32), impl=generator
    )
