"""scikit-learn estimators that need no tuning."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from proxjax._internal import checks
from proxjax.networks.neurons import DenseNeuron
from proxjax.state import State, init
from proxjax.tabular import table as tabular
from proxjax.tabular import tuning
from proxjax.tabular.table import Plan, Table
from proxjax.training.train import train

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh}
OPTIMIZERS = {"adam": tabular.ADAM}
HISTORY_ENTRIES = 50
MAX_CLASSES = 1000


class _ProxLearn(BaseEstimator):
    """
    Args:
        n_particles: neurons in the cloud.
        activation: "relu", "tanh" or an elementwise JAX function.
        weight_decay: the penalty; None chooses it by cross-validation.
        n_steps: the run's length; None chooses it on held-out rows.
        step_size: the peak of a warm-up and cosine schedule.
        beta: the inverse temperature.
        epsilon: the proximal update's regularisation, as in `Hyper`.
        noise_scale: factor on the noise.
        batch_size: rows a step; "auto" is 512 on tables of over 2,048 rows, and None is all.
        optimizer: "adam", None for the plain drift, or an optax transformation as in `init`.
        n_folds: of the cross-validation.
        standardize: whether to scale the features to mean 0 and variance 1.
        warm_start: whether `fit` goes on from the fitted cloud, with its scaling and choices.
        random_state: seeds the folds, the start and the noise.

    Attributes:
        cloud_, neuron_: the fitted `State` and its neuron, which act on standardised data.
        particles_, weights_: the cloud as NumPy arrays.
        history_: the last run's `History`.
        weight_decay_, n_steps_: the values used.
        mean_, scale_: each feature's mean and spread.
    """

    particles_: np.ndarray
    weights_: np.ndarray
    n_iter_: int
    _activation: Any

    def __init__(
        self,
        *,
        n_particles: int = Plan.n_particles,
        activation: Any = "relu",
        weight_decay: float | None = None,
        n_steps: int | None = None,
        step_size: float = Plan.step_size,
        beta: float = Plan.beta,
        epsilon: float | None = None,
        noise_scale: float = Plan.noise_scale,
        batch_size: int | str | None = Plan.batch_size,
        optimizer: Any = "adam",
        n_folds: int = Plan.n_folds,
        standardize: bool = True,
        warm_start: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_particles = n_particles
        self.activation = activation
        self.weight_decay = weight_decay
        self.n_steps = n_steps
        self.step_size = step_size
        self.beta = beta
        self.epsilon = epsilon
        self.noise_scale = noise_scale
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.n_folds = n_folds
        self.standardize = standardize
        self.warm_start = warm_start
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Choose what was left open, then train on all the rows."""
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight, self.warm_start and hasattr(self, "particles_"))
        except BaseException:  # leave no new scaling beside an old cloud
            self.__dict__ = before
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, warm: bool) -> None:
        classes = isinstance(self, ClassifierMixin)
        options = {"multi_output": not classes, "y_numeric": not classes, "dtype": np.float64}
        X, y = validate_data(self, X, y, reset=not warm, **options)
        weight = _sample_weight(sample_weight, len(X))
        targets = self._targets(y, weight, warm)
        if not weight.all():
            X, targets, weight = (part[weight > 0] for part in (X, targets, weight))
        if not warm:
            self.mean_, self.scale_ = np.zeros(X.shape[1]), np.ones(X.shape[1])
            if self.standardize:
                self.mean_, self.scale_ = tabular.moments(X, weight)
        table = Table(tabular.standardise(X, self.mean_, self.scale_), targets, weight, classes)

        seed = check_random_state(self.random_state).randint(2**31 - 1)
        plan = tuning.complete(self._plan(warm), table, seed)
        state = table.start(plan, seed)
        if warm:
            resized = state.particles.shape != self.particles_.shape
            if resized or self.activation != self._activation:
                raise ValueError("warm_start needs the same n_particles and activation as before")
            key = jax.random.fold_in(jax.random.key(seed), self.n_iter_)
            state = init(key, self.particles_, self.weights_, optimizer=plan.optimizer)
        every = math.ceil(plan.n_steps / HISTORY_ENTRIES)
        state, self.history_ = train(
            state, table.risk(plan), plan.schedule(), plan.n_steps, every=every, progress=False
        )
        # Plain values only, so that a pickle does not depend on the library's private layout.
        self.particles_, self.weights_ = np.array(state.particles), np.array(state.weights)
        self.weight_decay_, self.n_steps_ = plan.weight_decay, plan.n_steps
        self.n_iter_ = plan.n_steps + (self.n_iter_ if warm else 0)
        self._activation, self._outputs = self.activation, table.neuron(plan).outputs

    def _targets(self, y: np.ndarray, weight: np.ndarray, warm: bool) -> np.ndarray:
        raise NotImplementedError

    def _plan(self, warm: bool) -> Plan:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Plan)}
        values["activation"] = _named("activation", self.activation, ACTIVATIONS)
        values["optimizer"] = _named("optimizer", self.optimizer, OPTIMIZERS)
        for name in "weight_decay", "n_steps":
            if warm and values[name] is None:
                values[name] = getattr(self, f"{name}_")
        for name in "beta", "step_size", "epsilon", "noise_scale":
            if np.ndim(values[name]):
                raise ValueError(f"{name} must be one number, got {values[name]!r}")
        return Plan(**values)

    @property
    def cloud_(self) -> State:
        check_is_fitted(self)
        return init(jax.random.key(0), self.particles_, self.weights_)

    @property
    def neuron_(self) -> DenseNeuron:
        check_is_fitted(self)
        return DenseNeuron(_named("activation", self._activation, ACTIVATIONS), self._outputs)

    def _network(self, X: ArrayLike) -> np.ndarray:
        cloud = self.cloud_
        x = validate_data(self, X, reset=False, dtype=np.float64)
        return tabular.outputs(cloud, tabular.standardise(x, self.mean_, self.scale_), self.neuron_)


