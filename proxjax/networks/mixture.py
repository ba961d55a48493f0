"""The network f = Σ ρ_i Φ(θ_i, ·) on a block of rows, and its first variation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from proxjax._internal.blocks import length
from proxjax._internal.xla import matvec
from proxjax.networks.neurons import BatchedNeuron, Factors, Neuron


def factors(neuron: Neuron, particles: Float[Array, "N p"], x: PyTree) -> Factors:
    """Φ for every particle and row."""
    if not isinstance(neuron, BatchedNeuron):

        def one(theta: Array, row: PyTree) -> Array:
            if isinstance(value := neuron(theta, row), tuple | dict):
                raise ValueError(f"neuron must return one array, got a {type(value).__name__}")
            return jnp.asarray(value, particles.dtype)

        hidden = jax.vmap(jax.vmap(one, (None, 0), -1), (0, None))(particles, x)
        return Factors(jnp.ones_like(particles[:, 0]), hidden)
    scale, hidden = (part.astype(particles.dtype) for part in neuron.factors(particles, x))
    size, rows = len(particles), length(x)
    fits = scale.shape[:1] == (size,) and hidden.shape[:1] + hidden.shape[1:][-1:] == (size, rows)
    if not fits or (scale.ndim > 1 and hidden.ndim > 2):
        raise ValueError(
            f"neuron must give factors of shapes ({size}, K) and ({size}, {rows}), or ({size},) "
            f"and ({size}, K, {rows}), with or without K; got {scale.shape} and {hidden.shape}"
        )
    return Factors(scale, hidden)


def features(neuron: Neuron, particles: Float[Array, "N p"], x: PyTree) -> Float[Array, "N n *K"]:
    scale, hidden = factors(neuron, particles, x)
    return jnp.einsum("i...,i...j->ij...", scale, hidden)


def combine(parts: Factors, weights: Float[Array, " N"]) -> Float[Array, "n *K"]:
    weighted = jnp.einsum("i...,i->i...", parts.scale, weights)
    if weighted.ndim == 1 and parts.hidden.ndim == 2:
        return matvec(weighted, parts.hidden)
    return jnp.einsum("i...,i...j->j...", weighted, parts.hidden)


def mix(
    neuron: Neuron, particles: Float[Array, "N p"], weights: Float[Array, " N"], x: PyTree
) -> Float[Array, "n *K"]:
    """f on the rows of x."""
    return combine(factors(neuron, particles, x), weights)


def correlate(parts: Factors, values: Float[Array, "n *K"]) -> Float[Array, " N"]:
    """<Φ(θ_i, ·), values>: the transpose of `combine`. jax 0.12's is five times slower."""
    scale, hidden = parts
    if values.ndim == 1:
        return scale * matvec(hidden, values)
    if hidden.ndim == 2:
        return jnp.einsum("i...,i...->i", scale, jnp.tensordot(hidden, values, 1))
    return scale * jnp.tensordot(hidden, jnp.moveaxis(values, 0, -1), values.ndim)


def first_variation(
    neuron: Neuron, particles: Float[Array, "N p"], x: PyTree, residual: Float[Array, "n *K"]
) -> tuple[Float[Array, " N"], Float[Array, "N p"]]:
    """ψ_i = <Φ(θ_i, ·), residual> and its gradient, where the residual is ∂loss/∂f.

    XLA shares the forward pass with the `mix` that gave the residual.
    """

    def summed(theta: Array) -> tuple[Array, Array]:
        potential = correlate(factors(neuron, theta, x), residual)
        return potential.sum(), potential

    gradient, potential = jax.grad(summed, has_aux=True)(particles)
    return potential, gradient
