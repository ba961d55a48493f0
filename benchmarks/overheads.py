"""What the library adds to a hand-written loop, and the wait before the first step."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import proxjax as pj
from benchmarks.measure import compile_seconds, jitted, print_table, race, seconds
from benchmarks.scaling import problem

BETA, STEP_SIZE = 1e9, 1e-6  # so cold that no cloud is dense, and the weights cannot move
GENERATORS = "threefry2x32", "threefry4x32", "philox4x32", "rbg"


def by_hand(
    gradient: Callable[..., jax.Array], steps: int, generator: str, flat: bool
) -> Callable[..., jax.Array]:
    """Langevin dynamics as one would write it; `flat` draws the noise as one long row."""

    @jax.jit
    def run(theta: jax.Array, *data: jax.Array) -> jax.Array:
        def one(theta: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
            noise = jax.random.normal(key, (theta.size,) if flat else theta.shape)
            noise = (2 * STEP_SIZE / BETA) ** 0.5 * noise.reshape(theta.shape)
            return theta - STEP_SIZE * gradient(theta, *data) + noise, None

        return jax.lax.scan(one, theta, jax.random.split(jax.random.key(0, impl=generator), steps))[
            0
        ]

    return run


def well(u: jax.Array) -> jax.Array:
    return jnp.sum((u * u - 1) ** 2)


def network_gradient(theta: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    def risk(theta: jax.Array) -> jax.Array:
        f = theta[:, 0] @ jnp.tanh(theta[:, 2:] @ x.T + theta[:, 1:2]) / len(theta)
        return jnp.mean((f - y) ** 2)

    return len(theta) * jax.grad(risk)(theta)


def loop_rows() -> Iterator[list[Any]]:
    flows = [(30, 2, 0), (300, 2, 0), (20_000, 2, 0), (700, 12, 0)]
    for size, columns, rows in [
        *flows,
        (30, 7, 50),
        (100, 3, 200),
        (200, 12, 200),
        (1000, 32, 400),
    ]:
        state, energy = problem(size, rows or 1, max(columns - 2, 1))
        gradient, data = network_gradient, (energy.data.x, energy.data.y)
        if not rows:
            state = pj.init(
                jax.random.key(0), np.random.default_rng(0).normal(size=(size, columns))
            )
            energy, gradient, data = pj.Potential(well), jax.vmap(jax.grad(well)), ()
        steps = 10**8 // (size * (10 * columns + rows))
        job = pj.run, state, energy, pj.Hyper(BETA, STEP_SIZE), steps
        run, langevin = (jitted(*job, step_fn=s, every=steps) for s in (pj.step, pj.langevin_step))
        forms = {
            (generator, flat): functools.partial(
                by_hand(gradient, steps, generator, flat), state.particles, *data
            )
            for generator in GENERATORS
            for flat in (False, True)
        }
        (generator, _), own = list(forms.items())[np.argmin(race(*forms.values(), rounds=2))]
        waits = np.median(
            [[compile_seconds(call) for call in (run, own)] for _ in range(3)], axis=0
        )
        assert run()[1].skipped.all()
        ours, plain, theirs = race(run, langevin, own)
        name = f"{'network' if rows else 'flow'}, {size:,} × {columns}" + f", {rows} rows" * bool(
            rows
        )
        ratios = (f"{ratio:.2f}" for ratio in (ours / theirs, ours / plain))
        yield [
            name,
            f"{1e6 * ours / steps:.3g}",
            *ratios,
            generator,
            f"{waits[0]:.2f} ({np.divide(*waits):.1f})",
        ]


def loop() -> None:
    ratios = ["over by hand", "over `langevin_step`"]
    print_table(
        ["job", "`step`, µs", *ratios, "the scan's generator", "compile s (over by hand)"],
        loop_rows(),
    )


def calls() -> None:
    """What a call costs once it is compiled, on a job too small to matter."""
    (state, risk), hyper = problem(30, 20, 10), pj.Hyper(1e3, 0.1)
    grid, relu = pj.grid(beta=[1e2, 1e3], step_size=0.1), pj.DenseNeuron(jax.nn.relu)
    cases = {
        "`step`": lambda: pj.step(state, risk, hyper),
        "`run`": lambda: pj.run(state, risk, hyper, 1),
        "`run` inside `jax.jit`": jitted(pj.run, state, risk, hyper, 1),
        "`sweep`": lambda: pj.sweep(state, risk, grid, 1),
        "`predict`": lambda: pj.predict(state, risk.data.x),
        "`predict` with another neuron": lambda: pj.predict(state, risk.data.x, relu),
        "`free_energy`": lambda: pj.free_energy(state, risk, hyper),
    }
    rows = ([name, f"{1e3 * race(call, rounds=31)[0]:.3g}"] for name, call in cases.items())
    print_table(["call", "ms"], rows)


def command() -> None:
    def times() -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            options = {"env": os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, "check": True}
            call = functools.partial(subprocess.run, stdout=subprocess.DEVNULL, **options)
            commands = [["--help"], ["run", "wdbc"], ["run", "wdbc"]]
            launch = [sys.executable, "-m", "proxjax"]
            return [seconds(functools.partial(call, [*launch, *words])) for words in commands]

    names = ["`proxjax --help`", "`proxjax run wdbc`, the first time", "the same again"]
    medians = np.median([times() for _ in range(3)], axis=0)
    print_table(
        ["command", "seconds"], ([n, f"{t:.2f}"] for n, t in zip(names, medians, strict=True))
    )
