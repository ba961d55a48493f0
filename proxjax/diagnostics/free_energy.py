"""The free energy, and the effective sample size."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from proxjax._internal.jit import afresh
from proxjax._internal.xla import squared_norms
from proxjax.diagnostics.entropy import entropy
from proxjax.energies.base import Energy, evaluate, within
from proxjax.hyper import Hyper, for_step
from proxjax.randomness import energy_key
from proxjax.state import State, require_state


def effective_sample_size(state: State) -> Float[Array, "*lanes"]:
    """(Σρ)² / Σρ²: N for uniform weights, 1 when one particle has them all."""
    fractions = state.weights / state.weights.sum(axis=-1, keepdims=True)
    return 1 / jnp.sum(fractions * fractions, axis=-1)


def free_energy(state: State, energy: Energy, hyper: Hyper) -> Float[Array, ""]:
    """An estimate of F_β = energy + penalty + ∫ρ log ρ / β, for the weighted cloud."""
    require_one_cloud(state)
    return _free_energy(state, energy, hyper)


def require_one_cloud(state: State) -> None:
    require_state(state)
    if state.particles.ndim != 2 or len(state.particles) < 2:
        raise ValueError(
            f"state must be one cloud of 2 particles or more, got {state.particles.shape}; "
            "for a sweep, pass this in `record`"
        )


@afresh
def _free_energy(state: State, energy: Energy, hyper: Hyper) -> Array:
    particles, weights, mass = state.particles, state.weights, state.weights.sum()
    hyper = for_step(hyper, particles.dtype)
    with within(state.domain):
        value = evaluate(energy, particles, weights, energy_key(state)).value
    penalty = hyper.weight_decay * weights @ squared_norms(particles) / 2
    disorder = entropy(particles, weights / mass, state.domain) - jnp.log(mass)
    return value + penalty - mass * disorder / hyper.beta
