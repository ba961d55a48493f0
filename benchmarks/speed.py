"""python -m benchmarks.speed [paper] [prox] [interfaces] [loop] [calls] [command] [scaling]"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import proxjax as pj
from benchmarks import against_ott, literal, overheads, parts, scaling
from benchmarks.literal import talk_job
from benchmarks.measure import (
    compile_seconds,
    gemm_rate,
    jitted,
    laps,
    machine,
    print_table,
    race,
    seconds_each,
)
from proxjax.experiments.recipes import Job
from proxjax.randomness import NOISE_GENERATOR
from proxjax.state import Anchor

SETTLE = 1000  # steps taken before timing: what the rest of a long run is like


def settled(job: Job) -> Job:
    return job._replace(state=stepper(job, SETTLE)()[0])


def stepper(job: Job, steps: int, **changes: Any) -> Callable[[], Any]:
    job = job._replace(**changes)
    return jitted(pj.run, job.state, job.energy, job.hyper, steps, step_fn=job.step_fn, every=steps)


def always_solving(state: pj.State, *args: Any) -> tuple[pj.State, pj.StepInfo]:
    """`paper_step` with nothing known of the cloud's spacing, and no look at it."""
    blind = Anchor(state.particles, jnp.zeros_like(state.anchor.gap))
    return pj.paper_step(state.replace(anchor=blind, step=state.step | 1), *args)


@functools.cache
def unit_seconds() -> dict[str, float]:
    """What this machine takes for one of each kind of operation."""

    def normal(array: jax.Array, k: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(jnp.full(4, k, jnp.uint32), impl=NOISE_GENERATOR)
        return array + jax.random.normal(key, array.shape)

    return {
        "flop": 1 / gemm_rate(),
        "tanh": seconds_each(lambda a, _: jnp.tanh(a + 1)),
        "exp": seconds_each(lambda a, _: jnp.exp(-a)),
        "normal": seconds_each(normal),
    }


def floor(job: Job, iterations: int) -> float:
    """A product forward and one back, the activations and the noise; and for a solve, the
    distances, their exponentials and two matrix-vector products an iteration."""
    (size, columns), x = job.state.particles.shape, job.energy.data.x
    rows, unit = len(job.energy.data.y), unit_seconds()
    activation = x[1].shape[1] * unit["exp"] if isinstance(x, tuple) else unit["tanh"]
    move = size * (rows * (4 * columns * unit["flop"] + activation) + columns * unit["normal"])
    solve = size**2 * ((2 * columns + 4 * iterations) * unit["flop"] + unit["exp"])
    return move + (solve if iterations else 0)


def paper_rows() -> Iterator[list[Any]]:
    for name, variant, baseline in [
        ("wdbc", "", literal.in_torch),
        ("wdbc", ", solving at every step", literal.in_torch),
        ("banana", "", literal.in_torch),
        ("twonorm", "", literal.in_torch),
        ("semeion", "", literal.in_torch),
        ("wdbc", ", against JAX", literal.in_jax),
    ]:
        literal.check(name, baseline)
        job = settled(talk_job(name))
        run = stepper(job, 100, step_fn=always_solving if "solving" in variant else job.step_fn)
        compiling, history = compile_seconds(run), run()[1]
        assert history.converged.all()
        assert not ("solving" in variant and history.skipped.any())
        langevin = stepper(job, 100, step_fn=pj.langevin_step)
        rounds = laps(baseline(job, 10), run, langevin, rounds=11) / [10, 100, 100]
        (theirs, ours, plain), ratios = np.median(rounds, axis=0), rounds[:, 0] / rounds[:, 1]
        ratio = f"{theirs / ours:.1f}× ({ratios.min():.1f} to {ratios.max():.1f})"
        floors = floor(job, int(history.iterations[0])), floor(job, 0)
        times = [f"{1e3 * t:.2f} ({t / f:.1f})" for t, f in zip((ours, plain), floors, strict=True)]
        yield [name + variant, f"{1e3 * theirs:.1f}", *times, ratio, f"{compiling:.1f}"]


def plain_neuron(theta: jax.Array, x: jax.Array) -> jax.Array:
    return theta[0] * jnp.tanh(theta[2:] @ x + theta[1])


def synthetic(size: int, rows: int, features: int, outputs: int | None = None) -> Job:
    """The talk's WDBC job with `step`, on a generated table."""
    state, energy = scaling.problem(size, rows, features, outputs)
    hyper = pj.Hyper(1e3, 0.1)
    return talk_job("wdbc")._replace(state=state, energy=energy, hyper=hyper, step_fn=pj.step)


def interface_rows() -> Iterator[list[Any]]:
    def row(label: str, ours: Any, other: Any, counts: tuple[int, int]) -> list[Any]:
        a, b = np.divide(race(ours, other), counts)
        return [label, f"{1e3 * a:.3f}", f"{1e3 * b:.3f}", f"{a / b:.2f}"]

    wdbc = settled(talk_job("wdbc")._replace(step_fn=pj.step))
    small = synthetic(100, 200, 5)
    for label, job, steps in ("WDBC", wdbc, 60), ("N 100, n 200", small, 300):
        for lanes in 5, 64:
            factors = np.linspace(0.9, 1.1, lanes)
            grid = job.hyper.replace(beta=job.hyper.beta * factors)
            sweep = jitted(pj.sweep, job.state, job.energy, grid, steps, every=steps)
            name = f"a member of a sweep of {lanes}, against a run; {label}"
            yield row(name, sweep, stepper(job, 5 * steps), (lanes * steps, 5 * steps))

    def by_hand(state: pj.State = wdbc.state) -> pj.State:
        for _ in range(300):
            state, _ = pj.step(state, wdbc.energy, wdbc.hyper)
        return state

    def trained() -> Any:
        return pj.train(wdbc.state, wdbc.energy, wdbc.hyper, 2000, every=2000, progress=False)

    run, data = stepper(wdbc, 300), wdbc.energy.data
    yield row("`step` in a Python loop, against `run`", by_hand, run, (300, 300))
    yield row("`train`, against `run`", trained, stepper(wdbc, 2000), (2000, 2000))
    plain = stepper(wdbc, 300, energy=pj.Risk(data.x, data.y, plain_neuron))
    yield row("a plain function as neuron, against the built-in", plain, run, (300, 300))
    ten, one = (stepper(synthetic(1000, 399, 30, k), 300) for k in (10, None))
    yield row("10 outputs, against 1", ten, one, (300, 300))


def paper() -> None:
    print(", ".join(f"{name}: {1e9 * t:.3g} ns" for name, t in unit_seconds().items()))
    times = ["baseline ms", "`paper_step` ms (floors)", "`langevin_step` ms (floors)"]
    print_table(["job", *times, "baseline over `paper_step` (range)", "compile s"], paper_rows())


def interfaces() -> None:
    print_table(["case", "ms a step", "against, ms", "ratio"], interface_rows())


PARTS = {
    "paper": paper,
    "prox": against_ott.main,
    "interfaces": interfaces,
    "loop": overheads.loop,
    "parts": parts.main,
    "calls": overheads.calls,
    "command": overheads.command,
    "scaling": scaling.main,
}

if __name__ == "__main__":
    print(f"{machine()}; float32 GEMM at {gemm_rate() / 1e9:.0f} GFLOP/s")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
