import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_identical, crowd, normal, setup

import proxjax as pj

OPTIMISED = True


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
@pytest.mark.slow
def test_it_learns_sooner_and_is_stable_wherever_langevin_is(activation):
    x = normal(200, 3)
    risk = pj.Risk(x, np.sin(2 * x[:, 0]) * x[:, 1], pj.DenseNeuron(activation))
    job = (
        pj.init(KEY, normal(64, 5, seed=1)),
        risk,
        pj.grid(beta=1e5, step_size=2.0 ** np.arange(-5, 3)),
    )
    states, ours = pj.sweep(*job, 600, step_fn=pj.conic_step)
    _, plain = pj.sweep(*job, 600, step_fn=pj.langevin_step)
    stable = plain.risk[:, -1] < plain.risk[:, 0]
    assert (ours.risk[stable, -50:].mean(axis=1) < ours.risk[stable, 0]).all()
    assert np.nanmin(ours.risk[:, :200]) < np.nanmin(plain.risk)
    np.testing.assert_allclose(states.weights[stable].sum(axis=1), 1, rtol=1e-5)


@pytest.mark.slow
def test_the_dying_become_copies_with_their_optimizers_state():
    weights = np.where(np.arange(300) < 3, 0, 1 + np.arange(300))
    start = pj.init(KEY, normal(300, 6), weights, mass=2, optimizer=optax.scale_by_adam())
    state, _ = pj.conic_step(start, crowd()[1], pj.Hyper(np.inf, 1e-6))
    np.testing.assert_array_equal(state.optimizer_state.mu[:3], state.optimizer_state.mu[-3:])
    np.testing.assert_allclose(state.particles[:3], state.particles[-3:], atol=1e-3)
    assert (state.particles[:3] != state.particles[-3:]).any(axis=1).all()
    np.testing.assert_allclose(state.weights[:3], start.weights[-3:] / 2, rtol=1e-3)
    assert state.weights.sum() == pytest.approx(2)


@pytest.mark.slow
def test_copies_part_without_noise():
    # One neuron cannot fit this, so the copies of the only one with weight must go their own ways.
    x = np.linspace(-3, 3, 50)[:, None]
    start = pj.init(KEY, normal(16, 3), np.arange(16) == 0)
    job = start, pj.Risk(x, np.sin(2 * x[:, 0])), pj.Hyper(np.inf, 0.2), 3000
    state, history = pj.run(*job, step_fn=pj.conic_step)
    assert len(np.unique(state.particles, axis=0)) == 16
    assert history.risk[-1] < history.risk[0] / 20


@pytest.mark.slow
@pytest.mark.parametrize("places", [np.linspace(0, 1, 20), np.full(20, 0.5)])
def test_a_free_mass_recovers_spikes(tmp_path, places):
    def blur(theta, x):
        return jnp.exp(-((x[0] - theta[0]) ** 2) / 0.02)

    x = np.linspace(0, 1, 100)[:, None]
    y = sum(m * np.exp(-((x[:, 0] - at) ** 2) / 0.02) for m, at in [(2, 0.3), (0.7, 0.65)])
    start = pj.init(KEY, places[:, None], domain=pj.Box(0, 1), free_mass=True)
    job = start, pj.Risk(x, y, blur), pj.Hyper(np.inf, 0.02), 3000
    state, _ = pj.train(*job, step_fn=pj.conic_step, checkpoint=tmp_path / "run")
    left = state.particles[:, 0] < 0.5
    for side, mass, place in (left, 2, 0.3), (~left, 0.7, 0.65):
        assert state.weights[side].sum() == pytest.approx(mass, rel=0.005)
        assert state.weights[side] @ state.particles[side, 0] / mass == pytest.approx(place, 0.005)
    assert state.mass == pytest.approx(2.7, rel=0.005)
    assert pj.load(tmp_path / "run")[0].free_mass


def test_a_free_mass_may_vanish():
    start, cost = pj.init(KEY, normal(10), free_mass=True), pj.Potential(lambda u: 1 + u @ u)
    state, history = pj.run(start, cost, pj.Hyper(np.inf, 0.1), 500, step_fn=pj.conic_step)
    assert history.converged.all()
    assert 0 < state.mass < 1e-15


@pytest.mark.parametrize(
    "step_fn", [pj.conic_step, pj.kinetic_step, pj.metropolis_step, pj.birth_death_step]
)
@pytest.mark.slow
def test_sweeps_checkpoints_and_gradients(tmp_path, step_fn):
    grid = pj.grid(beta=1e3, step_size=0.1, friction=[0.5, 2])
    pj.train(*setup(), grid, 7, step_fn=step_fn, checkpoint=tmp_path / "run")
    resumed = pj.train(*setup(), grid, 20, step_fn=step_fn, checkpoint=tmp_path / "run")
    assert_identical(resumed, pj.sweep(*setup(), grid, 20, step_fn=step_fn))
    assert_identical(pj.load(tmp_path / "run"), resumed)

    def final_risk(h):
        return pj.run(*setup(), pj.Hyper(1e3, h), 3, step_fn=step_fn)[1].risk[-1]

    slope = (final_risk(0.0101) - final_risk(0.0099)) / 0.0002
    chex.assert_trees_all_close(jax.grad(final_risk)(0.01), slope, rtol=0.03)
