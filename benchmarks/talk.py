"""The talk's experiments: python -m benchmarks.talk [--default] [NAME ...]

--default stops after the first table. The --paper runs keep checkpoints in runs/talk,
so the script resumes if it is stopped.
"""

import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from benchmarks.measure import machine, print_table, spread
from proxjax.experiments import EXPERIMENTS, DataError, run_experiment

SEEDS = range(5)
PAPER_SEEDS = {"wdbc": range(3), "semeion": range(1)}  # the long ones
SEMEION_STEPS = {10_000: 0.74, 100_000: 0.44}  # and the test risk in the talk's figure
# JKO-ICNN, and SWGF with RealNVP, as the talk quotes them.
PEERS = {"banana": (0.550, 0.559), "diabetes": (0.777, 0.778), "twonorm": (0.981, 0.981)}


def rivals(name: str, seed: int) -> list[float]:
    split = EXPERIMENTS[name].split(seed)
    models = [DummyClassifier(), LogisticRegression(), SVC(), MLPClassifier(random_state=seed)]
    if not split.classes:
        models = [DummyRegressor(), LinearRegression(), SVR(), MLPRegressor(random_state=seed)]
    fitted = (make_pipeline(StandardScaler(), model).fit(split.x, split.y) for model in models)
    errors = np.array([model.predict(split.x_test) - split.y_test for model in fitted])
    return np.mean(errors == 0 if split.classes else errors**2, axis=1)


def default_row(name: str) -> list[Any]:
    scores = []
    for seed in SEEDS:
        began = time.perf_counter()
        (score,) = run_experiment(EXPERIMENTS[name], seed=seed).scores
        seconds = time.perf_counter() - began
        scores.append([seconds, score["weighted"], score["unweighted"], *rivals(name, seed)])
    seconds, *columns = np.transpose(scores)
    style = ".1e" if name == "sinusoid" else ".3f"
    return [name, *(spread(column, style) for column in columns), f"{seconds.max():.0f}"]


def paper_rows(name: str) -> Iterator[list[Any]]:
    experiment = EXPERIMENTS[name]
    for steps in SEMEION_STEPS if name == "semeion" else [experiment.paper.n_steps]:
        runs = [
            run_experiment(
                experiment, experiment.paper, seed=seed, steps=steps,
                checkpoint=f"runs/talk/{name}-{steps}-{seed}.npz",
            ).scores
            for seed in PAPER_SEEDS.get(name, SEEDS)
        ]  # fmt: skip
        for lane in zip(*runs, strict=True):
            beta, keys = lane[0]["beta"], ("weighted", "unweighted", "weighted_risk")
            ours = [spread([score[key] for score in lane]) for key in keys]
            talk = experiment.published.get(beta) or [f"risk {SEMEION_STEPS[steps]}"]
            theirs = (", ".join(map(str, figures)) for figures in (talk, PEERS.get(name, ())))
            yield [name, beta, f"{steps:,}", len(lane), *ours, *theirs]


def available(name: str) -> bool:
    try:
        return bool(EXPERIMENTS[name].load())
    except DataError as error:
        print(f"Leaving out {name}: {error}", file=sys.stderr)
        return False


def main(names: list[str], paper: bool) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    names = list(filter(available, names))
    print(machine())
    models = ["majority class or mean", "logistic or linear", "RBF SVM", "MLP"]
    print_table(["data", "weighted", "unweighted", *models, "slowest s"], map(default_row, names))
    if not paper:
        return
    ours, theirs = ["weighted", "unweighted", "test risk"], ["the talk", "JKO-ICNN, SWGF"]
    rows = (row for name in names if EXPERIMENTS[name].paper for row in paper_rows(name))
    print_table(["data", "β", "steps", "seeds", *ours, *theirs], rows)


if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word != "--default"]
    main(words or list(EXPERIMENTS), paper="--default" not in sys.argv)
