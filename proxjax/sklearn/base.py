"""What the two estimators share: their settings, and how they fit a cloud."""

import dataclasses
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_random_state, check_X_y
from sklearn.utils.validation import check_is_fitted, validate_data

from proxjax._internal import checks
from proxjax.networks.neurons import DenseNeuron, Neuron
from proxjax.sklearn.columns import Columns, numeric
from proxjax.sklearn.pickling import storable
from proxjax.state import State, init
from proxjax.tabular import table as tabular
from proxjax.tabular.bins import BinnedNeuron, Bins
from proxjax.tabular.table import Plan, Table
from proxjax.tabular.tuning import Search
from proxjax.training.train import train

Part = tuple[np.ndarray, np.ndarray]  # particles, and their weights in a blend

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh}
OPTIMIZERS = {"adam": tabular.ADAM}
HISTORY_ENTRIES = 50
FOLDS_SHARE = 0.5
N_BINS = 12
# What an estimator pickled by release 0.1.0 lacks.
ADDED_SETTINGS = {"n_bins": 0, "verbose": 0}
ADDED_RESULTS = {"_columns": None, "_bins": None, "_spread": None, "intercept_": 0.0}


class WithIntercept(eqx.Module):
    """A neuron plus a constant. The weights sum to 1, so the network gains the same."""

    neuron: Any
    intercept: Any

    def __call__(self, theta: jax.Array, x: jax.Array) -> jax.Array:
        return self.neuron(theta, x) + self.intercept


