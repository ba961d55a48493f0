"""What the weights buy: python -m benchmarks.weights [bias] [range] [size] [time] [density]

`step` meets `langevin_step` on flows whose law is known. Errors are root mean squares over seeds
and over the second half of each run, against the exact law of the Euler–Maruyama chain: the bias
of the time step is common to both, and would hide the sampling error.
"""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import proxjax as pj
from benchmarks.measure import jitted, machine, print_table, race

LINE = np.linspace(-5, 5, 2000)
QUANTITIES = ["mean", "variance", "mode mass"]
HORIZON, MAX_STEPS = 20, 2000
FIGURE = "docs/figures/weights.png"


def two_modes(u: jax.Array) -> jax.Array:
    """Gaussians of spread 0.6 at -1 and 1 along the first axis, and standard normal across it."""
    modes = jnp.log(jnp.array([0.35, 0.65])) - (u[0] - jnp.array([-1, 1])) ** 2 / 0.72
    return u[1:] @ u[1:] / 2 - jnp.logaddexp(*modes)


@functools.cache
def stationary(h: float) -> np.ndarray:
    """The chain's law along the first axis, by quadrature."""
    drifted = LINE - h * np.asarray(jax.vmap(jax.grad(two_modes))(LINE[:, None]), float)[:, 0]
    kernel = np.exp(-((drifted[:, None] - LINE) ** 2) / (4 * h))
    kernel /= kernel.sum(axis=1, keepdims=True)
    return np.linalg.solve(kernel.T - np.eye(len(LINE)) + 1, np.ones(len(LINE))).clip(0)


def summary(x: Any, weights: Any) -> jax.Array:
    mean = weights @ x
    return jnp.stack([mean, weights @ (x - mean) ** 2, weights @ (x > 0)])


def observe(state: pj.State) -> jax.Array:
    return summary(state.particles[:, 0], state.weights)


def draw(law: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.interp(rng.random(shape), np.cumsum(law) - law / 2, LINE)


@functools.partial(jax.jit, static_argnums=(0, 1))
def observed(step_fn: Any, steps: int, state: pj.State, hyper: pj.Hyper) -> jax.Array:
    job = state, pj.Potential(two_modes), hyper, steps
    return pj.run(*job, step_fn=step_fn, every=steps // 40, record=observe)[1].record


def errors(step_fn: Any, dimension: int, size: int, h: float, seeds: int) -> np.ndarray:
    """From independent draws of the stationary law."""
    steps, law, misses = min(round(HORIZON / h), MAX_STEPS), stationary(h), []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        particles = rng.normal(size=(size, dimension))
        particles[:, 0] = draw(law, (size,), rng)
        record = observed(step_fn, steps, pj.init(jax.random.key(seed), particles), pj.Hyper(1, h))
        misses.append(np.asarray(record)[20:] - np.asarray(summary(LINE, law))[None])
    return np.sqrt(np.mean(np.square(misses), axis=(0, 1)))


def both(*case: Any) -> tuple[np.ndarray, np.ndarray]:
    return errors(pj.step, *case), errors(pj.langevin_step, *case)


def spread_starts(particles: np.ndarray) -> pj.State:
    return jax.vmap(pj.init)(jax.random.split(jax.random.key(2), len(particles)), particles)


def bias_rows() -> Iterator[list[Any]]:
    """An Ornstein–Uhlenbeck flow's variance and tail, and the mass that crosses a barrier."""

    def cells(ours: np.ndarray, plain: np.ndarray, exact: float) -> list[str]:
        means = ours.mean(axis=1) / exact - 1
        spreads = (f"{100 * values.std() / exact:.1f}" for values in (ours, plain))
        return [f"{100 * means.mean():+.2f} ± {100 * stats.sem(means):.2f}", *spreads]

    def measure(state: pj.State) -> jax.Array:
        x = state.particles
        return state.weights @ jnp.stack([(x**2).mean(axis=1), (jnp.abs(x) > 2).mean(axis=1)], 1)

    steps, rng = [pj.step, pj.langevin_step], np.random.default_rng(2)
    for (dimension, size, seeds), h in itertools.product(
        [(1, 100, 64), (1, 1000, 8), (2, 100, 64), (2, 1000, 4)], [0.3, 0.1, 0.01]
    ):
        variance = 1 / (1 - h / 2)
        starts = spread_starts(np.sqrt(variance) * rng.normal(size=(seeds, size, dimension)))
        job = starts, pj.Potential(lambda u: u @ u / 2), pj.Hyper(1, h), round(100 / h)
        runs = (pj.sweep(*job, step_fn=s, every=round(1 / h), record=measure) for s in steps)
        ours, plain = (np.asarray(history.record)[:, 5:].T for _, history in runs)
        tail = cells(ours[1].T, plain[1].T, 2 * stats.norm.sf(2 / np.sqrt(variance)))[0]
        yield ["variance", dimension, size, h, *cells(ours[0].T, plain[0].T, variance), tail]

    line = np.linspace(-2.5, 2.5, 2001)
    chain = np.exp(-(((line - 0.04 * line * (line**2 - 1))[:, None] - line) ** 2) / (0.04 / 6))
    law = np.linalg.matrix_power(chain / chain.sum(axis=1, keepdims=True), 4000)[600]
    well = pj.Potential(lambda u: (u**2 - 1) ** 2)
    job = spread_starts(-np.ones((512, 300, 1))), well, pj.Hyper(6, 0.01), 4000
    ends = (pj.sweep(*job, step_fn=s, every=4000)[0] for s in steps)
    across = (np.sum(s.weights * (s.particles[..., 0] > 0), axis=1)[:, None] for s in ends)
    yield ["mass across", 1, 300, 0.01, *cells(*across, law @ (line > 0)), ""]


def range_rows() -> Iterator[list[Any]]:
    for dimension, (size, seeds) in itertools.product(
        [1, 2, 3, 4, 8], [(100, 64), (1000, 24), (4000, 8)]
    ):
        ratios = (np.divide(*both(dimension, size, h, seeds)) for h in (1e-1, 1e-2, 1e-3, 1e-4))
        yield [dimension, size, *(" / ".join(f"{r:.2f}" for r in ratio) for ratio in ratios)]


def size_rows() -> Iterator[list[Any]]:
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), layout="constrained")
    sizes = [100, 300, 1000, 4000, 16_000]
    for dimension in 1, 2:
        ours, plain = np.stack([both(dimension, size, 0.05, 16) for size in sizes], axis=1)
        for ax, name, a, b in zip(axes, QUANTITIES, ours.T, plain.T, strict=True):
            ax.loglog(sizes, a, "o-", label=f"step, p = {dimension}")
            if dimension == 1:
                ax.loglog(sizes, b, "k--", label="langevin_step")
            ax.set(xlabel="particles", title=f"error of the {name}")
        for size, gains in zip(sizes, (plain / ours) ** 2, strict=True):
            yield [dimension, f"{size:,}", *(f"{gain:.3g}×" for gain in gains)]
    axes[0].legend()
    figure.savefig(FIGURE, dpi=110)


