"""The free energy, and the effective sample size."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from proxjax import mobility
from proxjax._internal.jit import afresh
from proxjax._internal.program import is_eager
from proxjax._internal.xla import squared_norms, when
from proxjax.diagnostics.entropy import entropy
from proxjax.energies.base import Energy, evaluate, within
from proxjax.hyper import Hyper, for_step
from proxjax.randomness import energy_key
from proxjax.state import State, require_state

MAX_SPECIES = 8


def effective_sample_size(state: State) -> Float[Array, "*lanes"]:
    """(Σρ)² / Σρ²: N for uniform weights, 1 when one particle has them all."""
    fractions = state.weights / state.weights.sum(axis=-1, keepdims=True)
    return 1 / jnp.sum(fractions * fractions, axis=-1)


def free_energy(state: State, energy: Energy, hyper: Hyper) -> Float[Array, ""]:
    """An estimate of F_β = energy + penalty + ∫ρ log ρ / β, for the weighted cloud.

    Frozen coordinates count as the labels of species, of which there may be 8. Under `jit`, more
    give NaN.
    """
    require_one_cloud(state)
    if is_eager() and mobility.has_frozen(state) and mobility.species(state).max() >= MAX_SPECIES:
        raise ValueError(
            f"the coordinates of mobility 0 must take at most {MAX_SPECIES} values, for an entropy"
        )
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
    with within(state):
        value = evaluate(energy, particles, weights, energy_key(state)).value
    penalty = hyper.weight_decay * weights @ squared_norms(particles) / 2
    disorder = _entropy(state, weights / mass) - jnp.log(mass)
    return value + penalty - mass * disorder / hyper.beta


def _entropy(state: State, law: Float[Array, " N"]) -> Array:
    """That of the species, plus the mean over them of that of the coordinates that move."""
    if state.mobility is None:
        return entropy(state.particles, law, state.domain)
    # Noise of a known entropy stands in for the frozen coordinates, since which they are may be
    # traced. It lies well within any period.
    noise = jax.random.normal(jax.random.key(3), state.particles.shape, law.dtype)
    frozen, on = state.mobility == 0, state.domain.on_sphere(noise.shape[1])
    width = jnp.minimum(state.domain.max_widths() / 2, jnp.ones_like(state.mobility))
    filled = mobility.keep_frozen(state, noise * width[None], state.particles)
    known = jnp.where(frozen, jnp.log(width * math.sqrt(2 * math.pi * math.e)), 0).sum()
    species = mobility.species(state)

    def part(number: Array) -> Array:
        own = jnp.where(species == number, law, 0)

        def found() -> Array:
            disorder = entropy(filled, own / own.sum(), state.domain)
            return own.sum() * (disorder - known - jnp.log(own.sum()))

        return when(own.any(), found, jnp.zeros_like(known))

    total = jax.lax.map(part, jnp.arange(MAX_SPECIES, dtype=species.dtype)).sum()
    return jnp.where((species.max() < MAX_SPECIES) & ~jnp.any(frozen & on), total, jnp.nan)
