"""The network f = Σ ρ_i Φ(θ_i, ·) on a block of rows, and its first variation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from proxjax._internal.blocks import length
from proxjax._internal.program import split_product, trace
from proxjax._internal.xla import matvec
from proxjax.networks.neurons import BatchedNeuron, Factors, Neuron


def factors(neuron: Neuron, particles: Float[Array, "N p"], x: PyTree) -> Factors:
    """Φ for every particle and row."""
    if not isinstance(neuron, BatchedNeuron):
        return _plain_factors(neuron, particles, x)
    scale, hidden = (part.astype(particles.dtype) for part in neuron.factors(particles, x))
    size, rows = len(particles), length(x)
    fits = scale.shape[:1] == (size,) and hidden.shape[:1] + hidden.shape[1:][-1:] == (size, rows)
    if not fits or (scale.ndim > 1 and hidden.ndim > 2):
        raise ValueError(
            f"neuron must give factors of shapes ({size}, K) and ({size}, {rows}), or ({size},) "
            f"and ({size}, K, {rows}), with or without K; got {scale.shape} and {hidden.shape}"
        )
    return Factors(scale, hidden)


def _plain_factors(neuron: Neuron, particles: Array, x: PyTree) -> Factors:
    """A function that ends in a(θ)·h(θ, x) is split there; any other is all `hidden`."""

    def one(theta: Array, row: PyTree) -> Array:
        if isinstance(value := neuron(theta, row), tuple | dict):
            raise ValueError(f"neuron must return one array, got a {type(value).__name__}")
        return jnp.asarray(value, particles.dtype)

    row = jax.tree.map(lambda a: a[0], x)
    scale: Any = None
    hidden: Any = one
    if not jax.config.jax_debug_nans:  # which can name only a function that it finds running
        program = trace(one, particles[0], row)
        scale, hidden = split_product(program, len(jax.tree.leaves(row))) or (None, program)
    hiddens = jax.vmap(jax.vmap(hidden, (None, 0), -1), (0, None))(particles, x)
    if scale is None:
        return Factors(jnp.ones_like(particles[:, 0]), hiddens)
    return Factors(jax.vmap(scale, (0, None))(particles, row), hiddens)


def features(neuron: Neuron, particles: Float[Array, "N p"], x: PyTree) -> Float[Array, "N n *K"]:
    scale, hidden = factors(neuron, particles, x)
    return jnp.einsum("i...,i...j->ij...", scale, hidden)


def weighted_sum(parts: Factors, weights: Float[Array, " N"]) -> Float[Array, "n *K"]:
    weighted = jnp.einsum("i...,i->i...", parts.scale, weights)
    if weighted.ndim == 1 and parts.hidden.ndim == 2:
        return matvec(weighted, parts.hidden)
    return jnp.einsum("i...,i...j->j...", weighted, parts.hidden)


def mix(
    neuron: Neuron, particles: Float[Array, "N p"], weights: Float[Array, " N"], x: PyTree
) -> Float[Array, "n *K"]:
    """f on the rows of x."""
    return weighted_sum(factors(neuron, particles, x), weights)


def correlate(parts: Factors, values: Float[Array, "n *K"]) -> Float[Array, " N"]:
    """<Φ(θ_i, ·), values>: the transpose of `weighted_sum`. jax 0.12's is five times slower."""
    scale, hidden = parts
    if values.ndim == 1:
        return scale * matvec(hidden, values)
    if hidden.ndim == 2:
        return jnp.einsum("i...,i...->i", scale, jnp.tensordot(hidden, values, 1))
    return scale * jnp.tensordot(hidden, jnp.moveaxis(values, 0, -1), values.ndim)


def linearise(
    neuron: Neuron, particles: Float[Array, "N p"], x: PyTree
) -> tuple[Factors, Callable[[Callable[[Factors], Array]], Array]]:
    """The factors, and a map from a number made of them to its gradient in the particles.

    One forward pass then serves for f, ψ and ∇ψ.
    """
    parts, pullback = jax.vjp(lambda theta: factors(neuron, theta, x), particles)
    return parts, lambda function: pullback(jax.grad(function)(parts))[0]


def first_variation(
    linearised: tuple[Factors, Callable[..., Array]], residual: Float[Array, "n *K"]
) -> tuple[Float[Array, " N"], Float[Array, "N p"]]:
    """ψ_i = <Φ(θ_i, ·), residual> and its gradient, where the residual is ∂loss/∂f."""
    parts, gradient_of = linearised
    return correlate(parts, residual), gradient_of(lambda own: correlate(own, residual).sum())
