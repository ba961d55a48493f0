"""Neurons Φ(θ, x): functions of one particle and one row of data."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from proxjax._internal import checks

Neuron = Callable[[Array, Any], Array]


class Factors(NamedTuple):
    """Φ(θ_i, x_j) = scale_i · hidden_ij, with the rows on the last axis.

    With K outputs, `scale` is (N, K) and `hidden` (N, n), so that no N × K × n array is formed;
    or else `scale` is (N,) and `hidden` (N, K, n).
    """

    scale: Float[Array, "N *K"]
    hidden: Float[Array, "N *K n"]


class BatchedNeuron:
    """The fast path: a neuron written for a whole cloud and many rows. Subclass it."""

    def factors(self, particles: Float[Array, "N p"], x: Any) -> Factors:
        """Φ for every particle and row. Row i of each factor may depend only on particle i."""
        raise NotImplementedError

    def __call__(self, theta: Float[Array, " p"], x: Any) -> Array:
        theta = checks.floats("theta", theta)
        row = jax.tree.map(lambda a: jnp.asarray(a)[None], x, is_leaf=lambda a: isinstance(a, list))
        scale, hidden = self.factors(jnp.asarray(theta)[None], row)
        return scale[0] * hidden[0, ..., 0]


@dataclasses.dataclass(frozen=True)
class DenseNeuron(BatchedNeuron):
    """The neuron a·σ(w·x + b), with θ = (a, b, w).

    Args:
        activation: σ, applied to each number on its own.
        outputs: the length K of a; None for a scalar.
    """

    activation: Callable[[Array], Array] = jnp.tanh
    outputs: int | None = None

    def size(self, features: int) -> int:
        """The length p of a particle, for rows of this many features."""
        return (self.outputs or 1) + 1 + features

    def factors(self, particles: Float[Array, "N p"], x: Float[Array, "n d"]) -> Factors:
        x = _matrix(x, particles)
        if particles.shape[1] != self.size(x.shape[1]):
            raise ValueError(
                f"particles must have {self.size(x.shape[1])} columns (a, b, w) for x of "
                f"{x.shape[1]} features, got {particles.shape[1]}"
            )
        split = self.outputs or 1
        # A column of ones puts the bias, and its gradient, inside the matrix products.
        inputs = jnp.pad(x, ((0, 0), (1, 0)), constant_values=1)
        scale = particles[:, :split] if self.outputs else particles[:, 0]
        return Factors(scale, self.activation(particles[:, split:] @ inputs.T))


@dataclasses.dataclass(frozen=True)
class SoftmaxNeuron(BatchedNeuron):
    """K probabilities, softmax(Θx), where θ is the K × d matrix Θ flattened row by row."""

    def factors(self, particles: Float[Array, "N Kd"], x: Float[Array, "n d"]) -> Factors:
        return Factors(
            jnp.ones_like(particles[:, 0]), jax.nn.softmax(_logits(particles, x), axis=1)
        )


@dataclasses.dataclass(frozen=True)
class TrueClassNeuron(BatchedNeuron):
    """The softmax probability of the true class, for a row (x, one-hot y). Its target is 1."""

    def factors(self, particles: Float[Array, "N Kd"], x: tuple[Array, Array]) -> Factors:
        if not isinstance(x, tuple) or len(x) != 2:
            raise ValueError("x must be a tuple (features, one-hot labels) for true_class_neuron")
        logits, labels = _logits(particles, x[0]), x[1].astype(particles.dtype)
        if labels.shape[1:] != logits.shape[1:2]:
            raise ValueError(
                f"the labels in x must be one-hot, with {logits.shape[1]} columns, "
                f"got rows of shape {labels.shape[1:]}"
            )
        return Factors(jnp.ones_like(particles[:, 0]), _true_probability(logits, labels.T[None]))


@jax.custom_jvp
def _true_probability(logits: Float[Array, "N K n"], labels: Float[Array, "1 K n"]) -> Array:
    odds = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    return jnp.sum(odds * labels, axis=1) / odds.sum(axis=1)


@_true_probability.defjvp
def _true_probability_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # By hand, the backward pass is one elementwise loop instead of several reductions.
    (logits, labels), (d_logits, d_labels) = primals, tangents
    true = _true_probability(logits, labels)
    change = (labels - true[:, None]) * d_logits + d_labels
    return true, jnp.sum(jax.nn.softmax(logits, axis=1) * change, axis=1)


tanh_neuron = DenseNeuron(jnp.tanh)
softmax_neuron = SoftmaxNeuron()
true_class_neuron = TrueClassNeuron()


def _logits(particles: Array, x: Array) -> Float[Array, "N K n"]:
    x = _matrix(x, particles)
    if particles.shape[1] % x.shape[1]:
        raise ValueError(
            f"particles must have classes × features columns, got {particles.shape[1]} "
            f"for x of {x.shape[1]} features"
        )
    return (particles.reshape(-1, x.shape[1]) @ x.T).reshape(len(particles), -1, len(x))


def _matrix(x: Any, particles: Array) -> Float[Array, "n d"]:
    if getattr(x, "ndim", None) not in (1, 2):
        rows = jax.tree.map(lambda a: np.shape(a)[1:], x)
        raise ValueError(f"x must be one array of shape (rows, features), got rows of shape {rows}")
    return x.reshape(len(x), -1).astype(particles.dtype)
