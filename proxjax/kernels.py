"""The paper's matrices P, U and v, and a cloud's predictions. No step forms U."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from proxjax import blocks, checks
from proxjax.mixture import features, mix, scratch
from proxjax.neurons import Neuron, tanh_neuron
from proxjax.state import State
from proxjax.tracing import compiled


def feature_matrix(
    particles: Float[ArrayLike, "N p"], x: PyTree, neuron: Neuron = tanh_neuron
) -> Float[Array, "N n *K"]:
    """P_ij = Φ(θ_i, x_j), for any `neuron(theta, x)`."""
    cloud = checks.cloud("particles", particles)
    checks.finite("particles", cloud)
    return _feature_matrix(checks.table("x", x), cloud, neuron=neuron)


@compiled
def _feature_matrix(x: PyTree, particles: Array, *, neuron: Neuron) -> Array:
    return features(neuron, particles, checks.cast(x, particles.dtype))


def interaction_matrix(P: Float[ArrayLike, "N n *K"]) -> Float[Array, "N N"]:
    """U = P Pᵀ / n, summed over outputs."""
    return _interaction_matrix(_matrix(P))


@compiled
def _interaction_matrix(P: Array) -> Array:
    flat = P.reshape(len(P), -1)
    return flat @ flat.T / P.shape[1]


def drift_potential(
    P: Float[ArrayLike, "N n *K"], y: Float[ArrayLike, "n *K"]
) -> Float[Array, " N"]:
    """v = -2 P y / n, summed over outputs."""
    matrix = _matrix(P)
    targets = checks.shaped("y", y, matrix.shape[1:])
    checks.finite("y", targets)
    return _drift_potential(matrix, targets)


@compiled
def _drift_potential(P: Array, y: Array) -> Array:
    return -2 * jnp.tensordot(P, y.astype(P.dtype), y.ndim) / len(y)


def _matrix(P: Any) -> Array:
    matrix = checks.floats("P", P)
    if matrix.ndim < 2 or matrix.size == 0:
        raise ValueError(f"P must be non-empty, of shape (particles, rows), got {matrix.shape}")
    return matrix


def predict(
    state: State, x: PyTree, neuron: Neuron = tanh_neuron, weighted: bool = True
) -> Float[Array, "n *K"]:
    """The estimate Σ ρ_i Φ(θ_i, x), or the plain mean over particles if not `weighted`.

    A batch of states, as `sweep` returns, gives a batch of predictions.
    """
    x = checks.table("x", x)
    return _predict(x, state.particles, state.weights, weighted, neuron=neuron)


@compiled
def _predict(
    x: PyTree, particles: Array, weights: Array, weighted: Any, *, neuron: Neuron
) -> Array:
    if particles.ndim > 2:
        return jax.lax.map(
            lambda lane: _predict(x, lane[0], lane[1], weighted, neuron=neuron),
            (particles, weights),
        )
    x = checks.cast(x, particles.dtype)
    weights = jnp.where(weighted, weights, 1 / len(weights))
    network = functools.partial(mix, neuron, particles, weights)
    return blocks.map_rows(network, x, scratch(network, x))
