"""A network for an ordinary table: its scaling, its settings and the pieces of its run."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from proxjax._internal import checks
from proxjax._internal.jit import unchanging
from proxjax.energies.risk import Risk
from proxjax.hyper import Hyper
from proxjax.networks.neurons import DenseNeuron, Neuron
from proxjax.networks.predict import predict
from proxjax.state import State, init
from proxjax.tabular.bins import BinnedNeuron, Bins, fit_bins

ADAM = optax.scale_by_adam(b2=0.99)
WARM_UP = 20  # steps
LAST_RATE = 0.01  # of the greatest step size
PREDICTED_ROWS = 1024
DOUBT = (
    1e-3  # mixed into held-out probabilities, so that one confident mistake cannot swamp the rest
)

_TRACES: dict = {}


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to train on a table. A `Search` chooses `weight_decay` and `n_steps` if None.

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
        n_bins: quantile bins of each column, whose ramps are features too; 0 for none.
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
    n_bins: int = 0

    def batch(self, rows: int) -> int | None:
        if self.batch_size == "auto":
            return 512 if rows > 2048 else None
        return None if self.batch_size is None else checks.count("batch_size", self.batch_size)

    def traced_once(self) -> contextlib.AbstractContextManager:
        """Within this the many short runs of a fit share their traces. JAX's activations and our
        optimiser never change, so theirs serve every fit."""
        known = self.activation is jnp.tanh or id(self.activation) in map(id, vars(jax.nn).values())
        fixed = known and self.optimizer in (ADAM, None)
        return unchanging(_TRACES if fixed else {})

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


class Shifted(eqx.Module):
    """A loss of the network's output plus an intercept, which no penalty touches."""

    intercept: Any
    loss: Callable[[Array, Array], Array] = eqx.field(static=True)

    def __call__(self, output: Array, y: Array) -> Array:
        return self.loss(output + self.intercept, y)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Standardised rows. For classes, `y` is 0 or 1 if there are two, and one-hot otherwise."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    classes: bool
    intercept: Any = 0.0
    fitted_bins: dict[int, Bins | None] = dataclasses.field(default_factory=dict)

    def take(self, rows: np.ndarray) -> "Table":
        return dataclasses.replace(self, x=self.x[rows], y=self.y[rows], weight=self.weight[rows])

    def base_rate(self) -> np.ndarray:
        """The intercept at which a network of 0 predicts each class's frequency."""
        rates = np.average(self.y, axis=0, weights=self.weight).clip(1e-9, 1 - 1e-9)
        return np.log(rates / (1 - rates) if self.y.ndim == 1 else rates)

    def bins(self, plan: Plan) -> Bins | None:
        if (count := checks.count("n_bins", plan.n_bins, least=0)) not in self.fitted_bins:
            self.fitted_bins[count] = fit_bins(self.x, count) if count else None
        return self.fitted_bins[count]

    def neuron(self, plan: Plan) -> DenseNeuron | BinnedNeuron:
        dense = DenseNeuron(plan.activation, self.y.shape[1] if self.y.ndim > 1 else None)
        return dense if (bins := self.bins(plan)) is None else BinnedNeuron(bins, dense)

    @functools.cached_property
    def _padded(self) -> tuple[Array, Array]:
        """With weightless rows, to a length that recurs."""
        return jax.device_put(
            (_pad(self.x, rounded(len(self.x))), _pad(self.y, rounded(len(self.x))))
        )

    def risk(self, plan: Plan, weight: np.ndarray | None = None) -> Risk:
        """Log loss or squared loss."""
        x, y = self._padded
        weight = _pad(self.weight if weight is None else weight, len(x))
        loss = optax.squared_error
        if self.classes:
            many = y.ndim > 1
            log_loss = optax.softmax_cross_entropy if many else optax.sigmoid_binary_cross_entropy
            loss = Shifted(np.full(y.shape[1:], self.intercept, np.float32), log_loss)
        return Risk(
            x, y, self.neuron(plan), loss, sample_weight=weight, batch_size=plan.batch(len(x))
        )

    def loss(self, outputs: np.ndarray) -> float:
        """The mean loss of outputs that include the intercept; infinite if any is NaN."""
        losses = np.square(outputs - self.y)
        if self.classes:
            chances = probabilities(np.nan_to_num(outputs))
            y = self.y if self.y.ndim > 1 else np.column_stack([1 - self.y, self.y])
            losses = -y * np.log(DOUBT / y.shape[1] + (1 - DOUBT) * chances)
        mean = np.average(losses.reshape(len(losses), -1).sum(axis=1), weights=self.weight)
        return float(mean) if np.isfinite(outputs).all() else np.inf

    def start(self, plan: Plan, seed: int) -> State:
        """Normal particles, with w scaled so that w·x is of order 1, and 0 on any bins."""
        size, features = checks.count("n_particles", plan.n_particles), self.x.shape[1]
        plain = self.neuron(dataclasses.replace(plan, n_bins=0)).size(features)
        particles = np.zeros((size, self.neuron(plan).size(features)), np.float32)
        particles[:, :plain] = np.random.default_rng(seed).normal(size=(size, plain))
        particles[:, plain - features :] /= math.sqrt(features)
        return init(jax.random.key(seed), particles, optimizer=plan.optimizer)


def probabilities(logits: np.ndarray) -> np.ndarray:
    """A column for each class; one logit a row stands for two."""
    logits = logits if logits.ndim > 1 else np.column_stack([np.zeros_like(logits), logits])
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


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


def scaling(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`moments` of columns that may hold NaN, or be mostly one value.

    The spread of the latter is widened to what it would be if half the rows differed. Otherwise
    a rare indicator would be blown up, and its few rows learned by heart.
    """
    mean, spread = np.zeros((2, values.shape[1]))
    for j, column in enumerate(values.T):
        known = ~np.isnan(column)
        if known.any():
            column, own = column[known], weight[known]
            mean[j], spread[j] = moments(column, own)
            middle = np.quantile(column, 0.5, weights=own, method="inverted_cdf")
            if 0 < (differing := np.average(column != middle, weights=own)) < 0.5:
                spread[j] /= 2 * math.sqrt(differing * (1 - differing))
    return mean, spread


def standardise(values: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """In float32, but only after scaling. A constant column says nothing, and is 0, as is NaN."""
    scaled = ((values - mean) / np.where(spread > 0, spread, np.inf)).astype(np.float32)
    return np.where(np.isnan(scaled), 0, scaled)


def outputs(state: State, x: np.ndarray, neuron: Neuron) -> np.ndarray:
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
    return np.pad(
        np.asarray(array, np.float32), [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    )
