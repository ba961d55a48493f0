"""The default step follows the flow, and its weights are masses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, WARM, bowl, crowd, l1, moments, normal, oracle
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist
from sklearn.datasets import load_diabetes

import proxjax as pj
from proxjax.prox import transition

OPTIMISED = True  # these runs are long


def order(state):
    return jnp.abs(state.weights @ jnp.exp(1j * state.particles[:, 0]))


def bessel_order(coupling):
    """The r > 0 with r = I₁(Kr)/I₀(Kr)."""
    return optimize.brentq(
        lambda r: special.i1(coupling * r) / special.i0(coupling * r) - r, 0.1, 1
    )


@pytest.mark.parametrize("coupling", [1.5, 3.0])
@pytest.mark.slow
def test_kuramoto_has_its_transition_where_it_should(coupling):
    energy = pj.Potential(lambda u: 0.0, lambda u, v: -coupling * jnp.cos(u - v))
    start = pj.init(KEY, normal(300))
    _, history = pj.run(start, energy, pj.Hyper(1, 0.02), 700, every=10, record=order)
    expected = bessel_order(coupling) if coupling > 2 else 0
    assert history.record[-20:].mean() == pytest.approx(expected, abs=0.03 if expected else 0.2)


@pytest.mark.slow
def test_keller_segel_spreads_at_its_rate():
    # In the plane, the second moment grows by 4/β - χ in each unit of time.
    energy = pj.Potential(lambda u: 0.0, lambda u, v: 2 * jnp.log(jnp.linalg.norm(u - v)))
    start = pj.init(KEY, normal(400, 2))
    state, _ = pj.run(start, energy, pj.Hyper(1, 0.005), 400, every=400)
    assert moments(state)[1].sum() == pytest.approx(float(moments(start)[1].sum()) + 4, rel=0.2)


def test_a_gaussian_posterior_has_its_variance():
    energy = pj.Potential(lambda u: 50 * bowl(u - 1))
    _, history = pj.run(crowd(300)[0], energy, pj.Hyper(1, 5e-4), 1000, every=50, record=moments)
    assert history.record[1][5:].mean() == pytest.approx(0.02, rel=0.05)
    assert not history.skipped[5:].any()


@pytest.mark.slow
def test_a_network_nears_the_mean_field_optimum_as_it_grows():
    x, beta, decay = normal(30, 2), 100, 0.02
    y = 0.5 * np.tanh(x @ [1.5, -1]) + 0.3 * np.tanh(x @ [0.5, 2])
    plane = np.stack(np.meshgrid(*[np.linspace(-6, 6, 121)] * 2), -1).reshape(-1, 2)
    P = np.tanh(plane @ x.T)

    def gibbs(f):
        return special.softmax(-beta * (2 * P @ (f - y) / 30 + decay * np.sum(plane**2, 1) / 2))

    def slope(f):
        law = gibbs(f)
        return -2 * beta / 30 * np.cov(P.T, aweights=law, ddof=0) - np.eye(30)

    best = optimize.root(lambda f: gibbs(f) @ P - f, y, jac=slope).x
    risk = pj.Risk(x, y, lambda theta, row: jnp.tanh(theta @ row))

    def distance(size):
        _, history = pj.run(
            pj.init(KEY, normal(size, 2)), risk, pj.Hyper(beta, 0.5, weight_decay=decay), 1500,
            every=10, record=lambda s: jnp.mean((pj.predict(s, x, risk.neuron) - best) ** 2),
        )  # fmt: skip
        assert history.risk[50:].mean() == pytest.approx(np.mean((best - y) ** 2), rel=0.1)
        return history.record[50:].mean()

    assert distance(1024) < distance(256) / 2.5


def test_raw_targets_collapse_no_weights():
    x, y = load_diabetes(return_X_y=True)
    x = x / x.std(axis=0)
    state, _ = pj.run(pj.init(KEY, normal(100, 12)), pj.Risk(x, y), pj.Hyper(1e4, 0.2), 1000)
    assert 1 - np.mean((pj.predict(state, x) - y) ** 2) / y.var() > 0.5
    assert pj.effective_sample_size(state) > 50


@pytest.mark.parametrize("optimizer", [None, optax.ema(0.9), optax.scale_by_adam()])
@pytest.mark.slow
def test_large_targets_fit_as_by_langevin_at_any_epsilon(optimizer):
    x = np.linspace(-3, 3, 50)[:, None]
    job = pj.init(KEY, normal(100, 3), optimizer=optimizer), pj.Risk(x, 10 * np.sin(x[:, 0]) + 20)
    grid = pj.grid(beta=[1, 1e2, 1e4], step_size=[0.003, 0.02], epsilon=[1e-9, 1e3])
    (states, ours), (_, plain) = (
        pj.sweep(*job, grid, 300, step_fn=step_fn) for step_fn in (pj.step, pj.langevin_step)
    )
    assert ours.converged.all()
    assert (ours.risk[:, -50:].mean(1) < 1.3 * plain.risk[:, -50:].mean(1)).all()
    assert pj.effective_sample_size(states).min() > 50


@pytest.mark.parametrize("epsilon", [None, 0.1, 0.05, 0.03])
def test_weights_solve_the_stated_problem(x64, strict, epsilon):
    size, h, variance = 80, 0.05, 0.1
    state, energy = crowd(size, 2, weights=1 + np.arange(size), mass=3)
    new, info = pj.step(state, energy, pj.Hyper(1, h, epsilon))
    drifted, moved, weights = (
        np.asarray(a) for a in ((1 - h) * state.particles, new.particles, state.weights)
    )
    Q = np.exp(-cdist(drifted, moved, "sqeuclidean") / (2 * variance))
    expected = np.exp(-cdist(drifted, drifted, "sqeuclidean") / (4 * variance)).sum(axis=1) / 2
    volumes, gate = 1 / Q.sum(axis=0), np.clip((expected - 1 / 2) / 3 - 1, 0, 1)
    own = Q.diagonal() * volumes
    surplus = np.maximum(own / (1 - own) - np.cbrt(own * volumes / expected) / 3, -own)
    fraction = gate * (Q @ volumes) / (Q @ volumes + surplus)
    received = volumes * (Q.T @ (fraction * weights / (Q @ volumes)))
    if epsilon and epsilon < variance:
        temperature = (variance - epsilon) / (2 * h)
        potential = -(epsilon / h + temperature) * np.log(volumes)
        received = oracle(
            fraction * weights, drifted, moved, potential, 1 / temperature, h, epsilon
        )
    assert 0 < gate.mean() < 1
    assert info.converged
    np.testing.assert_allclose(new.weights, (1 - fraction) * weights + received, rtol=1e-9)


@pytest.mark.parametrize(
    ("dimension", "domain"),
    [(1, None), (2, None), (3, None), (3, pj.Sphere()), (2, pj.Box([-1, -1], 1, [True, False]))],
)
@pytest.mark.slow
def test_the_lattice_agrees_with_the_stored_kernel(monkeypatch, dimension, domain):
    start = pj.init(KEY, 0.5 * normal(2100, dimension).clip(-2, 2), domain=domain)
    job = start, pj.Potential(bowl), pj.Hyper(1, 0.01)
    on_lattice = pj.step(*job)[0].weights
    monkeypatch.setitem(transition.MAX_STORED, dimension, 2100)
    jax.clear_caches()
    exact = pj.step(*job)[0].weights
    jax.clear_caches()
    assert l1(on_lattice, exact) < 0.02 * l1(start.weights, exact)


@pytest.mark.slow
def test_a_cloud_wider_than_the_lattice_keeps_each_modes_mass():
    particles = 0.3 * normal(3000, 2) + np.where(np.arange(3000) < 1000, -300, 0)[:, None]
    state, history = pj.run(pj.init(KEY, particles), pj.Potential(lambda u: 0.0), WARM, 10)
    assert not history.skipped.any()
    assert state.weights[:1000].sum() == pytest.approx(1 / 3, rel=1e-5)
    assert state.weights[1000:] @ state.particles[1000:, 0] ** 2 == pytest.approx(
        2 / 3 * 0.59, rel=0.1
    )


@pytest.mark.parametrize(("dimension", "size", "gain"), [(1, 300, 10), (2, 1500, 4)])
@pytest.mark.slow
def test_a_dense_cloud_is_worth_a_larger_one(dimension, size, gain):
    # Langevin's mean has the variance of one particle, over N.
    start, h = pj.init(KEY, normal(size, dimension)), 0.05
    _, history = pj.run(start, pj.Potential(bowl), pj.Hyper(1, h), 1200, every=10, record=moments)
    means, variances = (part[10:] for part in history.record)
    assert np.mean(means**2) < 1 / (gain * size)
    assert variances.mean() == pytest.approx(1 / (1 - h / 2), rel=0.03)


@pytest.mark.parametrize(("dimension", "h", "gain"), [(1, 0.01, 4.4), (1, 0.1, 10), (2, 0.1, 2.8)])
@pytest.mark.slow
def test_a_small_cloud_has_no_bias_to_speak_of(dimension, h, gain):
    variance, seeds = 1 / (1 - h / 2), 96
    x = np.sqrt(variance) * normal(seeds * 100, dimension).reshape(seeds, 100, dimension)

    def observe(state):
        x = state.particles
        return state.weights @ jnp.stack([jnp.mean(x**2, 1), jnp.abs(x[:, 0]) > 2, x[:, 0]], 1)

    job = jax.vmap(pj.init)(jax.random.split(KEY, seeds), x), pj.Potential(bowl), pj.Hyper(1, h)
    history = pj.sweep(*job, round(60 / h), every=10, record=observe)[1]
    square, tail, mean = np.moveaxis(history.record[:, round(0.5 / h) :], -1, 0)
    assert square.mean() == pytest.approx(variance, rel=0.01)
    assert tail.mean() == pytest.approx(2 * stats.norm.sf(2 / np.sqrt(variance)), rel=0.04)
    assert np.mean(mean**2) < variance / (gain * 100)


@pytest.mark.slow
def test_mass_crosses_a_barrier_at_its_rate():
    line = np.linspace(-2.2, 2.2, 1500)
    chain = np.exp(-(((line - 0.04 * line * (line**2 - 1))[:, None] - line) ** 2) / (0.04 / 6))
    law = np.linalg.matrix_power(chain / chain.sum(axis=1, keepdims=True), 4000)[409]
    starts = jax.vmap(pj.init)(jax.random.split(KEY, 96), -np.ones((96, 300, 1)))
    job = starts, pj.Potential(lambda u: (u**2 - 1) ** 2), pj.Hyper(6, 0.01), 4000
    states, _ = pj.sweep(*job, every=4000)
    across = np.sum(states.weights * (states.particles[..., 0] > 0), axis=1)
    assert abs(across.mean() - law @ (line > 0)) < 3 * stats.sem(across) < 0.006


@pytest.mark.parametrize(
    "hyper", [pj.Hyper(np.inf, 0.1), pj.Hyper(1, 0.1, noise_scale=0), pj.Hyper(1e9, 0.1)]
)
def test_without_reach_it_is_langevins_step(hyper):
    (ours, history), (plain, _) = (
        pj.run(*crowd(), hyper, 5, step_fn=step_fn) for step_fn in (pj.step, pj.langevin_step)
    )
    assert history.skipped.all() & history.converged.all()
    np.testing.assert_array_equal(ours.weights, plain.weights)
    np.testing.assert_allclose(ours.particles, plain.particles, rtol=1e-6)


def test_a_cloud_that_becomes_dense_is_noticed():
    _, history = pj.run(pj.init(KEY, 1e3 * normal(100)), pj.Potential(bowl), WARM, 256, every=64)
    assert history.skipped.tolist() == [True, True, False, False]
