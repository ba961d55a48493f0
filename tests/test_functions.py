"""Functions are values: what they hold is read afresh, traced, and no cause to recompile."""

import dataclasses
import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, compilations, problem, setup

import proxjax as pj

STILL = pj.Hyper(np.inf, 0.5)
STIFFNESS = 1.0


def start():
    return pj.init(KEY, np.ones((4, 2)))


class Well(eqx.Module):
    centre: jax.Array

    def __call__(self, u):
        return jnp.sum((u - self.centre) ** 2) / 2


@dataclasses.dataclass
class PlainWell:
    centre: jax.Array
    __call__ = Well.__call__


@pytest.mark.parametrize("make", [Well, PlainWell, lambda c: lambda u: Well(c)(u)])
def test_gradients_reach_what_a_function_holds(make):
    def final_mean(centre):
        return pj.run(start(), pj.Potential(make(centre)), STILL, 1)[0].particles.mean(0).sum()

    assert final_mean(jnp.zeros(2)) == 1
    with compilations() as seen:
        assert (
            float(
                np.sum(
                    pj.run(start(), pj.Potential(make(np.ones(2))), STILL, 1)[0].particles.tolist()
                )
            )
            == 8
        )
    assert not seen
    np.testing.assert_array_equal(jax.grad(final_mean)(jnp.zeros(2)), [0.5, 0.5])


def test_modules_as_every_function():
    state, (_, _, x, y) = setup()[0], problem()
    for seed in range(2):
        mlp = eqx.nn.MLP(5, "scalar", 4, 1, key=jax.random.key(seed))
        energy = pj.Potential(mlp)
        _, info = jax.jit(pj.step)(state, energy, HYPER)
        np.testing.assert_allclose(info.risk, state.weights @ jax.vmap(mlp)(state.particles), 1e-5)

    class Scaled(eqx.Module):
        scale: jax.Array

        def __call__(self, theta, row):
            return pj.tanh_neuron(theta, self.scale * row)

    neuron = Scaled(jnp.array([1.0, 2, 3]))
    trained, _ = pj.run(state, pj.Risk(x, y, neuron), HYPER, 3)
    expected = pj.predict(pj.run(state, pj.Risk(x * [[1, 2, 3]], y), HYPER, 3)[0], x * [[1, 2, 3]])
    np.testing.assert_allclose(pj.predict(trained, x, neuron), expected, atol=1e-6)


def global_stiffness():
    return STIFFNESS


class Settings:
    stiffness = 1.0

    @property
    def value(self):
        return self.stiffness


def holders(monkeypatch):
    """Ways to read a number from outside, each with the way to change it."""
    cell, table, array, large = 1.0, {"a": [1.0]}, np.ones(1), np.ones(10**5)
    space, module, settings = types.SimpleNamespace(a=1.0), types.ModuleType("config"), Settings()
    module.a = 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    yield lambda: cell, set_cell
    yield global_stiffness, functools.partial(monkeypatch.setitem, globals(), "STIFFNESS")
    yield lambda: table["a"][0], functools.partial(table["a"].__setitem__, 0)
    yield lambda: jnp.sum(array), array.fill
    yield lambda: large[-1], large.fill
    yield lambda: space.a, functools.partial(setattr, space, "a")
    yield lambda: module.a, functools.partial(setattr, module, "a")
    yield lambda: settings.value, functools.partial(monkeypatch.setattr, Settings, "stiffness")


def test_every_driver_reads_the_values_of_now(monkeypatch):
    grid = pj.grid(beta=[np.inf], step_size=0.5)
    for read, write in holders(monkeypatch):
        energy = pj.Potential(lambda u, read=read: read() * u @ u / 2)
        for value in 1.0, 3.0:
            write(value)
            for state, _ in (
                pj.step(start(), energy, STILL),
                pj.run(start(), energy, STILL, 1),
                pj.sweep(start(), energy, grid, 1),
                pj.train(start(), energy, STILL, 1),
            ):
                assert (np.asarray(state.particles) == 1 - value / 2).all()


def test_every_kind_of_function_is_read_afresh():
    a, x = 1.0, np.ones((3, 1))
    cloud = pj.init(KEY, np.ones((2, 1)))
    scaled = pj.init(KEY, np.ones((2, 1)), optimizer=optax.scale_by_schedule(lambda _: a))
    slope = pj.Potential(lambda u: u[0])

    def neuron(theta, row):
        return a * theta @ row

    def step_fn(state, *_):
        return pj.advance(state), pj.StepInfo(a)

    def schedule(step):
        return pj.Hyper(np.inf, a)

    def record(state):
        return a

    by_loss = pj.Risk(x, np.zeros(3), lambda theta, row: theta[0], lambda f, y: a * f)
    pairs = pj.Potential(lambda u: 0.0, lambda u, v: 2 * a)
    for a in 1.0, 2.0:
        assert (
            pj.predict(cloud, x, neuron)[0]
            == pj.feature_matrix(cloud.particles, x, neuron)[0, 0]
            == a
        )
        assert pj.run(cloud, by_loss, STILL, 1)[1].risk[0] == pytest.approx(a)
        assert pj.run(cloud, pairs, STILL, 1)[1].risk[0] == a
        assert pj.run(scaled, slope, STILL, 1)[0].particles[0, 0] == 1 - a / 2
        assert pj.train(cloud, slope, schedule, 1)[0].particles[0, 0] == 1 - a
        history = pj.run(cloud, slope, STILL, 1, step_fn=step_fn, record=record)[1]
        assert history.risk[0] == history.record[0] == a


def test_equal_lambdas_and_other_lengths_do_not_recompile():
    def go(steps):
        state = pj.init(KEY, np.ones((4, 2)), optimizer=optax.ema(0.5))
        energy = pj.Potential(lambda u: u @ u, lambda u, v: jnp.cos(u @ v))
        pj.run(state, energy, lambda k: pj.Hyper(1 + k, 0.1), steps, record=lambda s: s.mass)

    go(3)
    with compilations() as seen:
        go(3)
        go(70)
    assert not seen


def test_an_optimizer_may_hold_a_tracer():
    flow = pj.Potential(lambda u: u @ u / 2)

    def begun(momentum):
        state = pj.init(KEY, np.ones((4, 2)), optimizer=optax.ema(momentum))
        return pj.run(state, flow, STILL, 3)[0]

    momenta = jnp.array([0.1, 0.9])
    states = jax.vmap(begun)(momenta)
    ends, _ = pj.sweep(states, flow, STILL, 2)  # outside the trace that made them
    for lane, momentum in enumerate(momenta.tolist()):
        single = pj.run(begun(momentum), flow, STILL, 2)[0]
        np.testing.assert_allclose(ends.particles[lane], single.particles, rtol=1e-5)

    slope = jax.grad(lambda momentum: begun(momentum).particles[0, 0])(0.5)
    difference = (begun(0.51).particles - begun(0.49).particles)[0, 0] / 0.02
    np.testing.assert_allclose(slope, difference, rtol=1e-2)

    def descending(rate):
        return pj.step(pj.init(KEY, np.ones((4, 2)), optimizer=optax.sgd(rate)), flow, STILL)[1]

    assert not jax.jit(descending)(0.1).converged
