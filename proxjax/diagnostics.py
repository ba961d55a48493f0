"""Numbers worth passing to `record`."""

import math

import jax.numpy as jnp
from jax.scipy.special import digamma
from jaxtyping import Array, Float

from proxjax.energy import Energy
from proxjax.hyper import Hyper, for_step
from proxjax.prox.distances import nearest, squared_norms
from proxjax.state import State, energy_key
from proxjax.tracing import compiled


def effective_sample_size(state: State) -> Float[Array, "*lanes"]:
    """(Σρ)² / Σρ²: N for uniform weights, 1 when one particle has them all."""
    shares = state.weights / state.weights.sum(axis=-1, keepdims=True)
    return 1 / jnp.sum(shares * shares, axis=-1)


def free_energy(state: State, energy: Energy, hyper: Hyper) -> Float[Array, ""]:
    """An estimate of F_β = energy + penalty + ∫ρ log ρ / β, for the law that the particles sample.

    It ignores the weights, which would count that law twice. The entropy is Kozachenko and
    Leonenko's nearest-neighbour estimate: its error is about 2/√N in a few dimensions, and its
    bias grows with p.
    """
    if state.particles.ndim != 2 or len(state.particles) < 2:
        raise ValueError(
            f"state must be one cloud of 2 particles or more, got {state.particles.shape}; "
            "for a sweep, pass this in `record`"
        )
    return _free_energy(state, energy, hyper)


@compiled
def _free_energy(state: State, energy: Energy, hyper: Hyper) -> Array:
    particles, mass = state.particles, state._mass
    size, dimension = particles.shape
    hyper = for_step(hyper, particles.dtype)
    uniform = jnp.full_like(state.weights, mass / size)
    value = energy(particles, uniform, energy_key(state))[0]
    penalty = hyper.weight_decay * mass * squared_norms(particles).mean() / 2

    # Rounding puts some pairs of a large cloud at the same point.
    resolution = jnp.finfo(particles.dtype).eps ** 2 * squared_norms(particles) / 16
    log_radii = jnp.log(jnp.maximum(nearest(particles), resolution)) / 2
    log_ball = dimension / 2 * math.log(math.pi) - math.lgamma(dimension / 2 + 1)
    entropy = digamma(float(size)) - digamma(1.0) + log_ball + dimension * log_radii.mean()
    return value + penalty + mass * (jnp.log(mass) - entropy) / hyper.beta
