"""Figures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from proxjax._internal import checks
from proxjax.diagnostics.density import density as estimate_density
from proxjax.hyper import Hyper
from proxjax.networks.neurons import Neuron, tanh_neuron
from proxjax.networks.predict import predict
from proxjax.state import State
from proxjax.trajectory import History

__all__ = ["cloud", "decision_boundary", "density", "fitted_curve", "heat_map", "risk"]

Runs = History | Sequence[History]
STYLES = ("-", "--", ":", "-.")


def risk(histories: Runs | Mapping[Any, Runs], ax: Axes | None = None) -> Axes:
    """Risk against step: the median over runs or lanes, in a band from the least to the greatest.

    A dict of labelled groups gives a curve for each. If the record is a dict, such as weighted and
    unweighted test risk, it draws each entry instead. Runs may differ in length: each counts for
    as long as it lasted.
    """
    groups = histories if isinstance(histories, Mapping) else {"": histories}
    ax, drawn = _axes(ax), set()
    for label, group in groups.items():
        runs = [group] if isinstance(group, History) else list(group)
        if not all(isinstance(run, History) for run in runs):
            raise TypeError("histories must be histories; for a study, pass its `history`")
        curves = [
            run.record if isinstance(run.record, dict) else {"risk": run.risk} for run in runs
        ]
        names, colour = sorted(curves[0], reverse=True), None
        for index, name in enumerate(names):
            if np.shape(curves[0][name]) != runs[0].step.shape:
                raise ValueError(f"record[{name!r}] must be one number a step, to be drawn")
            parts = [str(label)] * (label != "") + [name] * (len(names) > 1 or label == "")
            style = {"label": ": ".join(parts), "linestyle": STYLES[index % len(STYLES)]}
            line = _band(ax, runs, [c[name] for c in curves], color=colour, **style)
            colour = line.get_color() if len(groups) > 1 else None
        drawn.update(names)
    ylabel = drawn.pop() if len(drawn) == 1 else "recorded value"
    ax.set(xlabel="step", ylabel=ylabel, yscale="log" if ax.dataLim.y0 > 0 else "linear")
    ax.legend()
    return ax


def _band(ax: Axes, runs: list[History], curves: list[Any], **style: Any) -> Any:
    def lanes(arrays: list[Any]) -> list[np.ndarray]:
        return [lane for a in arrays for lane in np.reshape(np.asarray(a), (-1, a.shape[-1]))]

    rows = list(zip(lanes([run.step for run in runs]), lanes(curves), strict=True))
    steps = np.unique(np.concatenate([own[np.isfinite(values)] for own, values in rows]))
    values = np.ma.masked_invalid([_resampled(steps, *row) for row in rows])
    (line,) = ax.plot(steps, np.ma.median(values, axis=0), **style)
    band = values.min(axis=0), values.max(axis=0)
    ax.fill_between(steps, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def density(state: State, ax: Axes | None = None) -> Axes:
    """The density of a cloud in one dimension, as a curve, or in two, as filled contours."""
    particles = np.asarray(state.particles)
    if particles.shape[1:] not in ((1,), (2,)):
        raise ValueError(f"state must be one cloud in 1 or 2 dimensions, got {particles.shape}")
    ax, spans = _axes(ax), [_span(column, margin=0.15) for column in particles.T]
    for k, walls in enumerate(np.transpose(state.domain.walls(state.particles)[:2])):
        ends = np.where(np.isfinite(walls), walls, spans[k][[0, -1]])
        spans[k] = np.linspace(ends[0], ends[1], len(spans[k]))
    if state.domain.on_sphere(len(spans)).any():
        angles = np.linspace(-np.pi, np.pi, 400)
        ax.plot(angles, estimate_density(state, np.column_stack([np.cos(angles), np.sin(angles)])))
        ax.set(xlabel="angle", ylabel="density")
    elif len(spans) == 1:
        ax.plot(spans[0], estimate_density(state, spans[0]), label="estimate")
        ax.set(xlabel=r"$\theta$", ylabel="density")
    else:
        plane = np.stack(np.meshgrid(*spans), axis=-1)
        values = estimate_density(state, plane.reshape(-1, 2)).reshape(plane.shape[:2])
        ax.figure.colorbar(ax.contourf(*spans, values, 12), ax=ax, label="density")
        ax.set(xlabel=r"$\theta_0$", ylabel=r"$\theta_1$")
    return ax


def decision_boundary(
    state: State, x: ArrayLike, y: ArrayLike, neuron: Neuron = tanh_neuron, ax: Axes | None = None
) -> Axes:
    """The classes predicted over a plane of two features, under the labelled rows."""
    points, labels, ax = _columns(x, 2), np.asarray(y), _axes(ax)
    labels = (
        labels.argmax(axis=1) if labels.ndim == 2 else np.unique(labels, return_inverse=True)[1]
    )
    plane = np.meshgrid(*(_span(column) for column in points.T))
    f = np.asarray(predict(state, np.stack(plane, axis=-1).reshape(-1, 2), neuron))
    f = f.reshape(len(f), -1)
    scores = np.hstack([-f, f]) if f.shape[1] == 1 else f
    for k in range(scores.shape[1]):
        lead = (scores[:, k] - np.delete(scores, k, axis=1).max(axis=1)).reshape(plane[0].shape)
        ax.contourf(*plane, lead, [0, np.inf], colors=f"C{k}", alpha=0.15)
        ax.contour(*plane, lead, [0], colors="black", linewidths=1)
        rows = points[labels == k]
        ax.scatter(rows[:, 0], rows[:, 1], s=5, color=f"C{k}", linewidths=0)
    ax.set(xlabel="$x_1$", ylabel="$x_2$")
    return ax


def fitted_curve(
    state: State, x: ArrayLike, y: ArrayLike, neuron: Neuron = tanh_neuron, ax: Axes | None = None
) -> Axes:
    """Both estimates along one feature, over the rows."""
    points, ax = _columns(x, 1), _axes(ax)
    line = _span(points)[:, None]
    ax.plot(points, np.asarray(y), ".", color="0.7", label="data")
    ax.plot(line, predict(state, line, neuron), label="weighted")
    ax.plot(line, predict(state, line, neuron, weighted=False), "--", label="unweighted")
    ax.set(xlabel="$x$", ylabel="$y$")
    ax.legend()
    return ax


def cloud(state: State, columns: tuple[int, int] = (-2, -1), ax: Axes | None = None) -> Axes:
    """Two coordinates of the particles, each with an area in proportion to its weight."""
    particles, weights, ax = np.asarray(state.particles), np.asarray(state.weights), _axes(ax)
    first, second = (column % particles.shape[1] for column in columns)
    area = min(25 / weights.mean(), 500 / weights.max()) * weights
    ax.scatter(particles[:, first], particles[:, second], s=area, alpha=0.5, linewidths=0)
    ax.set(xlabel=rf"$\theta_{{{first}}}$", ylabel=rf"$\theta_{{{second}}}$")
    return ax


def heat_map(
    hyper: Hyper,
    values: ArrayLike,
    x: str = "beta",
    y: str = "step_size",
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """One value for each lane of a sweep, over two of its hyperparameters.

    Lanes that fall in one cell are averaged.
    """
    lanes, ax, settings = np.asarray(values, float), _axes(ax), vars(hyper) | hyper.extra
    (columns, column), (rows, row) = (
        np.unique(np.broadcast_to(settings[name], lanes.shape), return_inverse=True)
        for name in (x, y)
    )
    sums, counts = np.zeros((2, len(rows), len(columns)))
    np.add.at(sums, (row, column), lanes)
    np.add.at(counts, (row, column), 1)
    cells = np.ma.masked_invalid(sums / np.where(counts, counts, np.nan))
    image = ax.imshow(cells, origin="lower", aspect="auto")
    middle = (cells.min() + cells.max()) / 2
    for (i, j), value in np.ma.ndenumerate(cells):
        colour = "white" if value < middle else "black"
        ax.text(j, i, f"{value:.3g}", ha="center", va="center", color=colour)
    ax.set_xticks(range(len(columns)), [f"{value:.3g}" for value in columns])
    ax.set_yticks(range(len(rows)), [f"{value:.3g}" for value in rows])
    ax.set(xlabel=x, ylabel=y)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(5, 3.8), layout="constrained")[1] if ax is None else ax


def _resampled(steps: np.ndarray, own_steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    known = np.isfinite(values)
    if not known.any():
        return np.full(len(steps), np.nan)
    return np.interp(steps, own_steps[known], values[known], np.nan, np.nan)


def _columns(x: Any, count: int) -> np.ndarray:
    points = np.asarray(checks.numbers("x", x), float).reshape(len(x), -1)
    if points.shape[1] != count:
        raise ValueError(f"x must have {count} column(s) for this figure, got {points.shape[1]}")
    return points


def _span(values: np.ndarray, margin: float = 0.03) -> np.ndarray:
    margin *= np.ptp(values) or 1
    return np.linspace(values.min() - margin, values.max() + margin, 200)