class ProxLearnClassifier(ClassifierMixin, _ProxLearn):
    __doc__ = f"A mean-field network for two or more classes, by log loss.\n{_ProxLearn.__doc__}"

    def _targets(self, y: np.ndarray, weight: np.ndarray, warm: bool) -> np.ndarray:
        check_classification_targets(y)
        if not warm:
            self.classes_ = np.unique(y)
            if len(self.classes_) > MAX_CLASSES:
                raise ValueError(
                    f"y must have at most {MAX_CLASSES:,} classes, got {len(self.classes_):,}; "
                    "for a numeric target, use ProxLearnRegressor"
                )
            if len(np.unique(y[weight > 0])) < 2:
                raise ValueError("y must have at least 2 classes with weight, got 1 class")
        elif len(unseen := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"warm_start cannot add classes, got {unseen.tolist()}")
        return tabular.encode(np.searchsorted(self.classes_, y), len(self.classes_))

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """One column for each of `classes_`."""
        logits = self._network(X)
        shares = tuning.probabilities(logits, logits.ndim == 1)
        return np.column_stack([1 - shares, shares]) if logits.ndim == 1 else shares

    def predict(self, X: ArrayLike) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class ProxLearnRegressor(RegressorMixin, _ProxLearn):
    __doc__ = (
        f"A mean-field network for one or more targets, by squared loss.\n{_ProxLearn.__doc__}"
    )

    def _targets(self, y: np.ndarray, weight: np.ndarray, warm: bool) -> np.ndarray:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        kept = weight > 0
        if not warm:
            self.target_mean_, self.target_scale_ = tabular.moments(y[kept], weight[kept])
        elif y.shape[1:] != self.target_mean_.shape:
            raise ValueError(f"warm_start needs the same targets as before, got shape {y.shape}")
        y = y.copy()
        y[~kept] = self.target_mean_
        y = tabular.standardise(y, self.target_mean_, self.target_scale_)
        return y.ravel() if y.size == len(y) else y  # one column fits exactly as a vector does

    def predict(self, X: ArrayLike) -> np.ndarray:
        outputs = self._network(X).reshape(-1, *self.target_mean_.shape)
        return outputs * self.target_scale_ + self.target_mean_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _sample_weight(values: Any, rows: int) -> np.ndarray:
    if values is None:
        return np.ones(rows)
    weight = check_array(values, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    weight = weight / (np.abs(weight).max() or 1)
    checks.weights("sample_weight", weight, rows)
    return weight


def _named(name: str, value: Any, known: dict[str, Any]) -> Any:
    if isinstance(value, str) and value not in known:
        raise ValueError(f"{name} must be one of {list(known)} or your own, got {value!r}")
    return known[value] if isinstance(value, str) else value
