"""Energies: functions (particles, weights, key) -> (value, potential ψ, gradient g = ∇ψ)."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from proxjax import blocks
from proxjax.data import Data, Loss
from proxjax.mixture import first_variation, mix
from proxjax.neurons import DenseNeuron, Neuron, tanh_neuron

Variation = tuple[Float[Array, ""], Float[Array, " N"], Float[Array, "N p"]]
Energy = Callable[[Array, Array, Any], Variation]


class Risk(eqx.Module):
    """The mean loss of the network f = Σ ρ_i Φ(θ_i, ·). For squared loss, ψ = v + 2Uρ.

    Args:
        x: an array, or a tuple or dict of arrays, rows first.
        y: targets, shaped as the prediction; or class numbers, for a loss that takes them.
        neuron: any function of one particle and one row.
        loss: a function of one row's (prediction, y), summed over outputs. Optax's losses fit.
        sample_weight: each row's relative importance.
        batch_size: if given, each step draws this many rows afresh.
    """

    data: Data
    neuron: Neuron = eqx.field(static=True)

    def __init__(
        self,
        x: PyTree,
        y: ArrayLike,
        neuron: Neuron = tanh_neuron,
        loss: Loss = optax.squared_error,
        *,
        sample_weight: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not callable(neuron):
            raise TypeError(f"neuron must be a function of (theta, x), got {neuron!r}")
        self.data = Data(x, y, loss, sample_weight, batch_size)
        self.neuron = neuron
        if isinstance(neuron, DenseNeuron):  # other neurons' shapes wait for the particles
            self.data.check((neuron.outputs,) if neuron.outputs else ())

    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        network = functools.partial(mix, self.neuron, particles, weights)

        def block(x: PyTree, y: Array, shares: Array) -> Variation:
            risk, residual = jax.value_and_grad(self.data.risk)(network(x), y, shares)
            return risk, *first_variation(self.neuron, particles, x, residual)

        return self.data.total(block, key, network, particles.dtype)


class Potential(eqx.Module):
    """The energy ∫V dρ + ½∬W dρ dρ, whose flow is a Fokker–Planck or McKean–Vlasov equation.

    Args:
        V: a function of one particle.
        interaction: W, a function of two. Where it or its gradient is singular at θ = θ', a
            particle's action on itself is left out.
    """

    V: Callable[[Array], Array] = eqx.field(static=True)
    interaction: Callable[[Array, Array], Array] | None = eqx.field(static=True, default=None)

    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        confinement = jax.value_and_grad(lambda theta: _scalar("V", self.V, theta))
        potential, gradient = jax.vmap(confinement)(particles)
        if self.interaction is None:
            return weights @ potential, potential, gradient
        field = _mean_field(self.interaction, particles, weights)
        value = weights @ (potential + field[:, 0] / 2)
        return value, potential + field[:, 0], gradient + field[:, 1:]


def _scalar(name: str, function: Callable[..., Array], *particles: Array) -> Array:
    value = jnp.asarray(function(*particles), particles[0].dtype)
    if value.size != 1:
        raise ValueError(f"{name} must return one number, got shape {value.shape}")
    return value.reshape(())


def _mean_field(W: Callable[..., Array], particles: Array, weights: Array) -> Float[Array, "N 1+p"]:
    """Σ_j ρ_j W(θ_i, θ_j), then its gradient."""

    def symmetric(a: Array, b: Array) -> Array:  # the only part of W that the energy sees
        return (_scalar("interaction", W, a, b) + _scalar("interaction", W, b, a)) / 2

    def at(theta: Array, index: Array) -> Array:
        pairs = jax.vmap(jax.value_and_grad(symmetric), (None, 0), (0, 1))
        values, gradients = pairs(theta, particles)
        terms = jnp.concatenate([values[None], gradients])
        return jnp.where((indices == index)[None] & ~jnp.isfinite(terms), 0, terms) @ weights

    indices = jnp.arange(len(particles))
    return blocks.map_rows(lambda rows: jax.vmap(at)(*rows), (particles, indices), particles.size)
