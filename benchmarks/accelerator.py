"""Check the device that JAX finds against the CPU, and time it: python -m benchmarks.accelerator

It downloads nothing, and exits with 1 if a check fails.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import proxjax as pj
from benchmarks import against_ott, literal, speed
from benchmarks.interactions import SPELLINGS, gaussian
from benchmarks.measure import compile_seconds, jitted, machine, print_table, race
from benchmarks.scaling import DENSE, SOLVED, flow, problem

STEPS, TOLERANCE = 20, 1e-3  # few steps, since rounding grows along a run
WARM = pj.Hyper(100, 0.05)
JOBS: dict[str, Callable[[], tuple]] = {
    "`langevin_step`, a network": lambda: (*problem(1000, 400), WARM, pj.langevin_step),
    "`kinetic_step`, a network": lambda: (*problem(1000, 400), WARM, pj.kinetic_step),
    "`conic_step`, a network": lambda: (*problem(1000, 400), WARM, pj.conic_step),
    "`metropolis_step`, a flow": lambda: (*flow(1000, 2), DENSE, pj.metropolis_step),
    "`birth_death_step`, a flow": lambda: (*flow(1000, 2), DENSE, pj.birth_death_step),
    "`paper_step`, solving": lambda: (*problem(1000, 400), SOLVED, pj.paper_step),
    "`step`, 1,000 in the plane": lambda: (*flow(1000, 2), DENSE, pj.step),
    "`step`, 100,000 in the plane": lambda: (*flow(100_000, 2), DENSE, pj.step),
    "`Potential`, pairs of 2,000": lambda: among(
        2000, 2, pj.Potential(jnp.sum, SPELLINGS["product"])
    ),
    "`Radial`, pairs of 10,000": lambda: among(10_000, 2, pj.Radial(gaussian)),
    "`Radial`, pairs of 5,000 × 30": lambda: among(5000, 30, pj.Radial(jnp.log)),
    "`Radial`, 100,000 on a lattice": lambda: among(100_000, 2, pj.Radial(jnp.log, lattice=128)),
    "`Radial`, 100,000 in batches": lambda: among(100_000, 2, pj.Radial(gaussian, batch_size=16)),
    "`Internal`, 100,000": lambda: among(100_000, 2, pj.Internal(jnp.square, 0.2)),
}


def among(size: int, dimension: int, energy: Any) -> tuple:
    return flow(size, dimension)[0], energy, DENSE, pj.langevin_step


def check(name: str) -> list[Any]:
    with jax.default_device(jax.devices("cpu")[0]):
        *job, step_fn = JOBS[name]()
        expected = pj.run(*job, STEPS, step_fn=step_fn)[0]
    state, *job, step_fn = JOBS[name]()
    run = functools.partial(pj.run, step_fn=step_fn)
    found, history = run(state, *job, STEPS)
    pieces = run(run(state, *job, 1)[0], *job, STEPS - 1)[0]
    error = max(
        np.abs(np.asarray(a) - np.asarray(b)).sum() / np.abs(np.asarray(b)).sum()
        for a, b in [(found.particles, expected.particles), (found.weights, expected.weights)]
    )
    same = all(map(np.array_equal, *map(jax.tree.leaves, (found, pieces))))
    timed = jitted(run, state, *job, 200, every=200)
    times = [f"{compile_seconds(timed):.1f}", f"{race(timed, rounds=3)[0] / 0.2:.3g}"]
    passed = history.converged.all() and error < TOLERANCE
    return [name, "passed" if passed else "FAILED", f"{error:.0e}", "yes" if same else "no", *times]


def against_pytorch() -> Iterator[list[Any]]:
    job = speed.settled(literal.talk_job("wdbc"))
    grid = job.hyper.replace(beta=job.hyper.beta * np.linspace(0.9, 1.1, 64))
    sweep = jitted(pj.sweep, *job[:2], grid, 50, step_fn=pj.paper_step, every=50)
    calls = literal.in_torch(job, 50), speed.stepper(job, 1000), sweep
    theirs, *ours = np.divide(race(*calls, rounds=3), [50, 1000, 64 * 50])
    for name, time in zip(["one run", "a member of a sweep of 64"], ours, strict=True):
        yield [name, f"{1e3 * theirs:.3g}", f"{1e3 * time:.3g}", f"{theirs / time:.1f}×"]


if __name__ == "__main__":
    print(machine())
    results = [check(name) for name in JOBS]
    columns = [
        "against the CPU",
        "relative error",
        "pieces equal the whole",
        "compile s",
        "ms a step",
    ]
    print_table(["job", *columns], results)
    print_table(["WDBC", "PyTorch ms", "proxjax ms", "ratio"], against_pytorch())
    against_ott.main([2000 if jax.default_backend() == "cpu" else 10_000], [2, 64])
    sys.exit(any("FAILED" in row for row in results))
