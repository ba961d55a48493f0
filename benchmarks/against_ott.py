"""`prox_update` against OTT-JAX's unbalanced Sinkhorn, at equal accuracy."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from ott.geometry.geometry import Geometry
from ott.geometry.pointcloud import PointCloud
from ott.problems.linear.linear_problem import LinearProblem
from ott.solvers.linear.sinkhorn import Sinkhorn

import proxjax as pj
from benchmarks.measure import compile_seconds, print_table, race

BETA, STEP_SIZE = 1.0, 0.01
HYPER = pj.Hyper(BETA, STEP_SIZE)
EPSILON = float(HYPER.epsilon)
ACCURACY = 1e-5  # in L1


def problem(size: int, dimension: int) -> list[np.ndarray]:
    """A Langevin step of a cloud with variance 1 in total, so that the weights do move."""
    rng = np.random.default_rng(0)
    old, noise = rng.normal(size=(2, size, dimension)) / np.sqrt(dimension)
    weights = rng.uniform(0.5, 1.5, size)
    new = old + np.sqrt(2 * STEP_SIZE / BETA) * noise
    return [weights / weights.sum(), old, new, np.sum(old**2, axis=1) / 2]


@functools.partial(jax.jit, static_argnums=(0, 1))
def ott(mode: str, iterations: int, weights: Any, old: Any, new: Any, potential: Any) -> jax.Array:
    """With a fixed number of iterations, which spares OTT its checks of convergence."""
    geometry = PointCloud(old, new, epsilon=2 * EPSILON)
    if mode == "stored kernel":
        geometry = Geometry(kernel_matrix=geometry.kernel_matrix, epsilon=2 * EPSILON)
    alpha = 1 / (1 + BETA * EPSILON / STEP_SIZE)
    task = LinearProblem(geometry, weights, jax.numpy.exp(-BETA * potential), tau_b=alpha)
    counts = dict.fromkeys(["min_iterations", "max_iterations", "inner_iterations"], iterations)
    out = Sinkhorn(lse_mode=mode == "log domain", **counts)(task)
    if mode == "log domain":
        received = out.marginal(0)
    else:
        u, v = out.scalings
        received = geometry.marginal_from_scalings(u, v, axis=0)
    return received / received.sum()


def tuned_ott(mode: str, arrays: list, error: Callable[[Any], float]) -> Callable[[], Any]:
    """With the fewest iterations that are accurate enough."""
    calls = (functools.partial(ott, mode, count, *arrays) for count in range(1, 30))
    return next(call for call in calls if error(call()) <= ACCURACY)


def row(size: int, dimension: int) -> list[Any]:
    with jax.enable_x64(True):
        exact = np.asarray(pj.prox_update(*problem(size, dimension), HYPER)[0])

    def error(weights: Any) -> float:
        return np.abs(np.asarray(weights) - exact).sum()

    arrays = [jax.numpy.asarray(array) for array in problem(size, dimension)]
    ours = functools.partial(pj.prox_update, *arrays, HYPER)
    compiling, (weights, _) = compile_seconds(ours), ours()
    assert error(weights) <= ACCURACY
    modes = ["log domain", "kernel", "stored kernel"]
    rivals = [tuned_ott(mode, arrays, error) for mode in modes]
    repeats = max(1, 2 * 10**7 // size**2)

    def repeated(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: [jax.block_until_ready(call()) for _ in range(repeats)]

    mine, *theirs = np.divide(race(*map(repeated, [ours, *rivals]), rounds=5), repeats)
    times = [f"{1e3 * t:.2f}" for t in (*theirs, mine)]
    ratios = [f"{min(theirs[:2]) / mine:.1f}×", f"{theirs[2] / mine:.1f}×"]
    return [size, dimension, *times, *ratios, f"{compiling:.1f}"]


def rows(sizes: Sequence[int], dimensions: Sequence[int]) -> Iterator[list[Any]]:
    return (row(size, dimension) for size in sizes for dimension in dimensions)


def main(sizes: Sequence[int] = (500, 2000, 5000), dimensions: Sequence[int] = (2, 8, 64)) -> None:
    times = ["OTT log domain ms", "OTT kernel ms", "OTT stored kernel ms", "proxjax ms"]
    ratios = ["against faster mode", "against stored kernel"]
    print_table(["N", "p", *times, *ratios, "compile s"], rows(sizes, dimensions))
