"""The regressor."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from proxjax.sklearn.base import Estimator, Part
from proxjax.tabular import table as tabular
from proxjax.tabular.spread import Spread, fit_spread
from proxjax.tabular.table import Plan
from proxjax.tabular.tuning import Search


class ProxLearnRegressor(RegressorMixin, Estimator):
    __doc__ = f"A mean-field network for one or more targets, by squared loss.\n{Estimator.__doc__}"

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

    def _blend(self, search: Search, chosen: list[tuple[Plan, float]]) -> list[Part]:
        parts, self._spread = super()._blend(search, chosen), None
        if search.folds:
            search.try_once(chosen[0][0])
            rows, outputs = search.held_out_outputs()
            self._spread = tuple(fit_spread(outputs, rows.y, rows.weight))
        return parts

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """The prediction; with `return_std`, also a deviation for each, from held-out errors.

        The prediction ± 1.645 deviations is a 90% interval, for rows like the training rows.
        """
        outputs = self._network(X).reshape(-1, *self.target_mean_.shape)
        prediction = outputs * self.target_scale_ + self.target_mean_
        if not return_std:
            return prediction
        if self._spread is None:
            raise ValueError(
                "return_std needs held-out errors: fit again, on 2 rows a fold or more"
            )
        return prediction, Spread(*self._spread).at(outputs) * self.target_scale_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
