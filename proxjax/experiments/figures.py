"""The figures that `--out` leaves."""

import itertools
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

from proxjax import plot
from proxjax.experiments.folder import checkpoint
from proxjax.experiments.runner import Result
from proxjax.training.schema import load


def save(results: list[Result], folder: Path) -> None:
    """Risk over all the runs; the rest from the first seed and the first β."""
    _, state, _, job, split = results[0]
    # The folder may hold more repeats than this command asked for.
    paths = (checkpoint(folder, repeat) for repeat in itertools.count())
    histories = [load(path, state)[1] for path in itertools.takewhile(Path.exists, paths)]
    axes = {"risk": plot.risk(histories)}
    axes["risk"].set_ylabel("test risk")
    if state.step.ndim:
        state = jax.tree.map(lambda leaf: leaf[0], state)
        means = np.mean([[s["weighted"] for s in result.scores] for result in results], axis=0)
        label = "test accuracy" if split.classes else "test mean squared error"
        axes["sweep"] = plot.heat_map(getattr(job.hyper, "peak", job.hyper), means, label=label)
    axes["cloud"] = plot.cloud(state)
    if split.classes and split.x.shape[1] == 2:
        axes["boundary"] = plot.decision_boundary(state, job.x_test, split.y_test, job.neuron)
    if not split.classes and split.x.shape[1] == 1:
        axes["curve"] = plot.fitted_curve(state, job.x_test, split.y_test, job.neuron)
    for name, ax in axes.items():
        figure: Any = ax.figure
        figure.savefig(folder / f"{name}.png", dpi=150)
        plt.close(figure)
