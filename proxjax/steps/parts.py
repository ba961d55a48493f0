"""The parts that steps are made of: `variation`, `move` and `advance`. See also `reweigh`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from proxjax import mobility
from proxjax._internal import checks, optimizers, rounding
from proxjax._internal.jit import jitted
from proxjax._internal.xla import squared_norms
from proxjax.domains import Domain
from proxjax.energies.base import Energy, Variation, evaluate, within
from proxjax.energies.field import Field
from proxjax.hyper import Hyper, for_step
from proxjax.randomness import energy_key, normal, step_noise
from proxjax.state import State, require_state

SUM_ROUNDINGS = 16  # by which a sum of the weights may miss the mass


@jitted
def variation(state: State, energy: Energy, hyper: Hyper) -> Variation:
    """The energy's value, and its potential ψ and gradient ∇ψ with the penalty added."""
    require_state(state)
    with within(state):
        value, *field = evaluate(energy, state.particles, state.weights, energy_key(state))
    return Variation(value, *penalised(state, hyper, state.particles, Field(*field)))


def penalised(state: State, hyper: Hyper, points: Array, field: Field) -> Field:
    """The field at these points with the penalty added, and its gradient along the domain."""
    decay = for_step(hyper, points.dtype).weight_decay
    gradient = state.domain.tangent(points, field.gradient + decay * points)
    return Field(field.potential + decay * squared_norms(points) / 2, gradient)


def move(
    state: State,
    gradient: Float[ArrayLike, "N p"],
    hyper: Hyper,
    pace: Float[ArrayLike, " N"] | None = None,
) -> tuple[State, Float[Array, "N p"]]:
    """Euler–Maruyama, with the state's optimiser and mobility, and within its domain.

    Returns the moved state, and where the drift alone took each particle. `pace` multiplies each
    particle's time step; `reweigh` does not allow for it.
    """
    require_state(state)
    pace = None if pace is None else checks.shaped("pace", pace, state.weights.shape)
    return _move(state, checks.shaped("gradient", gradient, state.particles.shape), hyper, pace)


@jitted
def _move(state: State, gradient: Array, hyper: Hyper, pace: Any) -> tuple[State, Array]:
    state, drift = precondition(state, gradient)
    noise = mobility.scaled(state, step_noise(state), 0.5)
    if pace is not None:
        pace = pace.astype(noise.dtype)[:, None]
        drift, noise = pace * drift, safe_sqrt(pace) * noise
    both = _diffuse(state.domain, state.particles, drift, noise, hyper, state.step)
    drifted, moved = (mobility.keep_frozen(state, state.particles, points) for points in both)
    return state.replace(particles=moved), drifted


def precondition(state: State, gradient: Float[Array, "N p"]) -> tuple[State, Float[Array, "N p"]]:
    """The state with its optimiser T advanced; and the drift m T(g), for its mobility m."""
    particles, gradient = state.particles, gradient.astype(state.particles.dtype)
    if state.optimizer is None:
        return state, mobility.scaled(state, gradient, 1)
    gradient = mobility.scaled(state, gradient, 0)  # or clipping would count a frozen coordinate
    drift, kept = optimizers.update(state.optimizer, gradient, state.optimizer_state, particles)
    drift = mobility.scaled(state, state.domain.tangent(particles, drift), 1)
    return state.replace(optimizer_state=kept), drift


def keep_mass(state: State, weights: Float[Array, " N"]) -> State:
    """The state with these weights, scaled to the sum that its own have."""
    total = state.weights.sum()
    # The recorded mass where the two agree, or rounding would make it drift.
    slack = SUM_ROUNDINGS * float(jnp.finfo(total.dtype).eps) * total
    mass = jnp.where(jnp.abs(total - state.mass) <= slack, state.mass, total)
    return state.replace(weights=weights * (mass / weights.sum()), mass=mass)


def advance(state: State, **changes: Any) -> State:
    """Count the step, and change these fields as `State.replace` does. Every step ends with it."""
    return state.replace(**changes, step=state.step + 1)


def euler_maruyama(
    key: PRNGKeyArray,
    particles: Float[ArrayLike, "N p"],
    gradient: Float[ArrayLike, "N p"],
    hyper: Hyper,
) -> Float[Array, "N p"]:
    """θ' = θ - h g + noise_scale · sqrt(2h/β) · randn. Weight decay is the caller's to add to g."""
    cloud = checks.cloud("particles", particles)
    gradient = checks.shaped("gradient", gradient, cloud.shape)
    return _euler_maruyama(cloud, gradient, checks.key(key), hyper)


@jitted
def _euler_maruyama(particles: Array, gradient: Array, key: Array, hyper: Hyper) -> Array:
    count = jax.random.key_data(key).sum()
    return _diffuse(Domain(), particles, gradient, normal(key, particles), hyper, count)[1]


def _diffuse(
    domain: Domain, particles: Array, drift: Array, noise: Array, hyper: Hyper, count: Array
) -> tuple[Array, Array]:
    hyper = for_step(hyper, particles.dtype)
    shift = -hyper.step_size * drift.astype(particles.dtype)
    shift = domain.tangent(particles, rounding.dithered(particles, shift, count))
    drifted, _ = domain.travel(particles, shift, 1)
    spread = hyper.noise_scale * safe_sqrt(2 * hyper.step_size / hyper.beta)
    return drifted, domain.travel(drifted, domain.tangent(drifted, noise), spread)[0]


def safe_sqrt(value: Array) -> Array:
    """With a derivative of 0 at 0, where β = ∞ puts it."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))
