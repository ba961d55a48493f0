"""The parts of the field's experiments, each against a scan by hand that does the same."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import proxjax as pj
from benchmarks.measure import compile_seconds, jitted, print_table, race
from benchmarks.overheads import BETA, GENERATORS, STEP_SIZE, network_gradient, well

FEATURES, BATCH = 20, 64
MOBILITY = np.r_[0, 0.1, np.ones(FEATURES)].astype(np.float32)


def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = jax.random.normal(key, (BATCH, FEATURES))
    return x, jnp.tanh(x[:, 0])


def kuramoto(angles: jax.Array, weights: jax.Array) -> jax.Array:
    return -((weights @ jnp.cos(angles[:, 0])) ** 2 + (weights @ jnp.sin(angles[:, 0])) ** 2) / 2


def kuramoto_gradient(angles: jax.Array, key: jax.Array) -> jax.Array:
    sines, cosines = jnp.sin(angles), jnp.cos(angles)
    return sines * cosines.mean() - cosines * sines.mean()


def on_sphere(theta: jax.Array, move: jax.Array) -> jax.Array:
    w, dw = theta[:, 2:], move[:, 2:]
    w += dw - w * jnp.sum(w * dw, axis=1, keepdims=True)
    return jnp.c_[theta[:, :2] + move[:, :2], w / jnp.linalg.norm(w, axis=1, keepdims=True)]


def by_hand(
    gradient: Callable[..., jax.Array], steps: int, generator: str, mobility: Any, arrive: Any
) -> Callable[..., jax.Array]:
    def one(theta: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        noise_key, data_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (theta.size,)).reshape(theta.shape)
        noise *= (2 * STEP_SIZE / BETA * mobility) ** 0.5
        return arrive(theta, noise - STEP_SIZE * mobility * gradient(theta, data_key)), None

    keys = jax.random.split(jax.random.key(0, impl=generator), steps)
    return jax.jit(lambda theta: jax.lax.scan(one, theta, keys)[0])


def rows() -> Iterator[list[str]]:
    table, wide = draw(jax.random.key(1)), FEATURES + 2
    fixed = pj.Risk(*table), lambda theta, _: network_gradient(theta, *table)
    cases = {
        "`mobility`": (wide, *fixed, {"mobility": MOBILITY}),
        "`Sphere(columns)`": (wide, *fixed, {"domain": pj.Sphere(range(2, wide))}),
        "`Changing`, fresh data": (
            wide,
            pj.Changing(lambda _, key: pj.Risk(*draw(key))),
            lambda theta, key: network_gradient(theta, *draw(key)),
            {},
        ),
        "`Functional`, Kuramoto": (1, pj.Functional(kuramoto), kuramoto_gradient, {}),
        "`at`": (12, pj.Potential(well), lambda theta, _: jax.vmap(jax.grad(well))(theta), {}),
    }
    for name, (columns, energy, gradient, options) in cases.items():
        cells = []
        for size in 100, 10_000:
            cloud = np.random.default_rng(0).normal(size=(size, columns))
            start, steps = pj.init(jax.random.key(0), cloud, **options), 10**7 // cloud.size
            at = {"at": np.geomspace(1, steps, 20).round()} if name == "`at`" else {"every": steps}
            run = jitted(pj.run, start, energy, pj.Hyper(BETA, STEP_SIZE), steps, **at)
            how = options.get("mobility", 1.0), on_sphere if "domain" in options else jnp.add
            scans = (by_hand(gradient, steps, generator, *how) for generator in GENERATORS)
            ours, *theirs = race(run, *(functools.partial(scan, start.particles) for scan in scans))
            cells.append(f"{1e6 * ours / steps:.3g} ({ours / min(theirs):.2f})")
        yield [name, *cells, f"{compile_seconds(run):.1f}"]


def main() -> None:
    print_table(["part", "µs a step (over by hand), N = 100", "10,000", "compile s"], rows())
