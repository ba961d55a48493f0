import json
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, oracle, problem, setup

import proxjax as pj
from proxjax._internal import blocks

# Inputs, and what the code of Teter, Nodozi and Halder computes from them in float64, noise off.
AUTHORS = json.loads(
    (Path(__file__).parent / "fixtures/authors_steps.json").read_text(encoding="utf-8")
)


@pytest.mark.parametrize("case", AUTHORS, ids=lambda case: f"{case['neuron']}-{case['beta']}")
def test_paper_step_equals_the_authors_code(x64, case):
    if case["neuron"] == "tanh":
        energy = pj.Risk(case["x"], case["y"], pj.tanh_neuron)
    else:
        labels = np.eye(10)[np.array(case["y"], int)]
        energy = pj.Risk((case["x"], labels), np.ones(len(labels)), pj.true_class_neuron)
    state = pj.init(KEY, case["particles"], case["weights"], mass=sum(case["weights"]))
    hyper = pj.Hyper(case["beta"], case["step_size"], case["epsilon"], noise_scale=0)
    state, history = pj.run(state, energy, hyper, case["num_steps"], step_fn=pj.paper_step)
    assert history.converged.all()
    np.testing.assert_allclose(state.particles, case["final_particles"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(state.weights, case["final_weights"], rtol=1e-9)


def plain(theta, x):
    return theta[0] * jnp.tanh(theta[2:] @ x + theta[1])


def plain_outputs(theta, x):
    return jnp.tanh(theta[3:] @ x + theta[2]) * theta[:2]


def unfactored(theta, x):
    return jnp.sin(theta[:2] + theta[2:5] @ x) * jnp.cos(theta[5] * x[0])


def scaled(theta, x):
    return -plain_outputs(theta, x) / (2 + theta[0] ** 2) * 3


def quotient(theta, x):
    return theta[:2] / (2 + jnp.tanh(theta[3:] @ x))


def plain_softmax(theta, x):
    return jax.nn.softmax(theta.reshape(2, 3) @ x)


NEURONS = {
    "tanh": (pj.tanh_neuron, plain, 5),
    "plain": (plain, plain, 5),
    "dense outputs": (pj.DenseNeuron(outputs=2), plain_outputs, 6),
    "plain outputs": (plain_outputs, plain_outputs, 6),
    "scaled": (scaled, scaled, 6),
    "quotient": (quotient, quotient, 6),
    "unfactored": (unfactored, unfactored, 6),
    "softmax": (pj.softmax_neuron, plain_softmax, 6),
}


def literal_matrix(neuron, particles, x):
    return jax.vmap(lambda theta: jax.vmap(lambda row: neuron(theta, row))(x))(particles)


@pytest.mark.parametrize("name", NEURONS)
def test_energy_equals_the_formulas_with_U(x64, strict, name):
    neuron, literal, size = NEURONS[name]
    rng = np.random.default_rng(0)
    particles, weights, x = rng.normal(size=(7, size)), rng.random(7), rng.normal(size=(11, 3))
    P = np.asarray(literal_matrix(literal, particles, x))
    y = rng.normal(size=P.shape[1:])
    U, v = P.reshape(7, -1) @ P.reshape(7, -1).T / 11, -2 * P.reshape(7, -1) @ y.ravel() / 11
    f = np.tensordot(weights, P, 1)

    def potential(theta):
        return jnp.sum(literal_matrix(literal, theta, x) * (2 * (f - y) / 11)[None])

    risk = np.sum(y * y) / 11 + v @ weights + weights @ U @ weights
    state = pj.init(KEY, particles, weights, weights.sum())
    chex.assert_trees_all_close(
        (
            neuron(particles[1], x[2]),
            pj.feature_matrix(particles, x, neuron),
            pj.interaction_matrix(P),
            pj.drift_potential(P, y),
            pj.predict(state, x, neuron),
            pj.predict(state, x, neuron, weighted=False),
            tuple(jax.jit(lambda: pj.Risk(x, y, neuron)(particles, weights, KEY))()),
        ),
        (
            P[1, 2],
            P,
            U,
            v,
            f,
            P.mean(0),
            (risk, v + 2 * U @ weights, jax.grad(potential)(particles)),
        ),
        rtol=1e-10,
    )


@pytest.mark.parametrize("paper", [False, True])
def test_step_equals_the_formulas_with_U(x64, strict, paper):
    particles, weights, x, y = problem(dtype=np.float64)

    def potential(left, right):
        P, Q = literal_matrix(plain, left, x), literal_matrix(plain, right, x)
        return (-2 * P @ y + (1 if paper else 2) * (P @ Q.T) @ weights) / len(x)

    gradient = jax.grad(lambda t: potential(t, t if paper else particles).sum())(particles)
    new = particles - 0.1 * (gradient + 0.3 * particles)
    psi = potential(particles, particles) + 0.3 * np.sum(particles**2, axis=1) / 2
    hyper = pj.Hyper(2, 0.1, 0.2, weight_decay=0.3, noise_scale=0)
    step_fn = pj.paper_step if paper else pj.step
    state, info = step_fn(pj.init(KEY, particles, weights), pj.Risk(x, y), hyper)
    np.testing.assert_allclose(state.particles, new, rtol=1e-11)
    # Without noise each mass goes with its own particle.
    expected = oracle(weights, new, particles, psi, 2, 0.1, 0.2) if paper else weights
    np.testing.assert_allclose(state.weights, expected, rtol=1e-9)
    prediction = weights @ literal_matrix(plain, particles, x)
    np.testing.assert_allclose(info.risk, np.mean((prediction - y) ** 2), rtol=1e-12)
    assert (state.step, info.skipped, info.converged) == (1, not paper, True)


def test_step_fits_y_and_not_twice_y():
    state, risk = setup()
    state, history = pj.run(state, risk, pj.Hyper(1e5, 0.3), 1000, every=1000)
    assert history.converged.all()
    np.testing.assert_allclose(pj.predict(state, risk.data.x), risk.data.y, atol=0.06)
    np.testing.assert_allclose(state.weights.sum(), 1, atol=3e-7)


def test_paper_step_on_a_potential_is_caluya_and_halders_recursion(x64):
    particles, weights, _, _ = problem(dtype=np.float64)
    state = pj.init(KEY, particles, weights)
    new, info = pj.paper_step(state, pj.Potential(bowl), pj.Hyper(2, 0.1, 0.2))
    psi = 2 * np.sum(particles**2, axis=1)
    expected = oracle(weights, particles, new.particles, psi, 2, 0.1, 0.2)
    np.testing.assert_allclose(new.weights, expected, rtol=1e-9)
    assert info.converged


def bowl(theta):
    return 2 * theta @ theta


@pytest.mark.parametrize(
    ("optimizer", "cooling"), [(None, 1), (optax.ema(0.5), 1), (optax.trace(0.5), 2)]
)
@pytest.mark.slow
def test_stationary_variance(optimizer, cooling):
    state = pj.init(KEY, np.zeros((20_000, 1)), optimizer=optimizer)
    hyper = pj.Hyper(beta=5, step_size=1e-3, noise_scale=2)
    state, _ = pj.run(state, pj.Potential(bowl), hyper, 1000, step_fn=pj.langevin_step, every=1000)
    assert state.particles.var() == pytest.approx(2**2 / (4 * 5 * cooling), rel=0.04)
    assert np.ptp(state.weights) == 0


def test_euler_maruyama_is_its_formula():
    particles, gradient = np.ones((4, 3)), np.full((4, 3), 2)
    moved = pj.euler_maruyama(KEY, particles, gradient, pj.Hyper(8, 0.25, noise_scale=3))
    np.testing.assert_allclose(moved, 0.5 + 0.75 * jax.random.normal(KEY, (4, 3)), atol=1e-6)


def test_adam_on_the_drift_equals_optax():
    particles, weights, x, y = problem()
    risk, adam = pj.Risk(x, y), optax.adam(0.05)
    state = pj.init(KEY, particles, weights, optimizer=optax.scale_by_adam())
    state, _ = pj.run(state, risk, pj.Hyper(1, 0.05, noise_scale=0), 5, step_fn=pj.langevin_step)
    moments = adam.init(particles)
    for _ in range(5):
        updates, moments = adam.update(risk(particles, weights, KEY)[2], moments)
        particles = particles + updates
    np.testing.assert_allclose(state.particles, particles, atol=1e-5)


def test_class_numbers_equal_one_hot_labels():
    particles, weights, x, _ = problem()
    neuron, labels = pj.DenseNeuron(outputs=2), np.arange(20) % 2
    by_number = pj.Risk(x[:, :2], labels, neuron, optax.softmax_cross_entropy_with_integer_labels)
    one_hot = pj.Risk(x[:, :2], np.eye(2, dtype=int)[labels], neuron, optax.softmax_cross_entropy)
    results = (jax.jit(risk.__call__)(particles, weights, KEY) for risk in (by_number, one_hot))
    chex.assert_trees_all_close(*results, atol=1e-6)


def evaluate(risk, key=KEY):
    return jax.jit(lambda risk, key: risk(*problem()[:2], key))(risk, key)


def test_sample_weights_equal_repeated_rows():
    _, _, x, y = problem()
    counts = np.arange(20) % 3
    repeated = pj.Risk(x.repeat(counts, axis=0), y.repeat(counts))
    weighted = pj.Risk(x, y, sample_weight=counts)
    chex.assert_trees_all_close(evaluate(weighted), evaluate(repeated), atol=1e-6)


def test_minibatches_are_unbiased():
    _, _, x, y = problem()
    whole, batched = (pj.Risk(x, y, sample_weight=np.arange(20), batch_size=b) for b in (None, 5))
    draws = jax.vmap(evaluate, (None, 0))(batched, jax.random.split(KEY, 20_000))
    assert draws[0].std() > 0.05
    chex.assert_trees_all_close(
        jax.tree.map(lambda a: a.mean(0), draws), evaluate(whole), atol=0.02
    )


@pytest.mark.slow
def test_blocks_that_do_not_divide_the_rows(monkeypatch):
    particles, weights, x, y = problem(rows=53)
    state, risk = pj.init(KEY, particles, weights), pj.Risk(x, y)

    def outcomes():
        jax.clear_caches()
        steps = [step_fn(state, risk, HYPER) for step_fn in (pj.step, pj.paper_step)]
        return steps, pj.predict(state, x)

    whole = outcomes()
    monkeypatch.setattr(blocks, "MEMORY_ENTRIES", 12 * 5)
    assert blocks.block_rows(53, 12) == 5
    chex.assert_trees_all_close(outcomes(), whole, atol=1e-6)


def test_module_as_neuron():
    def make(key):
        return eqx.nn.MLP(3, "scalar", 4, 2, activation=jnp.tanh, key=key)

    particles, neuron = pj.module_cloud(make, KEY, 12)
    _, _, x, y = problem()
    expected = jax.vmap(make(jax.random.split(KEY, 12)[5]))(x)
    np.testing.assert_allclose(pj.feature_matrix(particles, x, neuron)[5], expected, atol=1e-6)
    assert neuron == pj.module_cloud(make, jax.random.key(1), 12)[1]  # so it does not recompile
    _, history = pj.run(pj.init(KEY, particles), pj.Risk(x, y, neuron), pj.Hyper(1e5, 0.1), 300)
    assert history.risk[-1] < history.risk[0] / 20


def test_float32_particles_stay_float32_when_float64_is_on(x64, strict):
    particles, _, x, y = problem()
    state, info = pj.step(pj.init(KEY, particles), pj.Risk(x.astype(float), y.tolist()), HYPER)
    assert state.particles.dtype == state.weights.dtype == info.risk.dtype == np.float32


def test_one_particle():
    state, info = pj.step(pj.init(KEY, np.ones((1, 5)), mass=3), setup()[1], HYPER)
    assert (state.weights[0], info.converged, info.skipped) == (3, True, True)


@pytest.mark.parametrize("baseline", ["in_jax", "in_torch"])
def test_the_benchmarks_baseline_equals_paper_step(baseline):
    pytest.importorskip(baseline.removeprefix("in_"))
    from benchmarks import literal

    literal.check("wdbc", getattr(literal, baseline))
