"""The paper's matrices P, U and v. No step forms them."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from proxjax._internal import checks, limits
from proxjax._internal.functions import Function
from proxjax._internal.jit import afresh, jitted
from proxjax._internal.meshes import alike
from proxjax.networks.mixture import features
from proxjax.networks.neurons import Neuron, tanh_neuron


def feature_matrix(
    particles: Float[ArrayLike, "N p"], x: PyTree, neuron: Neuron = tanh_neuron
) -> Float[Array, "N n *K"]:
    """P_ij = Φ(θ_i, x_j), for any `neuron(theta, x)`."""
    cloud = checks.cloud("particles", particles)
    checks.finite("particles", cloud)
    return _feature_matrix(checks.table("x", x), cloud, Function.of(neuron))


@afresh
def _feature_matrix(x: PyTree, particles: Array, neuron: Function) -> Array:
    P = features(neuron.value, *alike(particles, checks.cast(x, particles.dtype)))
    limits.require_memory({"x has too many rows for one matrix": 2 * limits.size_in_bytes(P)})
    return P


def interaction_matrix(P: Float[ArrayLike, "N n *K"]) -> Float[Array, "N N"]:
    """U = P Pᵀ / n, summed over outputs."""
    return _interaction_matrix(_matrix(P))


@jitted
def _interaction_matrix(P: Array) -> Array:
    limits.require_memory({"P has too many particles": len(P) ** 2 * P.dtype.itemsize})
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


@jitted
def _drift_potential(P: Array, y: Array) -> Array:
    return -2 * jnp.tensordot(P, y.astype(P.dtype), y.ndim) / len(y)


def _matrix(P: Any) -> Array:
    matrix = checks.floats("P", P)
    if matrix.ndim < 2 or matrix.size == 0:
        raise ValueError(f"P must be non-empty, of shape (particles, rows), got {matrix.shape}")
    return matrix