def attraction(u: jax.Array, v: jax.Array) -> jax.Array:
    return (u - v) @ (u - v) / 2


def time_rows() -> Iterator[list[Any]]:
    """The mean of an Ornstein–Uhlenbeck flow, which is 0."""
    for dimension, size, W in itertools.product([1, 2], [300, 1000], [None, attraction]):
        energy, hyper = pj.Potential(lambda u: u @ u / 2, W), pj.Hyper(1, 0.05)
        start = pj.init(jax.random.key(0), np.random.default_rng(0).normal(size=(size, dimension)))
        steps = [pj.step, pj.langevin_step]
        runs = [functools.partial(pj.run, start, energy, hyper, step_fn=s) for s in steps]
        means = [run(4000, every=10, record=observe)[1].record[20:, 0] for run in runs]
        gain = np.mean(means[1] ** 2) / np.mean(means[0] ** 2)
        cost = np.divide(
            *race(*(jitted(pj.run, start, energy, hyper, 100, step_fn=s, every=100) for s in steps))
        )
        # In that time Langevin affords `cost` times the particles, or its root with pairs.
        at_equal_time = gain / (cost**0.5 if W else cost)
        ratios = (f"{ratio:.3g}×" for ratio in (gain, cost, at_equal_time))
        yield [dimension, size, "yes" if W else "no", *ratios]


def double_well(u: Any) -> Any:
    return (u**2 - 1) ** 2 + 0.3 * u


def density_rows() -> Iterator[list[Any]]:
    law = np.exp(-2 * double_well(LINE))
    law /= law.sum()
    for size, h in itertools.product([300, 2000], [1e-2, 1e-3, 1e-4]):
        misses = []
        for seed in range(8):
            start = pj.init(jax.random.key(seed), draw(law, (size, 1), np.random.default_rng(seed)))
            state, _ = pj.run(start, pj.Potential(double_well), pj.Hyper(2, h), 1000, every=1000)
            theirs = stats.gaussian_kde(state.particles[:, 0], weights=np.float64(state.weights))
            estimates = np.array([pj.density(state, LINE), theirs(LINE)]) * (LINE[1] - LINE[0])
            misses.append(np.abs(estimates - law).sum(axis=1))
        ours, rival = np.mean(misses, axis=0)
        yield [size, f"{h:g}", f"{ours:.3f}", f"{rival:.3f}", f"{ours / rival:.2f}"]


PARTS = {
    "bias": (
        [
            "of",
            "p",
            "N",
            "h",
            "bias, %",
            "spread, %",
            "Langevin's spread, %",
            "bias of the mass past 2, %",
        ],
        bias_rows,
    ),
    "range": (["p", "N", "h = 0.1", "0.01", "0.001", "0.0001"], range_rows),
    "size": (["p", "N", *QUANTITIES], size_rows),
    "time": (["p", "N", "interaction", "gain at equal N", "cost", "gain at equal time"], time_rows),
    "density": (["N", "h", "`density`", "`gaussian_kde`", "ratio"], density_rows),
}

if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or PARTS:
        print_table(PARTS[part][0], PARTS[part][1]())
