"""The estimators against scikit-learn: python -m benchmarks.estimators [quality|speed] [FOLDER]

FOLDER holds the CSV files that docs/estimators.md lists. Without it, those tables are left out.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from benchmarks.measure import machine, print_table, race, seconds, spread
from proxjax.experiments import EXPERIMENTS
from proxjax.sklearn import ProxLearnClassifier, ProxLearnRegressor
from proxjax.tabular.tuning import PENALTIES

SPLITS = range(5)
# The header's row, and the target's column.
FILES = {
    "sonar": (None, -1),
    "glass": (None, -1),
    "penguins": (0, 0),
    "concrete": (0, -1),
    "mpg": (0, 0),
}


def tables(folder: Path | None) -> Iterator[tuple[str, Any, Any]]:
    """Targets that are floats mean regression."""
    for name, (header, target) in FILES.items() if folder else ():
        frame = pd.read_csv(folder / f"{name}.csv", header=header).dropna()
        y = frame.pop(frame.columns[target]).to_numpy()
        yield name, frame.select_dtypes("number").to_numpy(), y
    for name in "wdbc", "banana", "twonorm", "semeion":
        yield name, *EXPERIMENTS[name].load()
    yield "Friedman 1", *datasets.make_friedman1(1000, noise=1, random_state=0)
    yield "Friedman 3", *datasets.make_friedman3(1000, noise=0.1, random_state=0)
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1500, 6))
    yield "parity of 3 in 6", x, (x[:, :3] > 0).sum(axis=1) % 2
    yield "checkerboard", x[:, :2], np.floor(2 * x[:, :2]).sum(axis=1).astype(int) % 2
    yield "ripple", x[:, :3], np.cos(7 * np.hypot(*x.T[:2])) + rng.normal(0, 0.1, len(x))


def scores(x: Any, y: Any, seed: int) -> list[float]:
    """Accuracy or R², on a quarter of the rows."""
    classes = y.dtype.kind != "f"
    x, x_test, y, y_test = train_test_split(
        x, y, random_state=seed, stratify=y if classes else None
    )
    if classes:
        ours, rivals = ProxLearnClassifier, [MLPClassifier(random_state=seed), SVC()]
    else:
        ours, rivals = ProxLearnRegressor, [MLPRegressor(random_state=seed), SVR()]
        rivals = [TransformedTargetRegressor(r, transformer=StandardScaler()) for r in rivals]
    models = [ours(random_state=seed), *(make_pipeline(StandardScaler(), r) for r in rivals)]
    return [model.fit(x, y).score(x_test, y_test) for model in models]


def quality_rows(folder: Path | None) -> Iterator[list[Any]]:
    means = []
    for name, x, y in tables(folder):
        results = np.array([scores(x, y, seed) for seed in SPLITS])
        means.append(mean := results.mean(axis=0))
        shape, score = "{} × {}".format(*x.shape), "R²" if y.dtype.kind == "f" else "accuracy"
        yield [name, shape, score, *map(spread, results.T), f"{mean[0] - mean[1:].max():+.3f}"]
    yield ["mean", "", "", *(f"{mean:.3f}" for mean in np.mean(means, axis=0)), ""]


def speed_row(rows: int, features: int, classes: int) -> list[Any]:
    x, y = datasets.make_classification(
        rows, features, n_informative=8, n_classes=classes, random_state=0
    )
    x, ours = StandardScaler().fit_transform(x), ProxLearnClassifier(random_state=0)
    search = GridSearchCV(MLPClassifier(random_state=0), {"alpha": PENALTIES}, cv=ours.n_folds)
    cold = seconds(lambda: ours.fit(x, y))
    warm, rival = race(lambda: ours.fit(x, y), lambda: search.fit(x, y), rounds=1)
    times = [f"{time:.1f}" for time in (cold, warm, rival)]
    return [f"{rows} × {features}, {classes} classes", *times, f"{rival / warm:.1f}×"]


def main(part: str = "quality", folder: str | None = None) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(machine())
    if part == "speed":
        rows = (speed_row(*size) for size in [(1000, 30, 2), (200, 10, 3), (5000, 20, 5)])
        print_table(["table", "cold s", "compiled s", "GridSearchCV s", "ratio"], rows)
    else:
        header = ["table", "size", "score", "proxjax", "MLP", "RBF SVM", "lead over the better"]
        print_table(header, quality_rows(Path(folder) if folder else None))


if __name__ == "__main__":
    main(*sys.argv[1:])
