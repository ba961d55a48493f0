import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, bowl, normal, problem

import proxjax as pj
from proxjax._internal import blocks
from proxjax.prox import kernel


def assert_matches_differences(function, gradient, inputs, rtol=1e-5):
    """Along one random direction in each input."""
    rng = np.random.default_rng(0)
    for name, value in inputs.items():
        direction = value * rng.normal(size=np.shape(value))
        up, down = (float(function(inputs | {name: value + s * direction})) for s in (1e-5, -1e-5))
        slope = float(np.sum(gradient[name] * direction))
        assert slope == pytest.approx((up - down) / 2e-5, rel=rtol, abs=1e-10), name


@pytest.mark.slow
def test_gradient_through_a_run(x64):
    particles, weights, x, y = problem(dtype=np.float64)

    def outcome(v):
        hyper = pj.Hyper(v["beta"], v["h"], v["epsilon"], v["decay"], v["noise"])
        start = pj.init(KEY, v["particles"], v["weights"], v["mass"])
        state, history = pj.run(
            start, pj.Risk(v["x"], v["y"]), hyper, 7, step_fn=pj.paper_step, every=3
        )
        return history.risk.sum() + jnp.sin(state.particles[:, 0]) @ state.weights, history.skipped

    both = jax.jit(jax.value_and_grad(outcome, has_aux=True))
    inputs = {"particles": particles, "weights": weights, "mass": 1.5, "x": x, "y": y}
    for beta, epsilon, skipped in (20.0, 0.03, False), (1e5, 1e-6, True):
        inputs |= {"beta": beta, "h": 0.01, "epsilon": epsilon, "decay": 0.1, "noise": 0.7}
        inputs = jax.tree.map(np.asarray, inputs)
        (_, skips), gradient = both(inputs)
        assert (skips == skipped).all()
        assert_matches_differences(lambda v: both(v)[0][0], gradient, inputs)


@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.slow
def test_implicit_gradient_of_the_update(x64, monkeypatch, blocked):
    size = 14 if blocked else 13
    if blocked:
        monkeypatch.setattr(kernel, "STORED_ENTRIES", 0)
        monkeypatch.setattr(blocks, "MEMORY_ENTRIES", 4 * size)
    old, weights, *_ = problem(particles=size, dtype=np.float64)
    weights[3] = 0
    old[5] += 50 * blocked  # so far off that distances come from differences

    @jax.jit
    @jax.value_and_grad
    def outcome(v):
        hyper = pj.Hyper(v["beta"], 0.1, v["epsilon"])
        result, _ = pj.prox_update(v["weights"], v["old"], v["new"], v["potential"], hyper)
        return result @ jnp.cos(jnp.arange(size))

    inputs = {"weights": weights, "old": old, "new": old + 0.1, "potential": old[:, 0]}
    inputs = jax.tree.map(np.asarray, inputs | {"beta": 0.5, "epsilon": 0.1})
    assert_matches_differences(lambda v: outcome(v)[0], outcome(inputs)[1], inputs, rtol=1e-4)


def test_a_long_run_is_rematerialised():
    particles, _, x, y = problem(particles=1000, rows=399, features=30)

    def final_risk(beta):
        hyper = pj.Hyper(beta, 0.1)
        return pj.run(pj.init(KEY, particles), pj.Risk(x, y), hyper, 10_000)[1].risk[-1]

    memory = jax.jit(jax.grad(final_risk)).lower(1.0).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 300e6  # 10,000 states would take 2.6 GB


@pytest.mark.parametrize(("size", "epsilon"), [(40, None), (40, 0.06), (700, None)])
@pytest.mark.slow
def test_gradient_through_the_default_steps_weights(x64, size, epsilon):
    def outcome(v):
        hyper = pj.Hyper(v["beta"], v["h"], epsilon, noise_scale=v["noise"])
        start = pj.init(KEY, v["particles"], v["weights"])
        energy = pj.Potential(lambda u: v["stiffness"] * bowl(u))
        state, history = pj.run(start, energy, hyper, 4, every=3)
        return jnp.sin(3 * state.particles[:, 0]) @ state.weights, history.iterations

    inputs = {"particles": normal(size), "weights": 1 + np.arange(size) / size, "stiffness": 1.5}
    inputs = jax.tree.map(np.asarray, inputs | {"beta": 1.0, "h": 0.05, "noise": 1.1})
    both = jax.jit(jax.value_and_grad(outcome, has_aux=True))
    (_, iterations), gradient = both(inputs)
    assert (iterations > (1 if epsilon else 0)).all()
    assert_matches_differences(lambda v: both(v)[0][0], gradient, inputs, rtol=1e-4)


INTERACTIONS = {
    "log": lambda u, v: -jnp.log(jnp.linalg.norm(u - v)),
    "gaussian of a norm": lambda u, v: jnp.exp(-(jnp.linalg.norm(u - v) ** 2)),
    "no second derivative": lambda u, v: jnp.sum(jnp.abs(u - v) ** 1.5),
    "smooth": lambda u, v: jnp.sin(u @ v),
}


@pytest.mark.parametrize("name", INTERACTIONS)
@pytest.mark.slow
def test_gradient_with_a_singular_interaction(x64, name):
    def outcome(v):
        energy = pj.Potential(bowl, lambda a, b: v["strength"] * INTERACTIONS[name](a, b))
        start = pj.init(KEY, v["spread"] * normal(8, 2) + v["centre"])
        hyper = pj.Hyper(v["beta"], 0.02)
        state, history = pj.run(start, energy, hyper, 5, step_fn=pj.langevin_step)
        return jnp.sum(state.particles**2) + history.risk[-1]

    both = jax.jit(jax.value_and_grad(outcome))
    for spread in 1.0, 0.0:  # the latter puts all the particles at one point
        inputs = {"strength": 0.7, "spread": spread, "centre": 0.3, "beta": 2.0}
        inputs = jax.tree.map(np.asarray, inputs)
        assert_matches_differences(lambda v: both(v)[0], both(inputs)[1], inputs)


@pytest.mark.parametrize("optimizer", [optax.scale_by_adam, optax.scale_by_rms, optax.ema])
@pytest.mark.slow
def test_gradient_with_a_dead_unit(x64, optimizer):
    particles, _, x, y = problem(dtype=np.float64)
    particles[0, 1] = -50

    def outcome(v):
        start = pj.init(KEY, v["particles"], optimizer=optimizer(v["momentum"]))
        risk = pj.Risk(x, y, pj.DenseNeuron(jax.nn.relu))
        return pj.run(start, risk, pj.Hyper(v["beta"], v["h"]), 6)[1].risk[-1]

    inputs = {"particles": particles, "momentum": 0.8, "beta": 1e4, "h": 0.01}
    inputs = jax.tree.map(np.asarray, inputs)
    both = jax.jit(jax.value_and_grad(outcome))
    assert_matches_differences(lambda v: both(v)[0], both(inputs)[1], inputs, rtol=1e-4)


@pytest.mark.slow
def test_forward_mode_and_no_noise():
    def final_mean(h):
        start, hyper = pj.init(KEY, np.ones((4, 1))), pj.Hyper(np.inf, h)
        return pj.run(start, pj.Potential(bowl), hyper, 3)[0].particles.mean()

    for derivative in jax.jacfwd, jax.grad:  # of (1 - h)³
        assert derivative(final_mean)(0.1) == pytest.approx(-3 * 0.9**2, rel=1e-5)
