"""How time grows with rows and particles, and the peak memory of the largest jobs."""

import functools
import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import proxjax as pj
from benchmarks.measure import jitted, print_table, race, seconds

SOLVED = pj.Hyper(1e3, 0.1, epsilon=10)  # a kernel that spans the cloud
COLD, DENSE = pj.Hyper(1e5, 1e-4), pj.Hyper(1, 0.05)
FIGURE = "docs/figures/scaling.png"


def table(rows: int, features: int, outputs: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, features), np.float32)
    return x, np.sin(x[:, :outputs] if outputs else x[:, 0])


def problem(
    size: int, rows: int, features: int = 30, outputs: int | None = None, **options: Any
) -> tuple[pj.State, pj.Risk]:
    neuron = pj.DenseNeuron(outputs=outputs)
    particles = np.random.default_rng(1).normal(size=(size, neuron.size(features)))
    state = pj.init(jax.random.key(0), particles / np.sqrt(features))
    return state, pj.Risk(*table(rows, features, outputs), neuron, **options)


def step_time(job: tuple, hyper: pj.Hyper, step_fn: Any = pj.step, skipped: bool = True) -> float:
    (state, info), energy = step_fn(*job, hyper), job[1]  # sets the anchor
    assert info.converged
    assert info.skipped == skipped
    steps = int(np.clip(0.2 / seconds(lambda: step_fn(state, energy, hyper)), 1, 200))
    run = jitted(pj.run, state, energy, hyper, steps, step_fn=step_fn, every=steps)
    return race(run, rounds=3)[0] / steps


def flow(size: int, dimension: int) -> tuple[pj.State, pj.Potential]:
    particles = np.random.default_rng(0).standard_normal((size, dimension), np.float32)
    return pj.init(jax.random.key(0), particles), pj.Potential(lambda u: u @ u / 2)


def plot_times() -> Iterator[list[Any]]:
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    rows, sizes = [400, 4000, 40_000, 400_000], [1000, 10_000, 100_000, 1_000_000]

    def dense(dimension: int) -> Callable[[int], float]:
        return lambda size: step_time(flow(size, dimension), DENSE, skipped=False)

    def solved(size: int) -> float:
        return step_time(problem(size, 400), SOLVED, pj.paper_step, skipped=False)

    for ax, counts, label, measure in [
        (axes[0], rows, "all rows", lambda n: step_time(problem(1000, n), COLD)),
        (
            axes[0],
            rows,
            "batches of 256",
            lambda n: step_time(problem(1000, n, batch_size=256), COLD),
        ),
        (
            axes[1],
            sizes[:3],
            "a network on 400 rows",
            lambda size: step_time(problem(size, 400), COLD),
        ),
        *((axes[1], sizes, f"a dense flow, p = {p}", dense(p)) for p in (1, 2, 3)),
        (axes[1], [1000, 3000, 10_000, 30_000], "paper_step, solving", solved),
    ]:
        times = [1e3 * measure(count) for count in counts]
        ax.loglog(counts, times, "o-", label=label)
        ax.legend()
        yield [label, "; ".join(f"{n:,}: {t:.3g}" for n, t in zip(counts, times, strict=True))]
    axes[0].set(xlabel="rows (1,000 particles)", ylabel="ms a step")
    axes[1].set(xlabel="particles")
    figure.savefig(FIGURE, dpi=110)


def many_particles() -> None:
    info = pj.paper_step(*problem(50_000, 400), SOLVED)[1]
    assert info.converged
    assert not info.skipped


def large_flow() -> None:
    history = pj.run(*flow(1_000_000, 2), DENSE, 10)[1]
    assert history.converged.all()
    assert not history.skipped.any()


def many_rows() -> None:
    state, risk = problem(1000, 1_000_000)
    state, info = pj.step(state, risk, SOLVED)
    assert info.converged
    assert np.isfinite(pj.predict(state, risk.data.x)).all()


def long_gradient() -> None:
    state, risk = problem(1000, 399)

    def final_risk(step_size: float) -> jax.Array:
        return pj.run(state, risk, pj.Hyper(1e5, step_size), 10_000)[1].risk[-1]

    assert np.isfinite(jax.grad(final_risk)(0.01))


def long_run(steps: int) -> None:
    assert pj.train(*problem(16, 32, 2), SOLVED, steps)[0].step == steps


def long_table() -> None:
    from proxjax.sklearn import ProxLearnRegressor

    x, y = table(200_000, 50)
    assert ProxLearnRegressor(random_state=0).fit(x, y).score(x, y) > 0.9


def footprint(job: Callable[[], None]) -> list[str]:
    elapsed = seconds(job)
    return [f"{elapsed:.1f}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}"]


def in_fresh_processes(jobs: dict[str, Callable[[], None]]) -> None:
    # A server forks them, since on Linux a spawned process starts with its parent's peak.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = ([label, *pool.submit(footprint, job).result()] for label, job in jobs.items())
        print_table(["in a fresh process", "seconds, compiling included", "peak host GB"], rows)


def main() -> None:
    print_table(["a step with", "size: ms"], plot_times())
    jobs = {
        "1,000,000 particles in two dimensions, ten steps": large_flow,
        "50,000 particles, one `paper_step` with a full solve": many_particles,
        "1,000 particles on 1,000,000 × 30, one step and `predict`": many_rows,
        "`jax.grad` through 10,000 steps at WDBC's size": long_gradient,
        "`train`, 1,000,000 steps of 16 particles": functools.partial(long_run, 10**6),
        "`ProxLearnRegressor().fit` on 200,000 × 50": long_table,
    }
    in_fresh_processes(jobs)
