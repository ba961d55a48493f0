"""python -m benchmarks.interactions [pairs] [spellings] [sizes] [steps]

Every method finds ψ and ∇ψ at each particle of a normal sample, in float32.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import lax

import proxjax as pj
from benchmarks.measure import compile_seconds, jitted, machine, print_table, race
from benchmarks.scaling import flow, in_fresh_processes

KEY, FIGURE = jax.random.key(0), "docs/figures/interactions.png"
MOST_PAIRED, CHECKED = 32_000, 100  # particles for the quadratic methods, and for an error
SPELLINGS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "product": lambda u, v: jnp.exp(-(u - v) @ (u - v) / 2),
    "sum": lambda u, v: jnp.exp(-jnp.sum((u - v) ** 2) / 2),
    "indices": lambda u, v: jnp.exp(-sum((u[k] - v[k]) ** 2 for k in range(len(u))) / 2),
}


def gaussian(r: jax.Array) -> jax.Array:
    return jnp.exp(-r * r / 2)


def cloud(size: int, dimension: int, spread: float = 1) -> tuple[jax.Array, jax.Array]:
    state = flow(size, dimension)[0]
    return spread * state.particles, state.weights


def ours(energy: Any, x: jax.Array, weights: jax.Array) -> Callable[[], Any]:
    return functools.partial(jax.jit(lambda *cloud: energy(*cloud, KEY)[1:]), x, weights)


def blocked(rows: int, x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """By hand, for a Gaussian alone: it takes no root, and one table serves for ψ and ∇ψ."""

    def block(a: jax.Array) -> tuple[jax.Array, jax.Array]:
        if x.shape[1] <= 3:
            squares = sum((a[:, k, None] - column) ** 2 for k, column in enumerate(x.T))
        else:
            squares = jnp.sum(a * a, axis=1)[:, None] + jnp.sum(x * x, axis=1) - 2 * a @ x.T
        sums = jnp.exp(-squares / 2) @ jnp.column_stack([weights, weights[:, None] * x])
        return sums[:, 0], sums[:, 1:] - a * sums[:, :1]

    potential, gradient = lax.map(block, x.reshape(-1, rows, x.shape[1]))
    return potential.ravel(), gradient.reshape(x.shape)


def mapped(W: Callable, axis: int, rows: int, x: jax.Array, weights: jax.Array) -> Any:
    """By hand, for any symmetric W, with the partners along this axis."""
    partners = x.T if axis else x
    total = jax.value_and_grad(lambda u: weights @ jax.vmap(W, (None, axis))(u, partners))
    return lax.map(total, x, batch_size=rows)


def fastest(forms: list[Callable], *arrays: jax.Array) -> Callable[[], Any]:
    calls = [functools.partial(jax.jit(form), *arrays) for form in forms]
    return calls[np.argmin(race(*calls, rounds=2))]


def by_hand(x: jax.Array, weights: jax.Array) -> Callable[[], Any]:
    return fastest([functools.partial(blocked, n) for n in (125, 250, 500, 1000)], x, weights)


def keops(x: jax.Array, weights: jax.Array) -> Callable[[], Any]:
    from pykeops.numpy import Genred

    formula = "W * Exp(-SqDist(X, Y) / IntCst(2)) * Concat(IntCst(1), Y - X)"
    total = Genred(formula, [f"X = Vi({x.shape[1]})", f"Y = Vj({x.shape[1]})", "W = Vj(1)"], axis=1)
    arrays = np.array(x), np.array(x), np.array(weights)[:, None]
    return lambda: np.split(total(*arrays), [1], axis=1)


def agreeing(*calls: Callable[[], Any]) -> list[float]:
    """Their times, once they are seen to give the same gradient."""
    for call in calls[1:]:
        np.testing.assert_allclose(call()[1], calls[0]()[1], atol=1e-4)
    return race(*calls, rounds=5)


def pair_rows(size: int = 8000) -> Iterator[list[Any]]:
    for dimension in 1, 2, 3, 5, 10, 30, 100:
        arrays = cloud(size, dimension, dimension**-0.5)
        calls = ours(pj.Radial(gaussian), *arrays), by_hand(*arrays), keops(*arrays)
        radial, hand, theirs = 1e9 * np.array(agreeing(*calls)) / size**2
        times = (f"{time:.2f}" for time in (radial, hand, theirs))
        yield [dimension, *times, f"{radial / hand:.1f}", f"{theirs / radial:.1f}"]


def spelling_rows(size: int = 2048) -> Iterator[list[Any]]:
    for dimension in 2, 3, 10, 30:
        arrays, calls = cloud(size, dimension, dimension**-0.5), []
        for W in SPELLINGS.values():
            forms = [functools.partial(mapped, W, axis, n) for axis in (0, 1) for n in (8, 128)]
            calls += [ours(pj.Potential(lambda u: 0.0, W), *arrays), fastest(forms, *arrays)]
        times = 1e9 * np.reshape(agreeing(*calls), (-1, 2)) / size**2
        yield [dimension, *(f"{own:.1f} ({hand:.1f})" for own, hand in times)]


def force_error(call: Callable[[], Any], x: jax.Array) -> float:
    """Relative, against the sum over pairs in float64."""
    points = np.float64(x)
    gaps = (point - points for point in points[:CHECKED])
    exact = np.array([-np.exp(-np.sum(gap * gap, axis=1) / 2) @ gap / len(x) for gap in gaps])
    return float(np.linalg.norm(call()[1][:CHECKED] - exact) / np.linalg.norm(exact))


def size_rows(sizes: list[int]) -> Iterator[list[Any]]:
    def radial(**options: int) -> Callable:
        return functools.partial(ours, pj.Radial(gaussian, **options))

    quadratic = {"KeOps": keops, "JAX by hand": by_hand, "`Radial`": radial()}
    linear = {f"`lattice={n}`": radial(lattice=n) for n in (32, 128)}
    linear |= {f"`batch_size={n}`": radial(batch_size=n) for n in (16, 256)}
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for name, method in (quadratic | linear).items():
        counts = [size for size in sizes if name in linear or size <= MOST_PAIRED]
        clouds = [cloud(size, 2) for size in counts]
        calls = [method(*arrays) for arrays in clouds]
        times = 1e3 * np.array(race(*calls, rounds=3))
        errors = [force_error(call, x) for call, (x, _) in zip(calls, clouds, strict=True)]
        axes[0].loglog(counts, times, "o-", label=name.strip("`"))
        axes[1].loglog(times[counts.index(MOST_PAIRED)], errors[counts.index(MOST_PAIRED)], "o")
        cells = [f"{time:.3g}" for time in times] + [""] * (len(sizes) - len(counts))
        yield [name, *cells, f"{max(errors):.0e}"]
    axes[0].set(xlabel="particles", ylabel="ms")
    axes[1].set(xlabel=f"ms, for {MOST_PAIRED:,} particles", ylabel="relative error of the forces")
    figure.legend(loc="outside right center")
    figure.savefig(FIGURE, dpi=110)


def keller_segel(size: int, energy: Any, steps: int) -> Callable[[], Any]:
    job = flow(size, 2)[0], energy, pj.Hyper(1, 1e-3), steps
    return jitted(pj.run, *job, step_fn=pj.langevin_step, every=steps)


def a_million() -> None:
    assert keller_segel(10**6, pj.Radial(jnp.log, lattice=128), 10)()[1].converged.all()


def step_rows() -> Iterator[list[Any]]:
    plain = pj.Potential(lambda u: 0.0, lambda u, v: jnp.log((u - v) @ (u - v)) / 2)
    for name, size, energy, steps in [
        ("`Potential`", 20_000, plain, 1),
        ("`Radial`", 20_000, pj.Radial(jnp.log), 2),
        ("`lattice=64`", 20_000, pj.Radial(jnp.log, lattice=64), 100),
        ("`lattice=128`", 20_000, pj.Radial(jnp.log, lattice=128), 100),
        ("`lattice=128`", 10**6, pj.Radial(jnp.log, lattice=128), 5),
        ("`Internal`, in place of the attraction", 20_000, pj.Internal(jnp.square, 0.1), 100),
    ]:
        run = keller_segel(size, energy, steps)
        compiling, time = compile_seconds(run), race(run, rounds=3)[0] / steps
        assert run()[1].converged.all()
        yield [
            name,
            f"{size:,}",
            f"{1e3 * time:.3g}",
            f"{1e9 * time / size:.0f}",
            f"{compiling:.1f}",
        ]


def pairs() -> None:
    times = ["`Radial`, ns a pair", "by hand", "KeOps"]
    print_table(["dimensions", *times, "`Radial` over by hand", "KeOps over `Radial`"], pair_rows())


def spellings() -> None:
    print_table(["dimensions", *SPELLINGS], spelling_rows())


def sizes() -> None:
    counts = [1000, 8000, MOST_PAIRED, 128_000, 1_000_000]
    print_table(["ms", *(f"{count:,}" for count in counts), "error"], size_rows(counts))


def steps() -> None:
    print_table(["energy", "particles", "ms a step", "ns a particle", "compile s"], step_rows())
    in_fresh_processes({"1,000,000 particles on a lattice, ten steps": a_million})


PARTS = {"pairs": pairs, "spellings": spellings, "sizes": sizes, "steps": steps}

if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
