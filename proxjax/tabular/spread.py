"""How far a regression's errors reach, from its held-out rows."""

from typing import NamedTuple

import numpy as np

NORMAL_90 = 1.645  # deviations that cover 90% of a Gaussian
# A little under 90%, since the folds' networks saw fewer rows than the final one, and err more.
COVERED = 0.89
ROWS_PER_LEVEL, MAX_LEVELS = 150, 8


class Spread(NamedTuple):
    """A deviation at each of some levels of the prediction, with a column for each target."""

    levels: np.ndarray
    deviations: np.ndarray

    def at(self, predictions: np.ndarray) -> np.ndarray:
        columns = zip(
            predictions.reshape(len(predictions), -1).T,
            self.levels.T,
            self.deviations.T,
            strict=True,
        )
        return np.column_stack([np.interp(*column) for column in columns]).reshape(
            predictions.shape
        )


def fit_spread(predictions: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Spread:
    """Scaled so that ±1.645 deviations cover about 90% of the errors, whatever their law."""
    predictions, y = (a.reshape(len(y), -1) for a in (predictions, y))
    errors, count = np.abs(y - predictions), np.clip(len(y) // ROWS_PER_LEVEL, 1, MAX_LEVELS)
    groups = np.array_split(np.argsort(predictions, axis=0), count)
    levels, sizes = (
        np.stack([np.take_along_axis(values, rows, axis=0).mean(axis=0) for rows in groups])
        for values in (predictions, errors)
    )
    shape = Spread(levels, sizes + 0.1 * errors.mean(axis=0) + 1e-12)
    scores = errors / shape.at(predictions)
    reach = np.quantile(scores, COVERED, axis=0, weights=weight, method="inverted_cdf")
    return Spread(levels, shape.deviations * reach / NORMAL_90)
