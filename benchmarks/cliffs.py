"""Look for sizes and ways of calling at which a function is out of proportion slow.

python -m benchmarks.cliffs [a part of a function's name ...]
"""

import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import proxjax as pj
from benchmarks.interactions import SPELLINGS, gaussian
from benchmarks.measure import machine, print_table, race, seconds
from benchmarks.scaling import DENSE, SOLVED, problem, table
from proxjax import deep, plot

SIZES = (500, 3), (5000, 3), (500, 30)  # particles and coordinates
ROWS, LANES, STEPS = 400, 4, 10
BOWL, WARM = pj.Potential(lambda u: u @ u / 2), pj.Hyper(100, 0.05, weight_decay=0.01)
PENALISED = pj.Hyper(1, 0.05, weight_decay=1)
STEP_NAMES = "langevin", "kinetic", "metropolis", "birth_death", "conic"

Call = Callable[[pj.State, pj.Risk], Any]


def flowing(step_fn: Any, energy: Any = BOWL) -> Call:
    return lambda state, _: step_fn(state, energy, DENSE)


def learning(step_fn: Any, hyper: pj.Hyper = WARM) -> Call:
    return lambda state, risk: step_fn(state, risk, hyper)


def inside(domain: Any, call: Call) -> Call:
    return lambda state, risk: call(
        pj.init(jax.random.key(0), state.particles, domain=domain), risk
    )


def as_network(state: pj.State) -> deep.Network:
    return deep.init([deep.Cloud(state)])


def density(state: pj.State, _: Any) -> Any:
    return pj.density(state, state.particles / 2)


def free_energy(state: pj.State, _: Any) -> Any:
    return pj.free_energy(state, BOWL, DENSE)


RADIAL = flowing(pj.variation, pj.Radial(gaussian))
STEP_FNS = {"step": pj.step} | {f"{n}_step": getattr(pj, f"{n}_step") for n in STEP_NAMES}
DOMAINS = {"Box": pj.Box(-9, 9), "Periodic": pj.Periodic(), "Sphere": pj.Sphere()}
CALLS: dict[str, Call] = {
    **{f"{name}, flow": flowing(step_fn) for name, step_fn in STEP_FNS.items()},
    **{f"{name}, network": learning(step_fn) for name, step_fn in STEP_FNS.items()},
    "paper_step": learning(pj.paper_step, SOLVED),
    "deep.step": lambda s, r: deep.step(as_network(s), deep.Risk(r.data.x, r.data.y), WARM),
    "Radial": RADIAL,
    "Radial, batches": flowing(pj.variation, pj.Radial(gaussian, batch_size=16)),
    "Potential, pairs": flowing(pj.variation, pj.Potential(jnp.sum, SPELLINGS["product"])),
    "field": lambda s, r: pj.field(s, r, WARM, s.particles / 2),
    "density": density,
    "free_energy": free_energy,
    **{
        f"{name}, {where}": inside(domain, call)
        for where, domain in DOMAINS.items()
        for name, call in {
            "step": flowing(pj.step),
            "Radial": RADIAL,
            "density": density,
            "free_energy": free_energy,
        }.items()
    },
    "prox_update": lambda s, _: pj.prox_update(
        s.weights, s.particles, s.particles + 0.1, s.particles[:, 0], SOLVED
    ),
    "move": lambda s, _: pj.move(s, s.particles, DENSE),
    "reweigh": lambda s, _: pj.reweigh(*pj.move(s, s.particles, DENSE), DENSE),
    "euler_maruyama": lambda s, _: pj.euler_maruyama(pj.step_key(s), *[s.particles] * 2, DENSE),
    "predict": lambda s, r: pj.predict(s, r.data.x),
    "deep.predict": lambda s, r: deep.predict(as_network(s), r.data.x),
    "interaction_matrix": lambda s, r: pj.interaction_matrix(
        pj.feature_matrix(s.particles, r.data.x)
    ),
    "drift_potential": lambda s, r: pj.drift_potential(
        pj.feature_matrix(s.particles, r.data.x), r.data.y
    ),
    "run": lambda s, r: pj.run(s, r, WARM, STEPS),
}