class Estimator(BaseEstimator):
    """
    Args:
        n_particles: neurons in each network that is trained.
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
        n_bins: the search also tries piecewise-linear features on so many quantile bins.
        verbose: whether to print each trial of the search.

    Attributes:
        cloud_, neuron_: the fitted `State` and its neuron, which act on standardised data.
        particles_, weights_: the cloud as NumPy arrays.
        history_: the last run's `History`.
        weight_decay_, n_steps_: the values used.
        mean_, scale_: each encoded column's mean and spread.
        intercept_: the constant in the network's output.
        cv_results_: each trial of the search, as a dict of columns.
    """

    particles_: np.ndarray
    weights_: np.ndarray
    n_iter_: int
    intercept_: Any
    _activation: Any
    _bins: Any
    _columns: Any
    _n_particles: int
    _spread: Any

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
        n_bins: int = N_BINS,
        verbose: int = 0,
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
        self.n_bins = n_bins
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Choose what was left open, then train on all the rows."""
        before = dict(vars(self))
        try:
            warm = self.warm_start and hasattr(self, "particles_")
            table, plan = self._table(X, y, sample_weight, warm), self._plan(warm)
            with plan.traced_once():
                self._fit(table, plan, warm)
        except BaseException:  # leave no new scaling beside an old cloud
            self.__dict__ = before
            raise
        return self

    def _fit(self, table: Table, plan: Plan, warm: bool) -> None:
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        search = Search(table, plan.n_folds, seed, bool(self.verbose))
        self.intercept_ = table.intercept
        if warm:
            if (self.n_particles, self.activation) != (self._n_particles, self._activation):
                raise ValueError("warm_start needs the same n_particles and activation as before")
            plan = dataclasses.replace(plan, n_bins=N_BINS)
            table.fitted_bins[N_BINS] = self._fitted_bins()
            key = jax.random.fold_in(jax.random.key(seed), self.n_iter_)
            start = init(key, self.particles_, self.weights_, optimizer=plan.optimizer)
            parts = [_part(self._train(search, plan, start), 1)]
        else:
            self.n_iter_, chosen = 0, search.choose(plan)
            parts = self._blend(search, chosen)
            bins = table.bins(chosen[-1][0])
            self._bins, self.cv_results_ = bins and tuple(bins), search.results()
        # Plain values only, so that a pickle does not depend on the library's private layout.
        self.particles_, self.weights_ = _joined(parts)
        self.n_iter_ += self.n_steps_
        self._activation, self._n_particles = self.activation, self.n_particles
        self._outputs = table.y.shape[1] if table.y.ndim > 1 else None
        self._calibrate(table)

    def _blend(self, search: Search, chosen: list[tuple[Plan, float]]) -> list[Part]:
        """Each chosen plan's network on all the rows, averaged with those of its folds."""
        parts = []
        for k in np.argsort([share for _, share in chosen]):  # the greatest share's history stays
            plan, share = chosen[k]
            folds = search.blend[k][0].clouds if search.blend else []
            state = self._train(search, plan, search.table.start(plan, search.seed))
            of_folds = FOLDS_SHARE * share if folds else 0
            parts += [_part(state, share - of_folds)]
            parts += [_part(cloud, of_folds / len(folds)) for cloud in folds]
        return parts

    def _train(self, search: Search, plan: Plan, start: State) -> State:
        search.report(plan, "training on all rows")
        job = start, search.table.risk(plan), plan.schedule(), plan.n_steps
        every = math.ceil(plan.n_steps / HISTORY_ENTRIES)
        state, self.history_ = train(*job, every=every, progress=bool(self.verbose))
        self.weight_decay_, self.n_steps_ = plan.weight_decay, plan.n_steps
        return state

    def _table(self, X: Any, y: Any, sample_weight: Any, warm: bool) -> Table:
        classes = isinstance(self, ClassifierMixin)
        options = {"multi_output": not classes, "y_numeric": not classes, "estimator": self}
        x, y = check_X_y(self._encoded(X, not warm), y, ensure_all_finite="allow-nan", **options)
        weight = _sample_weight(sample_weight, len(x))
        targets = self._targets(y, weight, warm)
        if not weight.all():
            x, targets, weight = (part[weight > 0] for part in (x, targets, weight))
        if not warm:
            self.mean_, self.scale_ = np.zeros(x.shape[1]), np.ones(x.shape[1])
            if self.standardize:
                self.mean_, self.scale_ = tabular.scaling(x, weight)
        table = Table(tabular.standardise(x, self.mean_, self.scale_), targets, weight, classes)
        return (
            dataclasses.replace(table, intercept=self.intercept_ if warm else table.base_rate())
            if classes
            else table
        )

    def _encoded(self, X: Any, reset: bool = False) -> np.ndarray:
        if not hasattr(X, "shape") or len(X.shape) != 2 or 0 in X.shape:
            check_array(X, dtype=None, ensure_all_finite=False)  # for its message
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self._columns = Columns(X)
        return numeric(X) if self._columns is None else self._columns.encode(X)

    def _calibrate(self, table: Table) -> None:
        """A last adjustment, once the cloud is fitted."""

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
        cloud = init(jax.random.key(0), self.particles_, self.weights_)
        return cloud.replace(other_neuron=np.bool_(self.neuron_ != DenseNeuron()))

    @property
    def neuron_(self) -> Neuron:
        check_is_fitted(self)
        neuron = self._neuron()
        return (
            WithIntercept(neuron, np.float32(self.intercept_))
            if np.any(self.intercept_)
            else neuron
        )

    def _fitted_bins(self) -> Bins | None:
        return self._bins and Bins(*self._bins)

    def _neuron(self) -> Neuron:
        dense = DenseNeuron(_named("activation", self._activation, ACTIVATIONS), self._outputs)
        return dense if (bins := self._fitted_bins()) is None else BinnedNeuron(bins, dense)

    def _network(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self._on_scaled(tabular.standardise(self._encoded(X), self.mean_, self.scale_))

    def _on_scaled(self, x: np.ndarray) -> np.ndarray:
        with Plan(activation=_named("activation", self._activation, ACTIVATIONS)).traced_once():
            return tabular.outputs(self.cloud_, x, self._neuron()) + self.intercept_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return storable(super().__getstate__(), ("activation", "_activation", "optimizer"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "particles_" in state:
            state = ADDED_RESULTS | {"_n_particles": len(state["particles_"])} | state
        super().__setstate__(ADDED_SETTINGS | state)


def _part(state: State, share: float) -> Part:
    return np.asarray(state.particles), share * np.asarray(state.weights)


def _joined(parts: list[Part]) -> Part:
    """A blend of networks is one cloud, in which a plain one gives the bins no weight."""
    width = max(cloud.shape[1] for cloud, _ in parts)
    clouds = [np.pad(cloud, ((0, 0), (0, width - cloud.shape[1]))) for cloud, _ in parts]
    return np.concatenate(clouds), np.concatenate([w for _, w in parts], dtype=np.float32)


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
