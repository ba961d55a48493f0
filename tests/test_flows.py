"""Gradient flows against closed forms. Tolerances are about four standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, l1
from scipy import stats

import proxjax as pj


def normal(size, mean=0.0, spread=1.0, dimension=1):
    return np.random.default_rng(0).normal(mean, spread, (size, dimension))


def bowl(theta):
    return theta @ theta / 2


@pytest.mark.slow
def test_the_papers_weights_are_the_density():
    start = normal(400, 5, 0.2)
    state = pj.init(KEY, start, stats.norm.pdf(start[:, 0], 5, 0.2))
    state, history = pj.run(
        state, pj.Potential(bowl), pj.Hyper(1, 1e-3), 2000, step_fn=pj.paper_step, every=2000
    )
    exact = stats.norm(5 * np.exp(-2), np.sqrt(1 - 0.96 * np.exp(-4)))
    x = np.asarray(state.particles[:, 0])
    density = exact.pdf(x) / exact.pdf(x).sum()
    assert history.converged.all()
    assert stats.kstest(x, exact.cdf).pvalue > 1e-3
    assert l1(state.weights, density) < 0.2 < 0.3 < l1(1 / 400, density)


def test_double_well_reaches_its_gibbs_density():
    def well(theta):
        return (theta**2 - 1) ** 2 + theta / 4

    state = pj.init(KEY, normal(4000, 1, 0.1))
    hyper = pj.Hyper(1.5, 2e-3)
    state, _ = pj.run(state, pj.Potential(well), hyper, 10_000, step_fn=pj.langevin_step)
    grid = np.linspace(-3, 3, 6001)
    cdf = np.cumsum(np.exp(-1.5 * well(grid)))
    assert (
        stats.kstest(state.particles[:, 0], lambda x: np.interp(x, grid, cdf / cdf[-1]))[1] > 1e-3
    )


@pytest.mark.slow
def test_mckean_vlasov_moments():
    a, b, beta, size = 1.0, 2.0, 0.5, 1000
    energy = pj.Potential(lambda t: a * t @ t / 2, lambda t, s: b * (t - s) @ (t - s) / 2)
    start = normal(size, 5, 3)
    _, history = pj.run(
        pj.init(KEY, start), energy, pj.Hyper(beta, 4e-3), 300, step_fn=pj.langevin_step, every=50,
        record=lambda state: (state.particles.mean(), state.particles.var()),
    )  # fmt: skip
    t, limit = 4e-3 * np.asarray(history.step), 1 / ((a + b) * beta)
    variance = limit + (start.var() - limit) * np.exp(-2 * (a + b) * t)
    np.testing.assert_allclose(history.record[0], start.mean() * np.exp(-a * t), atol=0.18)
    np.testing.assert_allclose(history.record[1], variance, rtol=0.18)


def test_potential_is_the_first_variation(x64, strict):
    def lopsided(a, b):
        return jnp.sin(a @ b + a[0])

    particles, weights = normal(6, dimension=2), np.arange(1.0, 7)

    def total(particles, weights):
        W = jax.vmap(jax.vmap(lopsided, (None, 0)), (0, None))(particles, particles)
        return weights @ jax.vmap(bowl)(particles) + weights @ W @ weights / 2

    value, potential, gradient = jax.jit(pj.Potential(bowl, lopsided).__call__)(
        particles, weights, KEY
    )
    expected, slopes = jax.jit(jax.value_and_grad(total, (0, 1)))(particles, weights)
    np.testing.assert_allclose(value, expected)
    np.testing.assert_allclose(potential, slopes[1])
    np.testing.assert_allclose(gradient, np.asarray(slopes[0]) / weights[:, None])


def test_a_singular_interaction_leaves_out_the_self_term():
    coulomb = pj.Potential(lambda theta: 0, lambda a, b: 1 / jnp.linalg.norm(a - b))
    value, potential, gradient = jax.jit(coulomb.__call__)(
        np.array([[0.0], [2.0]]), np.ones(2), KEY
    )
    assert (value, potential.tolist(), gradient.tolist()) == (0.5, [0.5, 0.5], [[0.25], [-0.25]])


@pytest.mark.parametrize("dimension", [1, 3])
@pytest.mark.slow
def test_free_energy_of_a_gaussian(dimension):
    state = pj.init(KEY, normal(5000, 1, 0.5, dimension))
    entropy = dimension / 2 * np.log(2 * np.pi * np.e * 0.25)
    exact = (1 + 0.2) * dimension * (1 + 0.25) / 2 - entropy / 2
    estimate = pj.free_energy(state, pj.Potential(bowl), pj.Hyper(2, 1, weight_decay=0.2))
    assert estimate == pytest.approx(exact, abs=0.07)


def test_effective_sample_size():
    for weights, expected in ([1, 1, 1, 1], 4), ([0, 0, 5, 0], 1), ([3, 1, 0, 0], 1.6):
        state = pj.init(KEY, np.zeros((4, 1)), weights, mass=1e-30)
        assert pj.effective_sample_size(state) == pytest.approx(expected)


def test_free_energy_refuses_a_batch_of_states():
    states = jax.vmap(pj.init, (None, 0))(KEY, np.zeros((2, 3, 1)))
    with pytest.raises(ValueError, match="one cloud"):
        pj.free_energy(states, pj.Potential(bowl), pj.Hyper(1, 1))
