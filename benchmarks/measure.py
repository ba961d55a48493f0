"""Time functions side by side, and print Markdown tables."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def jitted(driver: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    """A call of `run` or `sweep` under `jax.jit`, so that a repeat times only its steps."""
    *job, steps = args
    return functools.partial(jax.jit(lambda *job: driver(*job, steps, **options)), *job)


def laps(*functions: Callable[[], Any], rounds: int) -> np.ndarray:
    """Their times once warm, a row a round. They take turns, so a busy machine slows all alike."""
    return np.array([[seconds(function) for function in functions] for _ in range(rounds + 1)][1:])


def race(*functions: Callable[[], Any], rounds: int = 7) -> list[float]:
    return np.median(laps(*functions, rounds=rounds), axis=0).tolist()


def compile_seconds(function: Callable[[], Any]) -> float:
    """Tracing and compiling: a cold call less a warm one."""
    jax.clear_caches()
    return seconds(function) - seconds(function)


def gemm_rate() -> float:
    """FLOP/s of a large product, in full float32."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    a, product = jnp.ones((size, size)), jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    return 2 * size**3 / min(seconds(lambda: product(a)) for _ in range(10))


def seconds_each(function: Callable[[jax.Array, jax.Array], jax.Array]) -> float:
    """For each number that `function(array, count)` makes, at the best of several sizes."""

    def at(size: int) -> float:
        repeats = 2**26 // size
        loop = jax.jit(lambda a: jax.lax.fori_loop(0, repeats, lambda k, a: function(a, k), a))
        return laps(lambda: loop(jnp.full(size, 0.5)), rounds=3).min() / 2**26

    return min(map(at, [2**16, 2**18, 2**20]))


def machine() -> str:
    features = np._core._multiarray_umath.__cpu_features__
    vectors = next((name for name in ("AVX512F", "AVX2", "ASIMD") if features.get(name)), "")
    device = jax.devices()[0].device_kind
    return f"jax {jax.__version__} on {device}; {os.cpu_count()} CPU cores, {vectors}"


def spread(values: Any, style: str = ".3f") -> str:
    """The mean and the standard deviation."""
    deviation = f" ± {np.std(values, ddof=1):{style}}" if len(values) > 1 else ""
    return f"{np.mean(values):{style}}{deviation}"


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Each row as soon as it is measured."""
    print("\n|", " | ".join(header), "|\n|" + "---|" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
