"""The speed tables: python -m benchmarks.speed [paper] [prox] [interfaces] [scaling]"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import proxjax as pj
from benchmarks import against_ott, literal, scaling
from benchmarks.literal import talk_job
from benchmarks.measure import compile_seconds, gemm_rate, laps, machine, print_table, race
from proxjax.experiments.recipes import Job
from proxjax.state import Anchor

SETTLE = 1000  # steps taken before timing: what the rest of a long run is like


def settled(job: Job) -> Job:
    return job._replace(state=stepper(job, SETTLE)()[0])


def stepper(job: Job, steps: int, **changes: Any) -> Callable[[], Any]:
    job = job._replace(**changes)
    return lambda: pj.run(job.state, job.energy, job.hyper, steps, step_fn=job.step_fn, every=steps)


def always_solving(state: pj.State, *args: Any) -> tuple[pj.State, pj.StepInfo]:
    """`paper_step` with nothing known of the cloud's spacing, and no look at it."""
    blind = Anchor(state.particles, jnp.zeros_like(state._anchor.gap))
    state = eqx.tree_at(lambda s: (s._anchor, s.step), state, (blind, state.step | 1))
    return pj.paper_step(state, *args)


def paper_rows() -> Iterator[list[Any]]:
    rate = gemm_rate()
    for name, variant, baseline, target in [
        ("wdbc", "", literal.in_torch, "50×"),
        ("wdbc", ", solving at every step", literal.in_torch, ""),
        ("banana", "", literal.in_torch, "50×"),
        ("twonorm", "", literal.in_torch, "40×"),
        ("semeion", "", literal.in_torch, "3×"),
        ("wdbc", "", literal.in_jax, "10×"),
    ]:
        literal.check(name, baseline)
        job = settled(talk_job(name))
        run = stepper(job, 200, step_fn=always_solving if variant else job.step_fn)
        compiling, history = compile_seconds(run), run()[1]
        assert history.converged.all()
        assert not (variant and history.skipped.any())
        rounds = laps(run, baseline(job, 10), rounds=25) / [200, 10]
        (ours, theirs), ratios = np.median(rounds, axis=0), rounds[:, 1] / rounds[:, 0]
        ratio = f"{theirs / ours:.1f}× ({ratios.min():.1f} to {ratios.max():.1f})"
        # A product forward and one back, and one for the distances unless the update is skipped.
        size, rows = len(job.state.weights), len(job.energy.data.y)
        floor = job.state.particles.size * (4 * rows + 2 * size * ~history.skipped.all()) / rate
        against = "PyTorch" if baseline is literal.in_torch else "JAX"
        times = [f"{1e3 * t:.2f}" for t in (theirs, ours, floor)]
        yield [name + variant, against, *times, ratio, target, f"{compiling:.1f}"]


def plain_neuron(theta: jax.Array, x: jax.Array) -> jax.Array:
    return theta[0] * jnp.tanh(theta[2:] @ x + theta[1])


def synthetic(size: int, rows: int, features: int, outputs: int | None = None) -> Job:
    """The talk's WDBC job with `step`, on a generated table and a crowded cloud."""
    state, energy = scaling.problem(size, rows, features, outputs)
    hyper = pj.Hyper(1e3, 0.1, epsilon=10)
    return talk_job("wdbc")._replace(state=state, energy=energy, hyper=hyper, step_fn=pj.step)


def interface_rows() -> Iterator[list[Any]]:
    def row(label: str, target: str, ours: Any, other: Any, counts: tuple[int, int]) -> list[Any]:
        a, b = np.divide(race(ours, other), counts)
        return [label, f"{1e3 * a:.3f}", f"{1e3 * b:.3f}", f"{a / b:.2f}", target]

    wdbc = settled(talk_job("wdbc")._replace(step_fn=pj.step))
    small = synthetic(100, 200, 5)
    for label, job, steps in ("WDBC", wdbc, 60), ("N 100, n 200", small, 300):
        for lanes in 5, 64:
            factors = np.linspace(0.9, 1.1, lanes)
            grid = eqx.tree_at(lambda h: h.beta, job.hyper, job.hyper.beta * factors)
            sweep = functools.partial(pj.sweep, job.state, job.energy, grid, steps, every=steps)
            name = f"a member of a sweep of {lanes}, against a run; {label}"
            yield row(name, "1", sweep, stepper(job, 5 * steps), (lanes * steps, 5 * steps))

    def by_hand(state: pj.State = wdbc.state) -> pj.State:
        for _ in range(300):
            state, _ = pj.step(state, wdbc.energy, wdbc.hyper)
        return state

    def trained() -> Any:
        return pj.train(wdbc.state, wdbc.energy, wdbc.hyper, 2000, every=2000, progress=False)

    run, data = stepper(wdbc, 300), wdbc.energy.data
    yield row("`step` in a Python loop, against `run`", "1.3", by_hand, run, (300, 300))
    yield row("`train`, against `run`", "", trained, stepper(wdbc, 2000), (2000, 2000))
    plain = stepper(wdbc, 300, energy=pj.Risk(data.x, data.y, plain_neuron))
    yield row("a plain function as neuron, against the built-in", "1.5", plain, run, (300, 300))
    ten, one = (stepper(synthetic(1000, 399, 30, k), 300) for k in (10, None))
    yield row("10 outputs, against 1", "2", ten, one, (300, 300))


def main(parts: list[str]) -> None:
    print(f"{machine()}; float32 GEMM at {gemm_rate() / 1e9:.0f} GFLOP/s")
    if "paper" in parts:
        times = ["baseline ms", "proxjax ms", "floor ms"]
        print_table(
            ["job", "baseline", *times, "ratio (range)", "target", "compile s"], paper_rows()
        )
    if "prox" in parts:
        against_ott.main()
    if "interfaces" in parts:
        print_table(["case", "ms a step", "against, ms", "ratio", "target"], interface_rows())
    if "scaling" in parts:
        scaling.main()


if __name__ == "__main__":
    main(sys.argv[1:] or ["paper", "prox", "interfaces", "scaling"])