def saved_and_loaded(state: pj.State, risk: pj.Risk) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        pj.train(state, risk, WARM, STEPS, checkpoint=f"{folder}/run", progress=False)
        return pj.load(f"{folder}/run")


def drawn(draw: Call) -> Call:
    def call(state: pj.State, risk: pj.Risk) -> None:
        figure = draw(state, risk).figure
        figure.canvas.draw()
        plt.close(figure)

    return call


def flat(state: pj.State, columns: int) -> pj.State:
    return pj.init(jax.random.key(0), jnp.resize(state.particles, (len(state.weights), columns)))


def modules(state: pj.State, risk: pj.Risk) -> Any:
    make = functools.partial(eqx.nn.MLP, risk.data.x.shape[1], "scalar", 4, 1)
    particles, neuron = pj.module_cloud(
        lambda k: make(key=k), pj.step_key(state), len(state.weights)
    )
    return pj.predict(pj.init(jax.random.key(0), particles), risk.data.x, neuron)


GRID = pj.grid(beta=[10, 100], step_size=[0.01, 0.05])
ON_HOST: dict[str, Call] = {
    "init": lambda s, _: pj.init(jax.random.key(0), s.particles.tolist()),
    "module_cloud": modules,
    "sweep": lambda s, r: pj.sweep(s, r, GRID, STEPS),
    "study": lambda s, r: pj.study(lambda _: s, r, GRID, STEPS, seeds=2, progress=False),
    "train and load": saved_and_loaded,
    "duality_gap": lambda s, _: pj.duality_gap(flat(s, 3), pj.Risk(*table(ROWS, 1)), PENALISED),
    "plot.cloud": drawn(lambda s, _: plot.cloud(s)),
    "plot.density": drawn(lambda s, _: plot.density(flat(s, 2))),
    "plot.fitted_curve": drawn(
        lambda s, r: plot.fitted_curve(flat(s, 3), r.data.x[:, 0], r.data.y)
    ),
    "plot.decision_boundary": drawn(
        lambda s, _: plot.decision_boundary(flat(s, 4), table(ROWS, 2)[0], np.arange(ROWS) % 2)
    ),
}


def total(result: Any) -> jax.Array:
    floats = [a for a in jax.tree.leaves(result) if jnp.issubdtype(a.dtype, jnp.floating)]
    return sum(jnp.sum(jnp.sin(a)) for a in floats)


def ways(call: Call, state: pj.State, risk: pj.Risk) -> Iterator[tuple[Callable[[], Any], int]]:
    """Called as it is; jitted; over lanes; and differentiated. Each with its number of lanes."""
    yield functools.partial(call, state, risk), 1
    yield functools.partial(jax.jit(call), state, risk), 1
    lanes = jax.tree.map(lambda a: jnp.stack([a] * LANES), state)
    yield functools.partial(jax.jit(jax.vmap(call, (0, None))), lanes, risk), LANES
    slope = jax.grad(lambda x, state, risk: total(call(state.replace(particles=x), risk)))
    yield functools.partial(jax.jit(slope), state.particles, state, risk), 1


def rows(names: list[str]) -> Iterator[list[Any]]:
    for name in names:
        for size, columns in SIZES:
            times = []
            calls = ways((CALLS | ON_HOST)[name], *problem(size, ROWS, columns - 2))
            for call, lanes in itertools.islice(calls, 1 if name in ON_HOST else None):
                first = seconds(call)
                times.append(f"{1e3 * np.min(race(call, rounds=3)) / lanes:.3g} ({first:.1f})")
            yield [name, f"{size:,} × {columns}", *times]


if __name__ == "__main__":
    print(f"{machine()}; ms a call or a lane, and in brackets the first call's seconds")
    chosen = [
        name for name in CALLS | ON_HOST if any(part in name for part in sys.argv[1:] or [""])
    ]
    print_table(["function", "cloud", "eager", "`jit`", "`vmap`", "`grad`"], rows(chosen))
