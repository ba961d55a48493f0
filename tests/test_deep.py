import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_identical, problem, setup

import proxjax as pj
from proxjax import deep

OPTIMISED = True


def cloud(seed, features, outputs=None, residual=False):
    neuron, rng = pj.DenseNeuron(outputs=outputs), np.random.default_rng(seed)
    particles = rng.normal(size=(6, neuron.size(features)))
    return deep.Cloud(pj.init(jax.random.key(seed), particles, rng.random(6)), neuron, residual)


def test_one_layer_reduces_to_step():
    sizes, hyper = {"particles": 60, "features": 1}, pj.Hyper(1, 0.1)
    state, risk = setup(**sizes)
    network, info = deep.step(
        deep.init([deep.Cloud(state)]), deep.Risk(*problem(**sizes)[2:]), hyper
    )
    assert not info.skipped
    chex.assert_trees_all_close((network.clouds[0], info), pj.step(state, risk, hyper), rtol=1e-4)


def test_every_layer_against_finite_differences(x64):
    _, _, x, y = problem(dtype=np.float64)
    first, last = eqx.nn.Linear(3, 2, key=KEY), eqx.nn.Linear(2, "scalar", key=KEY)
    layers = [first, jnp.tanh, cloud(1, 2, 2, True), cloud(2, 2, 2, True), cloud(3, 2, 2), last]
    network = deep.init(layers, optax.sgd(0.1))
    risk, parts = jax.jit(deep.Risk(x, y).__call__)(network, KEY)
    assert risk == pytest.approx(np.mean((deep.predict(network, x) - y) ** 2))

    def slope(where):
        direction = np.random.default_rng(0).normal(size=where(network._arrays).shape)
        risks = []
        for size in 1e-6, -1e-6:
            value = where(network._arrays) + size * direction
            moved = eqx.tree_at(lambda n: where(n._arrays), network, value)
            risks.append(float(np.mean((deep.predict(moved, x) - y) ** 2)))
        return direction, pytest.approx((risks[0] - risks[1]) / 2e-6, rel=1e-6)

    for i in 2, 3, 4:
        direction, expected = slope(lambda layers, i=i: layers[i].state.weights)
        assert parts[i][0] @ direction == expected
        direction, expected = slope(lambda layers, i=i: layers[i].state.particles)
        assert np.sum(layers[i].state.weights[:, None] * parts[i][1] * direction) == expected
    for i in 0, 5:
        direction, expected = slope(lambda layers, i=i: layers[i].weight)
        assert np.sum(parts[i].weight * direction) == expected


@pytest.mark.slow
def test_finite_layers_learn_in_a_checkpointed_sweep(tmp_path):
    _, _, x, y = problem()
    network = deep.init([eqx.nn.Linear(3, 1, key=KEY), cloud(1, 1)], optax.adam(0.05))

    def train(steps, path):
        hyper, energy = pj.grid(beta=[1e4, 1e5], step_size=0.1), deep.Risk(x, y)
        return pj.train(network, energy, hyper, steps, step_fn=deep.step, every=50, checkpoint=path)

    networks, history = train(400, None)
    assert np.abs(deep.predict(networks, x) - y).max() < 0.15
    direction = np.asarray(networks.layers[0].weight[0, 0])
    np.testing.assert_allclose(direction / direction[0], 1, atol=0.1)  # y depends on the sum of x
    train(130, tmp_path / "run")
    assert_identical(train(400, tmp_path / "run"), (networks, history))


def test_mistakes_are_named():
    linear = eqx.nn.Linear(3, 1, key=KEY)
    for message, layers, optimizer in [
        ("at least one", [linear], optax.sgd(1)),
        ("different key", [cloud(1, 2, 2), cloud(1, 2)], None),
        ("optimizer", [linear, cloud(1, 1)], None),
        ("optimizer", [linear, cloud(1, 1)], optax.scale_by_adam()),
    ]:
        with pytest.raises(ValueError, match=message):
            deep.init(layers, optimizer)
    with pytest.raises(ValueError, match="residual"):
        deep.predict(deep.init([cloud(1, 3, residual=True)]), problem()[2])


def test_each_finite_layer_may_have_its_own_optimizer():
    layers = [eqx.nn.Linear(3, 2, key=KEY), cloud(1, 2, 2), eqx.nn.Linear(2, "scalar", key=KEY)]
    frozen_first = optax.partition(
        {"frozen": optax.set_to_zero(), "trained": optax.adam(0.1)}, ["frozen", None, "trained"]
    )
    network, _ = deep.step(
        deep.init(layers, frozen_first), deep.Risk(*problem()[2:]), pj.Hyper(9, 0.1)
    )
    assert_identical(network.layers[0], layers[0])
    assert np.abs(network.layers[2].weight - layers[2].weight).min() > 0.05
