"""Logistic regression as a cloud, for a network to be blended with.

Weight decay on a network acts as a lasso: it leaves a weak signal out altogether, or else lets the
noise in with it. With a handful of positives a ridge does better, so it gets a share.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from proxjax.tabular.tuning import Search

EVIDENCE = 3  # nats by which the network must do better, to have the whole blend
SMALL_INPUT = 0.05  # at which a smooth activation is nearly linear
MAX_ROWS = 4096  # past this the network has data enough


def linear_part(search: Search, activation: Callable, size: int) -> tuple[float, Any, Any]:
    """Its share, its particles, and its intercept less the table's. The share may be 0."""
    table = search.table
    labels = table.y.argmax(axis=1) if table.y.ndim > 1 else table.y.astype(int)
    if not search.blend or len(labels) > MAX_ROWS or np.bincount(labels, minlength=2).min() < 3:
        return 0.0, None, None
    shrink, gain = _linear_range(activation)
    if len(np.unique(labels)) < table.y[0].size or abs(gain) < 0.1:
        return 0.0, None, None

    def fit(rows: Any) -> tuple[np.ndarray, np.ndarray]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            weight = table.weight[rows] / table.weight.mean()
            model = LogisticRegression().fit(table.x[rows], labels[rows], weight)
        return model.coef_, model.intercept_

    everything, parts = np.arange(len(labels)), []
    for held in search.folds:
        slopes, intercept = fit(np.setdiff1d(everything, held))
        parts.append((table.x[held] @ slopes.T + intercept).reshape(table.y[held].shape))
    rows, network = search.held_out_outputs()
    shares = np.linspace(0, 1, 9)
    losses = [rows.loss(share * np.concatenate(parts) + (1 - share) * network) for share in shares]
    nats = search.nats(np.array(losses)) - EVIDENCE * shares
    share = round(np.average(shares, weights=np.exp(nats.min() - nats)) * 8) / 8
    slopes, intercept = fit(everything)
    offset = intercept.reshape(np.shape(table.intercept)) - table.intercept
    return share, _as_cloud(slopes, shrink, gain, size), offset


def _linear_range(activation: Callable) -> tuple[float, float]:
    """δ and c with σ(δz) - σ(-δz) ≈ cδz. For ReLU and its smooth kin that holds at δ = 1."""
    z = np.array([1, 3, SMALL_INPUT], np.float32)
    gains = (np.asarray(activation(z)) - np.asarray(activation(-z))) / z
    return (1.0, gains[0]) if np.allclose(gains, gains[0], 1e-4) else (SMALL_INPUT, gains[2])


def _as_cloud(slopes: np.ndarray, shrink: float, gain: float, size: int) -> np.ndarray:
    """Two neurons an output, repeated so that none is much heavier than a trained one."""
    outputs = len(slopes)
    amplitudes = 2 * outputs / (gain * shrink) * np.eye(outputs)
    half = np.column_stack([amplitudes, np.zeros(outputs), shrink * slopes])
    return np.tile(np.vstack([half, -half]), (max(size // (2 * outputs), 1), 1)).astype(np.float32)
