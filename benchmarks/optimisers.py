"""`conic_step` against Optax's Adam and L-BFGS: python -m benchmarks.optimisers [FOLDER]

The tasks, the starts and the goal are those of `benchmarks.conic`. The rivals train the same
network by hand, with equal weights and the same penalty.
"""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import proxjax as pj
from benchmarks import conic
from benchmarks.conic import BETA, DECAY, PLAIN, SEEDS, STEPS
from benchmarks.measure import jitted, machine, print_table, race

RATES, BATCH = 0.003 * 2.0 ** np.arange(9), 32


def risk_of(risk: pj.Risk, theta: jax.Array, rows: Any = slice(None)) -> jax.Array:
    x, y = jnp.asarray(risk.data.x)[rows], jnp.asarray(risk.data.y)[rows]
    hidden = risk.neuron.activation(theta[:, 2:] @ x.T + theta[:, 1:2])
    return jnp.mean((theta[:, 0] @ hidden / len(theta) - y) ** 2)


def penalty(theta: jax.Array) -> jax.Array:
    return DECAY * jnp.sum(theta * theta) / (2 * len(theta))


@functools.partial(jax.jit, static_argnums=(3, 4))
def adam(risk: pj.Risk, theta: jax.Array, rate: float, steps: int, batch: int = 0) -> Any:
    """The last particles, and the objective before each step less its penalty."""
    optimizer = optax.adam(rate)

    def one(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        theta, memory = carry
        rows = jax.random.randint(key, (batch,), 0, len(risk.data.y)) if batch else slice(None)
        value, gradient = jax.value_and_grad(lambda a: risk_of(risk, a, rows) + penalty(a))(theta)
        change, memory = optimizer.update(gradient, memory)
        return (theta + change, memory), value - penalty(theta)

    keys = jax.random.split(jax.random.key(0), steps)
    (theta, _), risks = jax.lax.scan(one, (theta, optimizer.init(theta)), keys)
    return theta, risks


@jax.jit
def lbfgs(risk: pj.Risk, theta: jax.Array, goal: float) -> jax.Array:
    """Whether it reached the goal, at which it stops."""
    optimizer = optax.lbfgs()

    def objective(theta: jax.Array) -> jax.Array:
        return risk_of(risk, theta) + penalty(theta)

    def one(carry: tuple) -> tuple:
        theta, memory = carry
        value, gradient = optax.value_and_grad_from_state(objective)(theta, state=memory)
        known = {"value": value, "grad": gradient, "value_fn": objective}
        change, memory = optimizer.update(gradient, memory, theta, **known)
        return theta + change, memory

    def reached(carry: tuple) -> jax.Array:
        return optax.tree.get(carry[1], "value") - penalty(carry[0]) <= goal

    def going(carry: tuple) -> jax.Array:
        return ~reached(carry) & (optax.tree.get(carry[1], "count") < STEPS)

    return reached(jax.lax.while_loop(going, one, (theta, optimizer.init(theta))))


def times(risk: pj.Risk, state: pj.State) -> np.ndarray:
    """Seconds to the goal for `conic_step`, Adam and L-BFGS; infinite for a miss."""
    goal, theta = (
        conic.goal(risk, conic.curves(risk, state, pj.langevin_step, PLAIN)),
        state.particles,
    )
    curves = [
        conic.curves(risk, state, pj.conic_step, PLAIN),
        conic.smoothed(np.array([adam(risk, theta, rate, STEPS)[1] for rate in RATES])),
    ]
    steps = np.array([conic.steps_to(goal, curve).min() for curve in curves])
    ours = jitted(pj.run, state, risk, pj.Hyper(BETA, 0.02), 300, step_fn=pj.conic_step, every=300)
    each = race(
        ours, lambda: adam(risk, theta, 0.01, 300), lambda: lbfgs(risk, theta, goal), rounds=3
    )
    reached = np.append(steps <= STEPS, lbfgs(risk, theta, goal))
    return np.where(reached, np.append(steps / 300, 1) * each, np.inf)


def on_minibatches(risk: pj.Risk, state: pj.State) -> list[float]:
    """The least risk on all rows at the end, over the step sizes: `conic_step`, `step` and Adam."""
    (x, y), grid = (
        (risk.data.x, risk.data.y),
        pj.grid(beta=BETA, step_size=PLAIN, weight_decay=DECAY),
    )
    noisy = pj.Risk(x, y, risk.neuron, batch_size=BATCH)
    ends = (pj.sweep(state, noisy, grid, STEPS, step_fn=s)[0] for s in (pj.conic_step, pj.step))
    risks = [jnp.mean((pj.predict(end, x, risk.neuron) - y) ** 2, axis=1) for end in ends]
    risks.append([risk_of(risk, adam(risk, state.particles, r, STEPS, BATCH)[0]) for r in RATES])
    return [np.nanmin(values) for values in risks]


def rows(folder: Path | None) -> Iterator[list[Any]]:
    for name, x, y, activation in conic.tasks(folder):
        risk = pj.Risk(x, y, pj.DenseNeuron(activation))
        starts = [conic.start(risk, seed) for seed in SEEDS]
        seconds = np.median([times(risk, state) for state in starts], axis=0)
        cells = [f"{1e3 * time:.0f}" if time < np.inf else "missed" for time in seconds]
        yield [name, *cells, *(f"{value:.2g}" for value in on_minibatches(risk, starts[0]))]


if __name__ == "__main__":
    print(machine())
    columns = [
        "`conic_step`, ms",
        "Adam",
        "L-BFGS",
        "on minibatches: `conic_step`",
        "`step`",
        "Adam",
    ]
    print_table(["task", *columns], rows(Path(sys.argv[1]) if sys.argv[1:] else None))
