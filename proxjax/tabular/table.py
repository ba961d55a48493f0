"""A network for an ordinary table: its scaling, its settings and the pieces of its run."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from proxjax._internal import checks
from proxjax.energies.risk import Risk
from proxjax.hyper import Hyper
from proxjax.networks.neurons import DenseNeuron
from proxjax.networks.predict import predict
from proxjax.state import State, init

ADAM = optax.scale_by_adam(b2=0.99)
WARM_UP = 20  # steps
LAST_RATE = 0.01  # of the greatest step size
PREDICTED_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to train on a table. `tuning.complete` chooses `weight_decay` and `n_steps` if None.

    Attributes:
        n_particles: neurons a·σ(w·x + b) in the cloud.
        activation: σ.
        beta, epsilon, noise_scale, weight_decay: as in `Hyper`.
        step_size: the peak of a schedule that warms up, then falls by a cosine over `n_steps`.
            Adam moves no parameter by much more than this, so it cannot diverge.
        n_steps: the schedule's length.
        batch_size: rows a step; "auto" is 512 on tables of over 2,048 rows, and None is all.
        optimizer: the transformation of the drift, as in `init`.
        n_folds: of the cross-validation.
    """

    n_particles: int = 128
    activation: Callable[[Array], Array] = jax.nn.relu
    beta: Any = 1e4
    step_size: float = 0.2
    epsilon: float | None = None
    noise_scale: float = 1.0
    weight_decay: Any = None
    n_steps: Any = None
    batch_size: Any = "auto"
    optimizer: optax.GradientTransformation | None = ADAM
    n_folds: int = 3

    def batch(self, rows: int) -> int | None:
        if self.batch_size == "auto":
            return 512 if rows > 2048 else None
        return None if self.batch_size is None else checks.count("batch_size", self.batch_size)

    def schedule(self) -> "Annealing":
        peak = Hyper(self.beta, self.step_size, self.epsilon, self.weight_decay, self.noise_scale)
        return Annealing(peak, np.float32(self.n_steps))


class Annealing(eqx.Module):
    """A schedule whose numbers are leaves, so that other values need no new compilation."""

    peak: Hyper
    length: Any

    def __call__(self, step: Array) -> Hyper:
        cosine = optax.cosine_decay_schedule(1.0, 1, LAST_RATE)(step / self.length)
        rate = jnp.minimum((step + 1) / WARM_UP, cosine)
        return self.peak.replace(step_size=rate * self.peak.step_size)


class Table(NamedTuple):
    """Standardised rows. For classes, `y` is 0 or 1 if there are two, and one-hot otherwise."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    classes: bool

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self.x[rows], self.y[rows], self.weight[rows], self.classes)

    def neuron(self, plan: Plan) -> DenseNeuron:
        return DenseNeuron(plan.activation, self.y.shape[1] if self.y.ndim > 1 else None)

    def risk(self, plan: Plan, rows: int | None = None) -> Risk:
        """Log loss or squared loss, padded with weightless rows to a length that recurs."""
        rows = rows or rounded(len(self.x))
        x, y, weight = (_pad(part.astype(np.float32), rows) for part in self[:3])
        log_loss = optax.softmax_cross_entropy if y.ndim > 1 else optax.sigmoid_binary_cross_entropy
        loss = log_loss if self.classes else optax.squared_error
        batch = plan.batch(rows)
        return Risk(x, y, self.neuron(plan), loss, sample_weight=weight, batch_size=batch)

    def start(self, plan: Plan, seed: int) -> State:
        """Normal particles, with w scaled so that w·x is of order 1."""
        features = self.x.shape[1]
        shape = (checks.count("n_particles", plan.n_particles), self.neuron(plan).size(features))
        particles = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
        particles[:, -features:] /= math.sqrt(features)
        return init(jax.random.key(seed), particles, optimizer=plan.optimizer)


def encode(labels: np.ndarray, classes: int) -> np.ndarray:
    """Class numbers as `Table.y` holds them."""
    one_hot = labels[:, None] == np.arange(classes)
    return (one_hot[:, 1] if classes == 2 else one_hot).astype(np.float32)


def moments(values: np.ndarray, weight: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and spread, in float64. A column that varies only by rounding has 0."""
    size = np.maximum(np.abs(values).max(axis=0), np.finfo(float).tiny)  # squares cannot overflow
    shifted = (values - values[0].astype(float)) / size
    centre = np.average(shifted, axis=0, weights=weight)
    spread = np.sqrt(np.average((shifted - centre) ** 2, axis=0, weights=weight))
    return values[0] + size * centre, np.where(spread > 4 * np.finfo(float).eps, size * spread, 0)


def standardise(values: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """In float32, but only after scaling. A column that was constant says nothing, and is 0."""
    return ((values - mean) / np.where(spread > 0, spread, np.inf)).astype(np.float32)


def outputs(state: State, x: np.ndarray, neuron: DenseNeuron) -> np.ndarray:
    """`predict` in float64, in batches of one length, so that it compiles once."""
    batches = (x[i : i + PREDICTED_ROWS] for i in range(0, len(x), PREDICTED_ROWS))
    parts = [predict(state, _pad(batch, PREDICTED_ROWS), neuron) for batch in batches]
    axis = state.step.ndim
    return np.concatenate(parts, axis, dtype=float).take(np.arange(len(x)), axis)


def rounded(rows: int) -> int:
    """The next of four lengths an octave, so that folds of a table mostly share a compilation."""
    unit = max(2 ** (rows.bit_length() - 3), 64)
    return unit * math.ceil(rows / unit)


def _pad(array: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
