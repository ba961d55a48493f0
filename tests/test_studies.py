import chex
import jax
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, assert_identical, bowl, normal, problem, setup

import proxjax as pj

OPTIMISED = True


@pytest.mark.slow
def test_energies_add_and_scale():
    particles, weights, x, y = problem()
    risk, flow = pj.Risk(x, y), pj.Potential(bowl, lambda u, v: u @ v)

    def own(particles, weights, key):
        return flow(particles, weights, key)

    value = jax.jit(lambda energy: energy(particles, weights, KEY))
    expected = jax.tree.map(lambda a, b: a + 0.1 * b, value(risk), value(flow))
    for energy in (
        risk + 0.1 * flow,
        sum([np.float64(0.2) * flow, 2 * risk]) / 2,
        own + (risk - flow * 0.9),
    ):
        chex.assert_trees_all_close(value(energy), expected, atol=1e-6)

    def final_risk(factor):
        return pj.run(setup()[0], risk + factor * flow, HYPER, 1)[1].risk[0]

    np.testing.assert_allclose(jax.grad(final_risk)(0.3), value(flow)[0], rtol=1e-5)


def start(key):
    return pj.init(key, jax.random.normal(key, (12, 5)), optimizer=optax.ema(0.5))


def noisy_risk(noise):
    _, _, x, y = problem()
    return pj.Risk(x, y + noise * normal(20)[:, 0])


def schedule(step):
    return pj.grid(step_size=np.array([0.1, 0.2]) / (1 + step), weight_decay=0.1, beta=[5, 50, 500])


@pytest.mark.slow
def test_each_cell_of_a_study_is_its_own_run(tmp_path):
    def study(steps, levels):
        options = {"seeds": [4, 7], "parameters": {"noise": levels}, "checkpoint": tmp_path / "run"}
        return pj.study(start, noisy_risk, schedule, steps, **options)

    study(3, [0, 0.5])
    with pytest.raises(pj.CheckpointError, match="another run"):
        study(6, [0, 0.6])
    result = study(6, [0, 0.5])
    assert list(result.axes) == ["seed", "step_size", "beta", "noise"]
    assert result.history.risk.shape == (2, 2, 3, 2, 6)
    assert pj.predict(result.state, problem()[2]).shape == (2, 2, 3, 2, 20)
    cell = result.select(noise=0.5, seed=7).select(beta=50, step_size=0.2)
    single = pj.run(
        start(jax.random.key(7)),
        noisy_risk(0.5),
        lambda k: pj.Hyper(50, 0.2 / (1 + k), None, 0.1),
        6,
    )
    chex.assert_trees_all_close(cell.history, single[1], rtol=1e-4)
    with pytest.raises(ValueError, match="none of the axes"):
        result.select(beta=6)


def test_seeds_of_one_state_differ_in_their_noise_and_cross_any_list_of_settings():
    result = pj.study(*setup(), pj.Hyper([1, 2, 2], [0.1, 0.1, 0.2]), 2, seeds=3)
    assert {name: len(axis) for name, axis in result.axes.items()} == {"seed": 3, "setting": 3}
    assert_identical(result.history.risk[0, :, 0], result.history.risk[1, :, 0])
    assert len(set(result.history.risk[..., 1].ravel())) == 9
