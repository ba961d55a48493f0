"""The estimators against scikit-learn: python -m benchmarks.estimators [quality|speed] [FOLDER]

FOLDER holds the CSV files that docs/estimators.md lists. Without it, those tables are left out.
"""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, neural_network
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR

from benchmarks.measure import machine, print_table, seconds, spread
from proxjax.experiments import EXPERIMENTS
from proxjax.sklearn import ProxLearnClassifier, ProxLearnRegressor

SPLITS = range(5)
PENALTIES = [1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 2e-4]  # for the grid search that is timed
# The header's row, the target's column, and whether the target is a class.
FILES = {
    "sonar": (None, 60, True),
    "glass": (None, 9, True),
    "penguins": (0, "species", True),
    "concrete": (0, "strength", False),
    "mpg": (0, "mpg", False),
    "credit": (0, "default", True),
    "oil-spill": (None, 49, True),
    "mammography": (None, 6, True),
    "planets": (0, "method", True),
    "letterdata": (0, "letter", True),
    "usedcars": (0, "price", False),
    "diamonds": (0, "price", False),
    "whitewines": (0, "quality", False),
}
MAX_LEVELS = 255  # of a category, which is all that boosting takes


def tables(folder: Path | None) -> Iterator[tuple[str, pd.DataFrame, np.ndarray]]:
    """Targets that are floats mean regression."""
    for name, (header, target, classes) in FILES.items() if folder else ():
        frame = pd.read_csv(folder / f"{name}.csv", header=header, na_values="?")
        y = frame.pop(target).to_numpy(str if classes else float)
        text = frame.select_dtypes(exclude="number")
        frame = frame.drop(columns=text.columns[text.nunique() > MAX_LEVELS])
        yield name, frame.astype({c: "category" for c in text if c in frame}).rename(columns=str), y
    for name in "wdbc", "semeion":
        x, y = EXPERIMENTS[name].load()
        yield name, pd.DataFrame(x).rename(columns=str), y


def rivals(classes: bool, seed: int) -> list[Any]:
    """With their defaults. Those that need it get imputed, standardised and one-hot columns."""

    def encoded(model: Any) -> Any:
        numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        text = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        columns = (text, make_column_selector(dtype_include="category"))
        return make_pipeline(make_column_transformer(columns, remainder=numbers), model)

    kind = "Classifier" if classes else "Regressor"
    boosting, forest, mlp = (
        getattr(module, name + kind)(random_state=seed)
        for module, name in [
            (ensemble, "HistGradientBoosting"),
            (ensemble, "RandomForest"),
            (neural_network, "MLP"),
        ]
    )
    others = [mlp, SVC() if classes else SVR()]
    if not classes:
        others = [TransformedTargetRegressor(m, transformer=StandardScaler()) for m in others]
    return [boosting, *map(encoded, [forest, *others])]


def scores(x: Any, y: Any, seed: int) -> list[float]:
    """Accuracy or R² on a quarter of the rows; and last, how many our 90% intervals cover."""
    classes = y.dtype.kind != "f"
    stratify = y if classes and np.unique(y, return_counts=True)[1].min() > 1 else None
    x, x_test, y, y_test = train_test_split(x, y, random_state=seed, stratify=stratify)
    ours = (ProxLearnClassifier if classes else ProxLearnRegressor)(random_state=seed)
    results = [model.fit(x, y).score(x_test, y_test) for model in [ours, *rivals(classes, seed)]]
    if classes:
        return [*results, np.nan]
    prediction, deviation = ours.predict(x_test, return_std=True)
    return [*results, np.mean(np.abs(prediction - y_test) <= 1.645 * deviation)]


def quality_rows(folder: Path | None) -> Iterator[list[Any]]:
    means = []
    for name, x, y in tables(folder):
        *results, covered = np.transpose([scores(x, y, seed) for seed in SPLITS])
        means.append(mean := np.mean(results, axis=1))
        shape, score = "{} × {}".format(*x.shape), "R²" if y.dtype.kind == "f" else "accuracy"
        cells = [spread(results[0]), *(f"{value:.3f}" for value in mean[1:])]
        coverage = f"{covered.mean():.0%}" if score == "R²" else ""
        yield [name, shape, score, *cells, f"{mean[0] - mean[1]:+.3f}", coverage]
    mean = np.mean(means, axis=0)
    yield ["mean", "", "", *(f"{value:.3f}" for value in mean), f"{mean[0] - mean[1]:+.3f}", ""]


def fit_times(ours: bool, rows: int, features: int, classes: int) -> list[float]:
    """The first fit of a process, and the second. Each side may use every core."""
    x, y = datasets.make_classification(
        rows, features, n_informative=8, n_classes=classes, random_state=0
    )
    x, model = StandardScaler().fit_transform(x), ProxLearnClassifier(random_state=0)
    if not ours:
        grid = {"alpha": PENALTIES}
        model = GridSearchCV(MLPClassifier(random_state=0), grid, cv=model.n_folds, n_jobs=-1)
    return [seconds(lambda: model.fit(x, y)) for _ in range(2)]


def speed_row(rows: int, features: int, classes: int) -> list[Any]:
    def fresh(ours: bool) -> list[float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(fit_times, ours, rows, features, classes).result()

    ours, rival = np.median([[fresh(True), fresh(False)] for _ in range(3)], axis=0)
    cells = [f"{a:.1f} | {b:.1f} | {b / a:.1f}×" for a, b in zip(ours, rival, strict=True)]
    return [f"{rows} × {features}, {classes} classes", *cells]


def main(part: str = "quality", folder: str | None = None) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(machine())
    if part == "speed":
        rows = (speed_row(*size) for size in [(1000, 30, 2), (200, 10, 3), (5000, 20, 5)])
        os.environ["PYTHONWARNINGS"] = "ignore"  # the search's workers would warn at every fit
        header = ["first fit s", "GridSearchCV", "ratio", "second fit s", "GridSearchCV", "ratio"]
        print_table(["table", *header], rows)
    else:
        models = ["proxjax", "boosting", "forest", "MLP", "RBF SVM"]
        header = ["table", "size", "score", *models, "lead over boosting", "90% covers"]
        print_table(header, quality_rows(Path(folder) if folder else None))


if __name__ == "__main__":
    main(*sys.argv[1:])
