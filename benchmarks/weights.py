"""Do the weights help? `step` against `langevin_step`: python -m benchmarks.weights"""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import proxjax as pj
from benchmarks.measure import machine, print_table, spread
from proxjax.experiments import EXPERIMENTS
from proxjax.tabular.table import ADAM, Plan, Table, moments, standardise

NAMES, SEEDS = ["sinusoid", "banana", "wdbc"], range(3)
DECAY, STEPS, EVERY = 1e-3, 2000, 50
DRIFTS = {"plain": (None, 0.3), "Adam": (ADAM, 0.05)}  # and step size
SETTINGS = [*itertools.product(["plain"], [1e2, 1e4], [50, 400]), ("Adam", 1e4, 400)]  # β, N
PLOTTED = ("plain", 1e4, 400)
# ε in units of h/β. None is `langevin_step`.
WIDTHS = {
    "no weights": None,
    "ε = h/β": 1,
    "10 h/β": 10,
    "10³ h/β": 1e3,
    "10⁶ h/β": 1e6,
    "10⁹ h/β": 1e9,
}
FIGURE = "docs/figures/weights.png"


def observe(test: pj.Risk, state: pj.State) -> tuple[jax.Array, jax.Array]:
    risk = test(state.particles, state.weights, jax.random.key(0))[0]
    return risk, pj.effective_sample_size(state) / len(state.weights)


def trial(name: str, setting: tuple, width: float | None, seed: int) -> tuple[Any, ...]:
    """Test risk over time, the last ESS/N, seconds, and whether every solve converged."""
    drift, beta, size = setting
    (optimizer, step_size), split = DRIFTS[drift], EXPERIMENTS[name].split(seed)
    train, test = (
        pj.Risk(standardise(x, *moments(split.x)), 2 * y - 1 if split.classes else y)
        for x, y in (split[:2], split[2:])
    )
    table = Table(split.x, split.y, np.ones(len(split.y)), split.classes > 0)
    state = table.start(Plan(n_particles=size, optimizer=optimizer), seed)  # the same noise for all
    hyper = pj.Hyper(beta, step_size, (width or 1) * step_size / beta, DECAY)
    step_fn, record = pj.step if width else pj.langevin_step, jax.tree_util.Partial(observe, test)
    began = time.perf_counter()
    _, history = pj.run(state, train, hyper, STEPS, step_fn=step_fn, every=EVERY, record=record)
    risk, share = np.asarray(history.record)
    return risk, share[-1], time.perf_counter() - began, history.converged.all()


def rows(axes: Any) -> Iterator[list[Any]]:
    for name, setting in itertools.product(NAMES, SETTINGS):
        cells, times = [], []
        # The widths take turns, so a busy machine slows all alike.
        rounds = [[trial(name, setting, w, seed) for w in WIDTHS.values()] for seed in SEEDS]
        for (label, width), *trials in zip(WIDTHS.items(), *rounds, strict=True):
            risk, share, seconds, converged = map(np.array, zip(*trials, strict=True))
            times.append(seconds.min())  # the first may have compiled
            cell = spread(risk[:, -10:].mean(axis=1))
            if width:
                cell += f" ({share.mean():.2f}, {times[-1] / times[0]:.1f}×)"
            cells.append(cell + ("" if converged.all() else " †"))
            if setting == PLOTTED:
                progress, style = np.arange(EVERY, STEPS + 1, EVERY), "-" if width else "k--"
                above, below = axes[:, NAMES.index(name)]
                above.loglog(progress, risk.mean(0), style, label=label, zorder=2 if width else 3)
                below.loglog(times[-1] * progress / STEPS, risk.mean(0), style)
                above.set(title=name, xlabel="step")
                below.set(xlabel="seconds")
        yield [name, "{}, {:g}, {}".format(*setting), *cells]


def main() -> None:
    print(f"{machine()}. Test risk (ESS/N, time against no weights); † some solve gave up.")
    figure, axes = plt.subplots(2, 3, figsize=(11, 6), sharey="col", layout="constrained")
    print_table(["data", "drift, β, N", *WIDTHS], rows(axes))
    axes[0, 0].legend()
    figure.supylabel("test risk")
    figure.savefig(FIGURE, dpi=100)


if __name__ == "__main__":
    main()
