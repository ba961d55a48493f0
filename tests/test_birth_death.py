import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_identical, crowd, moments, normal, setup

import proxjax as pj

OPTIMISED = True


@pytest.mark.parametrize("size", [300, 3000])
@pytest.mark.slow
def test_it_finds_the_masses_across_a_barrier_that_langevin_does_not_cross(size):
    def well(u):
        return 12 * (u**2 - 1) ** 2 + 0.5 * u

    line = np.linspace(-2, 2, 4001)
    law = np.exp(-well(line)) / np.exp(-well(line)).sum()
    start = pj.init(KEY, np.where(np.arange(size) % 10, 1, -1)[:, None] + 0.1 * normal(size))

    def observe(state):
        x = state.particles[:, 0]
        return jnp.stack([state.weights @ (x > 0), state.weights @ (jnp.abs(x) - 1) ** 2])

    job = start, pj.Potential(well), pj.Hyper(1, 1e-3), 2000
    ours, plain = (
        pj.run(*job, step_fn=step_fn, every=50, record=observe)[1].record[20:].mean(axis=0)
        for step_fn in (pj.birth_death_step, pj.langevin_step)
    )
    assert ours[0] == pytest.approx(law @ (line > 0), abs=0.02)
    assert ours[1] == pytest.approx(law @ (np.abs(line) - 1) ** 2, rel=0.1)
    assert plain[0] > 0.85


@pytest.mark.parametrize("dimension", [1, 2, 3, 10])
@pytest.mark.slow
def test_it_keeps_a_gaussian(dimension):
    job = (*crowd(500, dimension), pj.Hyper(1, 0.01), 1500)
    _, history = pj.run(*job, step_fn=pj.birth_death_step, every=10, record=moments)
    assert history.record[1][50:].mean() == pytest.approx(1, rel=0.07)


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
    states, ours = pj.sweep(*job, 600, step_fn=pj.birth_death_step)
    _, plain = pj.sweep(*job, 600, step_fn=pj.langevin_step)
    stable = plain.risk[:, -1] < plain.risk[:, 0]
    assert (ours.risk[stable, -50:].mean(axis=1) < ours.risk[stable, 0]).all()
    assert np.nanmin(ours.risk[:, :200]) < np.nanmin(plain.risk)
    np.testing.assert_allclose(states.weights[stable].sum(axis=1), 1, rtol=1e-5)


def test_the_dying_become_copies_with_their_optimizers_state():
    weights = np.where(np.arange(300) < 3, 0, 1 + np.arange(300))
    start = pj.init(KEY, normal(300, 6), weights, mass=2, optimizer=optax.scale_by_adam())
    state, _ = pj.birth_death_step(start, crowd()[1], pj.Hyper(np.inf, 1e-6))
    for rows in state.particles, state.optimizer_state.mu:
        np.testing.assert_array_equal(rows[:3], rows[-3:])
    np.testing.assert_allclose(state.weights[:3], start.weights[-3:] / 2, rtol=1e-3)
    assert state.weights.sum() == pytest.approx(2)


@pytest.mark.parametrize("step_fn", [pj.birth_death_step, pj.kinetic_step])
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
