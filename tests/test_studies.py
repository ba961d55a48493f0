import pickle
from pathlib import Path

import chex
import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, assert_identical, bowl, normal, problem, setup

import proxjax as pj
from proxjax import deep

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


def wide(key, width, d):
    return pj.init(key, jax.random.normal(key, (width, d + 2)))


def sized_risk(n, d, noise):
    x = normal(n, d)
    return pj.Risk(x, x[:, 0] + noise * normal(n, seed=1)[:, 0])


def paced(d):
    return pj.grid(beta=[10, 100], step_size=0.1 / d)


def weights_and_size(state):
    return {"weights": state.weights, "n": state.extra["n"]}


@pytest.mark.slow
def test_sizes_are_parameters_like_any_other(tmp_path):
    parameters = {"width": [4, 6], "noise": [0.0, 0.5], "n": [5, 7], "d": [2]}
    options = {
        "seeds": 2,
        "at": [1, 3],
        "record": weights_and_size,
        "checkpoint": tmp_path / "a.npz",
    }
    result = pj.study(wide, sized_risk, paced, 3, parameters=parameters, **options)
    assert list(result.axes) == ["seed", "beta", "width", "noise", "n", "d"]
    assert result.history.risk.shape == (2, 2, 2, 2, 2, 1, 2)
    assert len(list(tmp_path.glob("*.npz"))) == 4  # the noise is traced, and needs no sweep
    assert result.select(width=6).state.particles.shape == (2, 2, 2, 2, 1, 6, 4)

    where = {"seed": 1, "beta": 100, "width": 6, "noise": 0.5, "n": 5, "d": 2}
    state, history = pj.run(
        wide(jax.random.key(1), 6, 2), sized_risk(5, 2, 0.5), pj.Hyper(100, 0.05), 3
    )
    np.testing.assert_allclose(result.select(**where).state.particles, state.particles, atol=1e-5)
    frame = result.to_frame()
    assert len(frame) == result.history.risk.size
    assert (frame["n"] == frame["record/n"]).all()
    assert (frame["weights"].map(len) == frame["width"]).all()
    rows = frame.query(" and ".join(f"{name} == {value}" for name, value in where.items()))
    assert rows["step"].tolist() == [1, 3]
    np.testing.assert_allclose(rows["risk"], history.risk[::2], rtol=1e-5)


@pytest.mark.slow
def test_a_start_may_close_over_a_parameter_and_one_failure_loses_no_other_run():
    def start(key, gain):
        return pj.init(key, [[1.0]], optimizer=optax.scale(gain))

    job = start, pj.Potential(bowl), pj.Hyper(np.inf, 0.1), 20
    with pytest.warns(RuntimeWarning, match="gain=1000000"):
        result = pj.study(*job, parameters={"gain": [1, 2, 1e6]})
    np.testing.assert_allclose(result.history.risk[0, :2, -1], np.array([0.9, 0.8]) ** 38 / 2, 1e-4)
    assert np.isnan(result.history.risk[0, 2, -1])
    assert (result.to_frame().groupby("step").size() == 3).all()
    assert result.select(gain=2).state.particles[0] == pytest.approx(0.8**20, rel=1e-4)


def stack(key, width=4):
    first, second = jax.random.split(key)
    cloud = deep.Cloud(pj.init(first, jax.random.normal(first, (width, 4))))
    return deep.init([eqx.nn.Linear(3, 2, key=second), lambda x: 2 * x, cloud], optax.adam(0.1))


@pytest.mark.slow
def test_a_study_of_deep_networks():
    def risk(scale):
        return deep.Risk(problem()[2], scale * problem()[3])

    options = {"seeds": 2, "step_fn": deep.step}
    result = pj.study(
        stack, risk, HYPER, 3, parameters={"width": [3, 4], "scale": [1, 2]}, **options
    )
    network, history = pj.run(stack(jax.random.key(1), 3), risk(2), HYPER, 3, step_fn=deep.step)
    cell = result.select(seed=1, width=3, scale=2)
    np.testing.assert_allclose(cell.history.risk, history.risk, rtol=1e-5)
    x = problem()[2]
    np.testing.assert_allclose(deep.predict(cell.state, x), deep.predict(network, x), atol=1e-5)
    risks = pj.study(stack(KEY), risk(1), HYPER, 2, **options).history.risk
    assert risks[0, 0] == risks[1, 0]
    assert risks[0, 1] != risks[1, 1]

    def hiding(key):
        shift = jax.random.normal(key, (3,))
        return deep.init([lambda x: x + shift, deep.Cloud(pj.init(key, problem()[0]))])

    with pytest.raises(ValueError, match="same functions for every key"):
        pj.study(hiding, risk(1), HYPER, 2, **options)


@pytest.mark.parametrize("name", ["", "langevin_", "kinetic_", "birth_death_", "conic_", "paper_"])
def test_a_deep_network_is_told_which_step_it_needs(name):
    job = deep.init([deep.Cloud(setup()[0])]), deep.Risk(*problem()[2:]), HYPER, 1
    with pytest.raises(TypeError, match=r"step_fn=deep\.step"):
        pj.study(*job, step_fn=getattr(pj, f"{name}step"))


@pytest.mark.slow
def test_a_study_that_was_pickled_by_0_5_0_opens_and_goes_on():
    result = pickle.loads((Path(__file__).parent / "fixtures/study-0.5.0.pkl").read_bytes())
    assert len(result.to_frame()) == 4
    state, _ = pj.run(result.select(seed=1).state, pj.Potential(bowl), HYPER, 2)
    assert state.step == 4
    np.testing.assert_allclose(np.linalg.norm(state.particles, axis=1), 1, rtol=1e-6)


@pytest.mark.slow
def test_parameters_mean_what_they_do_in_python():
    def energy(k, n):
        return pj.Potential(lambda u: 10**-k + 1e10 / n**2)

    def cloud(width, key):
        return pj.init(key, np.zeros((width, 1)))

    parameters = {"k": [1, 2], "n": [100_000], "width": np.array([2.0])}
    result = pj.study(cloud, energy, HYPER, 1, parameters=parameters, record=lambda s, width: width)
    np.testing.assert_allclose(result.history.risk.ravel(), [1.1, 1.01], rtol=1e-6)
    assert result.to_frame()["record"].tolist() == [2, 2]
    with pytest.raises(ValueError, match="hyper must take step and parameters"):
        pj.study(cloud, energy, lambda decay, k: HYPER, 1, parameters=parameters)


@pytest.mark.slow
def test_an_energy_may_draw_its_data_for_each_seed():
    def energy(seed, scale):
        return pj.Potential(lambda u: scale * np.random.default_rng(seed).normal())

    result = pj.study(setup()[0], energy, HYPER, 1, seeds=[3, 5], parameters={"scale": [1.0, 0.5]})
    assert list(result.axes) == ["seed", "scale"]
    expected = np.outer([np.random.default_rng(seed).normal() for seed in (3, 5)], [1, 0.5])
    np.testing.assert_allclose(result.history.risk[..., 0], expected, rtol=1e-6)


def test_a_parameter_that_nothing_takes_is_refused():
    with pytest.raises(ValueError, match="'nois', which no start, energy or hyper takes"):
        pj.study(start, noisy_risk, HYPER, 1, parameters={"nois": [1]})
