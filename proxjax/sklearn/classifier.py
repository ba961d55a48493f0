"""The classifier."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from proxjax._internal import limits
from proxjax.sklearn.base import Estimator, Part
from proxjax.sklearn.linear import linear_part
from proxjax.tabular import table as tabular
from proxjax.tabular.table import Plan, Table
from proxjax.tabular.tuning import Search

MAX_CLASSES = 1000
CALIBRATIONS = 5


class ProxLearnClassifier(ClassifierMixin, Estimator):
    __doc__ = f"A mean-field network for two or more classes, by log loss.\n{Estimator.__doc__}"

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
        limits.require_memory(
            {"y has too many classes for its rows": 24 * len(y) * len(self.classes_)}, on_host=True
        )
        return tabular.encode(np.searchsorted(self.classes_, y), len(self.classes_))

    def _blend(self, search: Search, chosen: list[tuple[Plan, float]]) -> list[Part]:
        parts, plan = super()._blend(search, chosen), chosen[0][0]
        share, particles, offset = linear_part(search, plan.activation, plan.n_particles)
        if not share:
            return parts
        self.intercept_ = self.intercept_ + share * offset
        linear = particles, np.full(len(particles), share / len(particles))
        return [linear] + [(cloud, (1 - share) * weights) for cloud, weights in parts]

    def _calibrate(self, table: Table) -> None:
        """Free the intercept: on the training rows, each class is then predicted at its rate."""
        logits = self._on_scaled(table.x) - self.intercept_
        for _ in range(CALIBRATIONS):
            chances = tabular.probabilities(logits + self.intercept_)
            predicted = dataclasses.replace(table, y=chances if table.y.ndim > 1 else chances[:, 1])
            self.intercept_ = self.intercept_ + table.base_rate() - predicted.base_rate()

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """One column for each of `classes_`."""
        return tabular.probabilities(self._network(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]
