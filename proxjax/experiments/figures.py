"""The figures that `--out` leaves."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

from proxjax import plot
from proxjax.experiments.runner import Result


def save(results: list[Result], folder: Path) -> None:
    """Risk over all the runs; the rest from the first seed and the first β."""
    _, state, _, job, split = results[0]
    axes = {"risk": plot.risk([result.history for result in results])}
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
        figure = ax.get_figure(root=True)
        assert figure is not None
        figure.savefig(folder / f"{name}.png", dpi=150)
        plt.close(figure)
