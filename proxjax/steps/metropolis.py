"""Langevin's move with a Metropolis–Hastings test, which removes the bias of the time step."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from proxjax import mobility
from proxjax._internal.xla import matvec, select, squared_norms, when_cheap
from proxjax.energies.base import Energy, Variation, evaluate
from proxjax.energies.field import Dependence, dependence
from proxjax.hyper import Hyper, Solver
from proxjax.randomness import energy_key, step_key, step_noise
from proxjax.state import State, StepInfo, require_state
from proxjax.steps.contract import compile_step
from proxjax.steps.field import field_at
from proxjax.steps.parts import advance, variation

MAX_DRIFT = 3  # times the noise's length; from a steep slope a longer move could not be undone
MAX_STIFFNESS = 1.5  # h times the interaction's curvature along the cloud's move; 2 is unstable
CHECK_EVERY = 8  # steps, since that takes another evaluation of the energy


@compile_step
def metropolis_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """Propose Langevin's move for each particle, and accept it by Metropolis and Hastings's test.

    Without an interaction its stationary law is exp(-βψ) at any step size. With one, each particle
    is tested in the field of the cloud before the step. That is right as the cloud grows, if the
    interaction is not too stiff for the step size; if it is, `converged` is false.
    `info.extra["acceptance"]` is the share of the mass that moved. The weights are left alone.
    """
    interacting = require_gibbs_law(state, energy, hyper).interacting
    here = variation(state, energy, hyper)
    state, acceptance, sound = adjusted_move(state, energy, hyper, here, interacting)
    return advance(state), StepInfo(here.value, converged=sound, extra={"acceptance": acceptance})


def require_gibbs_law(state: State, energy: Energy, hyper: Hyper) -> Dependence:
    """Refuse what leaves a test with no law to aim at."""
    require_state(state)
    if state.optimizer is not None:
        raise ValueError(
            "state must have no optimizer for a step that samples exactly; to train a network "
            "with one, use step or conic_step"
        )
    cloud = state.particles, state.weights, energy_key(state)
    if (found := dependence(functools.partial(evaluate, energy), *cloud)).random:
        raise ValueError(
            "energy must not be random, as one with a batch_size is, for a step that samples "
            "exactly; to train a network on minibatches, use step or conic_step"
        )
    return found


def temperature(hyper: Hyper) -> Array:
    """That of Langevin's noise: 1/β, unless `noise_scale` changes it."""
    return hyper.noise_scale**2 / hyper.beta


def passes(state: State, stream: str, log_ratio: Array) -> Array:
    """True with the chance min(1, exp(log_ratio)); false where that is NaN."""
    key = step_key(state, stream)
    return -jax.random.exponential(key, log_ratio.shape, log_ratio.dtype) < log_ratio


def unforeseen(before: State, after: State, hyper: Hyper, change: Array, seen: Array) -> Array:
    """The part of this `change` of energy that each particle's own change of ψ, `seen`, missed."""
    growth = squared_norms(after.particles) - squared_norms(before.particles)
    return change - matvec(before.weights, seen - hyper.weight_decay * growth / 2)


def adjusted_move(
    state: State, energy: Energy, hyper: Hyper, here: Variation, interacting: bool
) -> tuple[State, Float[Array, ""], Bool[Array, ""]]:
    """The moved state, the share of its mass that moved, and whether the test meant anything."""
    (size, columns), domain, spread = state.particles.shape, state.domain, hyper.noise_variance**0.5

    def drift(gradient: Array) -> Array:
        """In units of the noise."""
        free = mobility.scaled(state, gradient, 0.5) * (-hyper.step_size / spread)
        most = MAX_DRIFT * math.sqrt(columns)
        # Divided by its largest entry first, or the square of a steep slope would overflow.
        free *= most / jnp.maximum(jnp.abs(free).max(axis=1, keepdims=True), most)
        return free * (most * jax.lax.rsqrt(jnp.maximum(squared_norms(free), most**2)))[:, None]

    # Travel keeps volume and can be retraced, so this one test is exact on every domain.
    noise = domain.tangent(state.particles, mobility.scaled(state, step_noise(state), 0))
    departure = mobility.scaled(state, drift(here.gradient) + noise, 0.5)
    points, arrival = domain.travel(state.particles, departure, spread)
    points = mobility.keep_frozen(state, state.particles, points)
    arrival = mobility.scaled(state, arrival, -0.5)
    there = field_at(state, energy, hyper, points, jnp.arange(size))
    log_ratio = (here.potential - there.potential) / temperature(hyper)
    log_ratio += (squared_norms(noise) - squared_norms(arrival + drift(there.gradient))) / 2
    accepted = passes(state, "metropolis", log_ratio)

    # A particle with no gradient would stay put for ever, as would a cloud with no field.
    sound = jnp.isfinite(drift(here.gradient)).all() & (spread > 0)
    sound &= ~jnp.isnan(there.potential).all()
    moved = state.replace(particles=select(accepted, points, state.particles))

    def stable() -> Array:
        """No particle's test sees the whole cloud overshoot, and the cap would keep that finite."""
        change = variation(moved, energy, hyper).value - here.value
        seen = jnp.where(accepted, there.potential - here.potential, 0)
        lengths = state.weights @ jnp.where(accepted, squared_norms(arrival), 0)
        surprise = unforeseen(state, moved, hyper, change, seen)
        return surprise <= MAX_STIFFNESS * temperature(hyper) * jnp.maximum(lengths, state.mass)

    if interacting:
        sound &= when_cheap(state.step % CHECK_EVERY == 0, stable, sound)
    return moved, jnp.where(accepted, state.weights, 0).sum() / state.weights.sum(), sound
