"""A step of one's own, from public names alone."""

import ast
import pickle
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, WARM, assert_identical, crowd, lane

import proxjax as pj

OPTIMISED = True
GRID = pj.grid(beta=2, step_size=0.05, extra={"rate": [0, 0.5]})


def restarting_step(state, energy, hyper, solver=None):
    risk, _, gradient = pj.variation(state, energy, hyper)
    state, _ = pj.move(state, gradient, hyper)
    restart = jax.random.bernoulli(pj.step_key(state), hyper.extra["rate"], state.weights.shape)
    ages = jnp.where(restart, 0, state.extra.get("ages", like=state.weights) + 1)
    state = pj.advance(state, particles=state.particles * ~restart[:, None], extra={"ages": ages})
    return state, pj.StepInfo(risk, extra={"restarts": restart.sum()})


@pytest.mark.slow
def test_it_works_in_every_driver(tmp_path):
    options = {"step_fn": restarting_step, "every": 2}
    states, history = pj.sweep(*crowd(), GRID, 12, **options)
    assert (states.extra["ages"][0] == 12).all()
    assert history.extra["restarts"][0].sum() == 0
    assert history.extra["restarts"][1].mean() == pytest.approx(30, abs=6)
    assert len(set(history.extra["restarts"][1].tolist())) > 1

    pj.train(*crowd(), GRID, 5, checkpoint=tmp_path / "run", **options)
    assert_identical(
        pj.train(*crowd(), GRID, 12, checkpoint=tmp_path / "run", **options), (states, history)
    )
    assert_identical(pj.load(tmp_path / "run"), (states, history))
    other = GRID.replace(extra={"rate": [0, 0.6]})
    with pytest.raises(pj.CheckpointError, match="extra/rate differs"):
        pj.train(*crowd(), other, 12, checkpoint=tmp_path / "run", **options)

    for step_fn in restarting_step, pj.compile_step(restarting_step):
        state, energy = crowd()
        for _ in range(12):
            state, _ = step_fn(state, energy, lane(GRID, 1))
        chex.assert_trees_all_close(state, lane(states, 1), atol=1e-5)


def test_a_schedule_reaches_its_settings():
    def schedule(step):
        return WARM.replace(extra={"rate": step >= 3})

    _, history = pj.run(*crowd(), schedule, 5, step_fn=restarting_step)
    assert history.extra["restarts"].tolist() == [0, 0, 0, 60, 60]


def test_streams_are_independent():
    state = pj.init(KEY, np.zeros((4000, 1)))
    keys = [pj.step_key(s, name) for s in (state, pj.advance(state)) for name in ("", "a")]
    draws = [pj.step_noise(state)[:, 0], *(jax.random.normal(key, (4000,)) for key in keys)]
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 0.07


@pytest.mark.parametrize(
    ("message", "step_fn"),
    [
        ("count its step", lambda s, *_: (s.replace(particles=-s.particles), pj.StepInfo(0))),
        ("StepInfo", lambda s, *_: (pj.advance(s), {"risk": 0})),
        ("StepInfo", lambda s, *_: (pj.advance(s), pj.ProxInfo(0, True))),
        (r"\(state, info\)", lambda s, *_: pj.advance(s)),
        ("one risk", lambda s, *_: (pj.advance(s), pj.StepInfo(s.weights))),
        ("weights goes from", lambda s, *_: (pj.advance(s, weights=s.weights[1:]), pj.StepInfo(0))),
        ("did not count", lambda s, *_: (s.replace(step=s.step * 1), pj.StepInfo(0))),
        ("negative", lambda s, *_: (pj.advance(s, weights=-s.weights), pj.StepInfo(0))),
    ],
)
def test_mistakes_are_named(message, step_fn):
    with pytest.raises((TypeError, ValueError, pj.TrainingError), match=message):
        pj.train(*crowd(), WARM, 3, step_fn=step_fn)


@pytest.mark.parametrize("step_fn", [pj.step, pj.paper_step])
@pytest.mark.slow
def test_steps_compose_with_scan_and_pickle(step_fn):
    state, energy = crowd()
    step_fn = pickle.loads(pickle.dumps(step_fn))
    end, _ = jax.lax.scan(lambda state, _: step_fn(state, energy, hyper=WARM), state, length=4)
    chex.assert_trees_all_close(end, pj.run(state, energy, WARM, 4, step_fn=step_fn)[0], atol=1e-6)


LAYERS = [
    ["_internal"], ["domains"], ["state", "hyper"], ["randomness", "mobility"], ["networks"],
    ["energies"], ["prox"], ["steps"], ["trajectory"], ["training"],
    ["diagnostics", "deep", "studies"], ["plot"], ["tabular"], ["sklearn", "experiments"],
    ["__init__", "__main__"],
]  # fmt: skip


def test_imports_point_one_way():
    rank = {name: level for level, names in enumerate(LAYERS) for name in names}
    root = Path(pj.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("proxjax"):
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert other == own or rank[other] < rank[own], (path.name, other)
