"""A residual stack against one cloud with as many parameters: python -m benchmarks.depth"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import proxjax as pj
from benchmarks.measure import machine, print_table, spread
from proxjax import deep
from proxjax.tabular.table import ADAM

FEATURES, STEPS, SEEDS = 4, 4000, range(5)
STEP_SIZES = np.array([0.01, 0.03, 0.1, 0.3, 1.0])


def sample(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Concentric shells: a simple function of a simple function."""
    x = rng.uniform(-1, 1, (rows, FEATURES))
    return x, np.cos(np.pi * np.sum(x * x, axis=1))


def network(seed: int, size: int, residual_layers: int) -> deep.Network:
    layers, keys = [], jax.random.split(jax.random.key(seed), residual_layers + 1)
    for key, outputs in zip(keys, [FEATURES] * residual_layers + [None], strict=True):
        neuron = pj.DenseNeuron(jnp.tanh, outputs)
        particles = jax.random.normal(key, (size, neuron.size(FEATURES)))
        layers.append(deep.Cloud(pj.init(key, particles, optimizer=ADAM), neuron, bool(outputs)))
    return deep.init(layers)


def schedule(step: jax.Array) -> pj.Hyper:
    return pj.Hyper(1e6, STEP_SIZES * optax.cosine_decay_schedule(1, STEPS, 0.01)(step))


def error(seed: int, size: int, residual_layers: int) -> tuple[float, float]:
    """The test error, at the step size that does best on validation rows; and that step size."""
    rng = np.random.default_rng(seed)
    training, *held_out = (sample(rng, 4000) for _ in range(3))
    start, risk = network(seed, size, residual_layers), deep.Risk(*training, batch_size=256)
    ends, history = pj.sweep(start, risk, schedule, STEPS, step_fn=deep.step, every=STEPS)
    validation, test = (np.mean((deep.predict(ends, x) - y) ** 2, axis=1) for x, y in held_out)
    best = np.where(history.converged[:, 0], validation, np.inf).argmin()
    return float(test[best]), STEP_SIZES[best]


def rows() -> Iterator[list[Any]]:
    for label, *shape in ("one cloud of 128", 128, 0), ("three clouds of 32", 32, 2):
        errors, chosen = zip(*(error(seed, *shape) for seed in SEEDS), strict=True)
        parameters = sum(cloud.particles.size for cloud in network(0, *shape).clouds)
        extremes = f"{min(errors):.4f} to {max(errors):.4f}"
        yield [label, parameters, spread(errors, ".4f"), extremes, ", ".join(map(str, chosen))]


if __name__ == "__main__":
    print(machine())
    print_table(["network", "parameters", "test MSE", "range", "step sizes chosen"], rows())
