"""Steps and time to a given risk: python -m benchmarks.conic [FOLDER]

The risk is 1.1 times the least that `langevin_step` holds after 1,500 steps at any step size, or
0.3% of the targets' variance if that is more. Each method then uses its own best step size.
FOLDER holds mpg.csv and whitewines.csv; see docs/estimators.md. The step's constants were chosen
on none of these tasks.
"""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import proxjax as pj
from benchmarks.measure import jitted, machine, print_table, race
from proxjax.experiments import EXPERIMENTS
from proxjax.tabular.table import moments, standardise

SIZE, ROWS, STEPS, SEEDS = 128, 600, 1500, range(3)
BETA, DECAY = 1e5, 1e-4
PLAIN, WITH_ADAM = 0.025 * 2.0 ** np.arange(9), 0.01 * 2.5 ** np.arange(5)  # step sizes
ADAM = optax.scale_by_adam()


def tasks(folder: Path | None) -> Iterator[tuple[str, np.ndarray, np.ndarray, Any]]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, 12))
    teacher = x @ rng.normal(size=(12, 4)) / 2
    yield "teacher–student, tanh", x, np.tanh(teacher) @ [1, 1, -1, 0.5], jnp.tanh
    yield "teacher–student, ReLU", x, teacher.clip(0) @ [1, -1, 0.5, -0.5] / 2, jax.nn.relu
    bits = rng.choice([-1.0, 1], (ROWS, 20))
    yield "parity of 2 in 20", bits, bits[:, :2].prod(axis=1), jnp.tanh
    yield "parity of 4 in 12", bits[:, :12], bits[:, :4].prod(axis=1), jnp.tanh
    for name in "wdbc", "banana", "twonorm", "semeion":
        x, y = EXPERIMENTS[name].load()
        rows = rng.permutation(len(x))[:ROWS]
        yield name, standardise(x[rows], *moments(x[rows])), 2.0 * (y[rows] % 2) - 1, jnp.tanh
    for name, target in [("mpg", "mpg"), ("whitewines", "quality")] if folder else ():
        frame = pd.read_csv(folder / f"{name}.csv").select_dtypes("number").dropna()[:ROWS]
        frame = (frame - frame.mean()) / frame.std()
        yield name, frame.drop(columns=target).to_numpy(), frame[target].to_numpy(), jnp.tanh


def start(risk: pj.Risk, seed: int, optimizer: Any = None) -> pj.State:
    features = risk.data.x.shape[1]
    particles = np.random.default_rng(seed).normal(size=(SIZE, features + 2))
    particles[:, 2:] /= np.sqrt(features)
    return pj.init(jax.random.key(seed), particles, optimizer=optimizer)


def curves(risk: pj.Risk, state: pj.State, step_fn: Any, sizes: np.ndarray) -> np.ndarray:
    """The risk at each step size."""
    grid = pj.grid(beta=BETA, step_size=sizes, weight_decay=DECAY)
    return smoothed(pj.sweep(state, risk, grid, STEPS, step_fn=step_fn)[1].risk)


def smoothed(risks: Any) -> np.ndarray:
    """Averaged over five steps; infinite once diverged."""
    risks = np.nan_to_num(np.float64(risks), nan=np.inf, posinf=np.inf)
    return np.lib.stride_tricks.sliding_window_view(risks, 5, axis=1).mean(axis=2)


def goal(risk: pj.Risk, langevin: np.ndarray) -> float:
    return float(max(1.1 * np.median(langevin[:, -100:], axis=1).min(), 0.003 * risk.data.y.var()))


def steps_to(target: float, risks: np.ndarray) -> np.ndarray:
    """For each curve. A miss counts as twice the run."""
    return np.where((risks <= target).any(axis=1), (risks <= target).argmax(axis=1) + 3, 2 * STEPS)


def race_to_a_risk(risk: pj.Risk, state: pj.State, sizes: np.ndarray) -> tuple[float, float, int]:
    """Langevin's steps over `conic_step`'s: each at its best step size, and both at Langevin's.
    Then at how many step sizes only the latter diverged."""
    plain, ours = (curves(risk, state, s, sizes) for s in (pj.langevin_step, pj.conic_step))
    slow, fast = (steps_to(goal(risk, plain), c) for c in (plain, ours))
    stable, also_stable = (np.median(c[:, -100:], axis=1) < c[:, 0] for c in (plain, ours))
    return slow.min() / fast.min(), slow.min() / fast[slow.argmin()], np.sum(stable & ~also_stable)


def geometric_mean(values: Any) -> np.ndarray:
    return np.exp(np.mean(np.log(values), axis=0))


def rows(folder: Path | None) -> Iterator[list[Any]]:
    table, failures = [], 0
    for name, x, y, activation in tasks(folder):
        risk, hyper = pj.Risk(x, y, pj.DenseNeuron(activation)), pj.Hyper(BETA, 0.02)
        plain = np.array([race_to_a_risk(risk, start(risk, seed), PLAIN) for seed in SEEDS])
        adam = [race_to_a_risk(risk, start(risk, seed, ADAM), WITH_ADAM)[0] for seed in SEEDS]
        run = functools.partial(jitted, pj.run, start(risk, 0), risk, hyper, 300, every=300)
        steps = (run(step_fn=s) for s in (pj.conic_step, pj.langevin_step))
        (best, same), cost = geometric_mean(plain[:, :2]), np.divide(*race(*steps))
        table.append([best, same, cost, best / cost, geometric_mean(adam)])
        failures += (diverged := int(plain[:, 2].sum()))
        yield [name, *(f"{ratio:.1f}×" for ratio in table[-1]), diverged]
    yield ["geometric mean", *(f"{ratio:.1f}×" for ratio in geometric_mean(table)), failures]


if __name__ == "__main__":
    print(machine())
    gains = ["fewer steps", "at Langevin's h", "cost of a step", "less time", "fewer steps, Adam"]
    print_table(["task", *gains, "divergences"], rows(Path(sys.argv[1]) if sys.argv[1:] else None))
