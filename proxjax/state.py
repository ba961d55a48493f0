"""What one step hands to the next, and what it reports."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from proxjax import checks
from proxjax.tracing import compiled

# Faster on a CPU than the default. Philox is faster still, but cannot be sharded in jax 0.10.
GENERATOR = "threefry4x32"
# Far from 0: fold_in(key, 0) is split(key)[0], which the user may have drawn the particles from.
SEED_STREAM = 0x70726F78


class Anchor(NamedTuple):
    """An earlier cloud, and a lower bound on the distance between any two of its particles."""

    particles: Float[Array, "N p"]
    gap: Float[Array, ""]


class State(eqx.Module):
    """A weighted cloud: `particles` θ, `weights` ρ and the `step` count. Build it with `init`."""

    particles: Float[Array, "N p"]
    weights: Float[Array, " N"]
    step: Int[Array, ""]
    _key: UInt32[Array, " 4"]
    _mass: Float[Array, ""]
    _anchor: Anchor
    _optimizer_state: Any
    _optimizer: optax.GradientTransformation | None = eqx.field(static=True)


class StepInfo(NamedTuple):
    """What a step reports.

    Attributes:
        risk: the energy before the step, without the penalty.
        iterations: of the proximal solver; 0 if it was skipped.
        converged: false if the solver gave up, or anything is not finite or out of range.
        skipped: whether the weights were left as they were.
    """

    risk: Float[Array, ""]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]
    skipped: Bool[Array, ""]


def init(
    key: PRNGKeyArray,
    particles: Float[ArrayLike, "N p"],
    weights: Float[ArrayLike, " N"] | None = None,
    mass: ArrayLike = 1.0,
    *,
    optimizer: optax.GradientTransformation | None = None,
) -> State:
    """The state at step 0.

    Args:
        key: the source of all the run's randomness.
        particles: one row of parameters a neuron. Their dtype is the run's.
        weights: uniform by default; scaled to sum to `mass`.
        mass: the total weight, which every step keeps.
        optimizer: a transformation T of the drift, θ' = θ - h T(g) + noise, such as
            `optax.scale_by_adam()`. It holds neither a learning rate nor a minus sign.
    """
    cloud = checks.cloud("particles", particles)
    checks.finite("particles", cloud)
    if weights is not None:
        weights = checks.shares("weights", weights, len(cloud))
    mass = checks.shaped("mass", mass, ())
    checks.positive("mass", mass)
    if optimizer is not None and response(optimizer) < 0:
        raise ValueError(
            "optimizer must keep the gradient's sign, since the step applies -step_size: use "
            "optax.scale_by_adam() for optax.adam(lr), and optax.ema(m) for optax.sgd(lr, m)"
        )
    return _init(cloud, as_key(key), weights, mass, optimizer=optimizer)


@compiled
def _init(particles: Array, key: Array, weights: Any, mass: Any, *, optimizer: Any) -> State:
    dtype = particles.dtype
    weights = jnp.ones(len(particles), dtype) if weights is None else weights.astype(dtype)
    weights, mass = weights / weights.max(), mass.astype(dtype)  # the sum cannot overflow
    return State(
        particles=particles,
        weights=mass * weights / weights.sum(),
        step=jnp.zeros((), jnp.int32),
        _key=jax.random.bits(jax.random.fold_in(key, SEED_STREAM), (4,), jnp.uint32),
        _mass=mass,
        _anchor=Anchor(particles, jnp.zeros((), dtype)),
        _optimizer_state=None if optimizer is None else optimizer.init(particles),
        _optimizer=optimizer,
    )


def as_key(key: Any) -> PRNGKeyArray:
    """One typed key, from a key of either style."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    if shape != () or not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), got {key!r}")
    return key


def noise_key(state: State) -> PRNGKeyArray:
    """This step's key. It follows from the step number, so a run in pieces equals the whole."""
    # Threefry is built to take a counter in its key; jax 0.10 spends 0.3 ms on this one's fold_in.
    return jax.random.wrap_key_data(state._key ^ state.step.astype(jnp.uint32), impl=GENERATOR)


def energy_key(state: State) -> PRNGKeyArray:
    """As `noise_key`, for minibatches. Another generator makes it a stream of its own."""
    words = state._key[:2] ^ state.step.astype(jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


@functools.lru_cache(maxsize=64)
def response(optimizer: optax.GradientTransformation) -> float:
    """Its total answer to a positive gradient: negative if it descends, as `optax.adam` does."""

    def total() -> Array:
        params = jnp.ones((1, 1))

        def update(carry: Any, _: None) -> tuple[Any, Any]:
            return optimizer.update(params, carry, params)[::-1]

        # Long enough to see past the zeros of a warm-up or of accumulated steps.
        return jax.lax.scan(update, optimizer.init(params), length=256)[1].sum()

    with jax.core.eval_context():
        return float(jax.jit(total)())
