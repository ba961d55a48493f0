"""To a whole job, functions are values: what they hold is read afresh, and compiles nothing."""

import dataclasses
import functools
import gc
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, compilations, problem, setup

import proxjax as pj
from proxjax import deep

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
@pytest.mark.slow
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


def holders(monkeypatch, path):
    """Ways to read a number from outside, each with the way to change it."""
    cell, table, array, large = 1.0, {"a": [1.0]}, np.ones(1), np.ones(10**5)
    space, module, settings = types.SimpleNamespace(a=1.0), types.ModuleType("config"), Settings()
    module.a = 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    @functools.lru_cache
    def cached():
        return cell

    def edited():
        return 1.0

    def edit(value):  # as IPython's autoreload does
        edited.__code__ = eval(f"lambda: {value}").__code__

    yield cached, lambda value: (set_cell(value), cached.cache_clear())
    yield edited, edit
    yield lambda: float(np.loadtxt(path)), lambda value: np.savetxt(path, [value])
    yield lambda: cell, set_cell
    yield global_stiffness, functools.partial(monkeypatch.setitem, globals(), "STIFFNESS")
    yield lambda: table["a"][0], functools.partial(table["a"].__setitem__, 0)
    yield lambda: jnp.sum(array), array.fill
    yield lambda: large[-1], large.fill
    yield lambda: space.a, functools.partial(setattr, space, "a")
    yield lambda: module.a, functools.partial(setattr, module, "a")
    yield lambda: settings.value, functools.partial(monkeypatch.setattr, Settings, "stiffness")


@pytest.mark.parametrize("holder", range(11))
def test_a_run_reads_the_values_of_now(monkeypatch, tmp_path, holder):
    read, write = list(holders(monkeypatch, tmp_path / "stiffness"))[holder]
    energy = pj.Potential(lambda u: read() * u @ u / 2)
    for value in 1.0, 3.0:
        write(value)
        state, _ = pj.run(start(), energy, STILL, 1, step_fn=pj.langevin_step)
        assert (np.asarray(state.particles) == 1 - value / 2).all()


@pytest.mark.slow
def test_every_driver_reads_the_values_of_now():
    energy = pj.Potential(lambda u: value * u @ u / 2)

    def calls_a_jitted_step(*args):
        return pj.langevin_step(*args)

    options = {"step_fn": calls_a_jitted_step}
    for value in 1.0, 3.0:
        pj.langevin_step(start(), energy, STILL)  # which JAX now remembers
        for state in (
            pj.run(start(), energy, STILL, 1, **options)[0],
            pj.sweep(start(), energy, pj.grid(beta=[np.inf], step_size=0.5), 1, **options)[0],
            pj.train(start(), energy, STILL, 1, **options)[0],
            pj.study(start(), lambda a: energy, STILL, 1, parameters={"a": [0]}, **options).state,
            jax.jit(lambda: pj.run(start(), energy, STILL, 1, **options)[0])(),
        ):
            assert (np.asarray(state.particles) == 1 - value / 2).all()


def test_an_edit_of_an_operator_is_seen():
    def V(u):
        return jnp.sum(u - 3)

    energy = pj.Potential(V)
    assert pj.run(start(), energy, STILL, 1)[1].risk[0] == -4
    V.__code__ = (lambda u: jnp.sum(u + 3)).__code__
    assert pj.run(start(), energy, STILL, 1)[1].risk[0] == 8


def with_slope(slope, kind):
    """The identity, whose derivative is said to be `slope`."""
    function = kind(lambda z: z)
    if kind is jax.custom_jvp:
        function.defjvp(lambda z, dz: (z[0], slope * dz[0]))
    else:
        function.defvjp(lambda z: (z, None), lambda _, dz: (slope * dz,))
    return function


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_functions_that_differ_only_in_their_derivatives(kind):
    def predicted(a, f):
        cloud = pj.init(KEY, jnp.full((1, 1), a))
        return pj.predict(cloud, np.ones((1, 1)), lambda theta, x: f(theta @ x))[0]

    def recorded(a, f):
        job = pj.init(KEY, jnp.full((1, 1), a)), pj.Potential(lambda u: 0.0), STILL, 1
        history = pj.run(*job, step_fn=pj.langevin_step, record=lambda s: f(s.particles[0, 0]))[1]
        return history.record[0]

    for reading in predicted, recorded:
        for slope in 1, 5:
            assert reading(2.0, with_slope(slope, kind)) == 2
            assert jax.grad(reading)(2.0, with_slope(slope, kind)) == slope


@dataclasses.dataclass(repr=False)
class Model:
    level: float

    def predict(self, _):
        return np.float32(self.level)

    def __hash__(self):
        return id(self)


def test_a_callback_is_this_runs_own():
    for model in Model(1), Model(5):

        def record(state, model=model):
            return jax.pure_callback(model.predict, jax.ShapeDtypeStruct((), "float32"), state.mass)

        job = start(), pj.Potential(jnp.sum), STILL, 1
        assert pj.run(*job, step_fn=pj.langevin_step, record=record)[1].record[0] == model.level


def test_programs_that_only_look_alike_are_kept_apart():
    cloud, one = pj.init(KEY, np.ones((1, 1))), np.ones((1, 1))
    for name, value in ("a", 2), ("b", 3):  # the same equations, on another argument
        rows = {"a": 2 * one, "b": 3 * one}
        assert pj.predict(cloud, rows, lambda theta, x, name=name: theta @ x[name])[0] == value
    for value in 2, 3:  # an array deep inside a constant of the program
        table = np.zeros(10**5, np.float32)
        table[54_321] = value
        neuron = jax.jit(lambda theta, x, table=table: jnp.max(theta[0] * table))
        assert pj.predict(cloud, one, neuron)[0] == value


def test_an_array_that_was_overwritten_serves_no_later_call():
    def top(table):
        neuron = jax.jit(lambda theta, x: jnp.max(theta[0] * table))
        return pj.predict(pj.init(KEY, [[1.0]]), [[0.0]], neuron)[0]

    assert top(first := np.full(1000, 2, np.float32)) == 2
    first[:] = 7
    jax.clear_caches()
    assert top(np.full(1000, 2, np.float32)) == 2


def test_a_function_that_is_jitted_over_an_array_compiles_once():
    table = np.arange(1000, dtype=np.float32)
    job = start(), pj.Potential(jax.jit(lambda u: jnp.max(u[0] * table))), STILL, 1
    pj.run(*job, step_fn=pj.langevin_step)
    with compilations() as seen:
        pj.run(*job, step_fn=pj.langevin_step)
    assert not seen


@pytest.mark.slow
def test_a_finished_run_keeps_nothing_of_its_functions():
    def go(value):
        table = jnp.full(1000, value)
        pj.run(
            start(), pj.Potential(lambda u: table.mean() * u @ u + table @ (table * u[0])), STILL, 1
        )
        return weakref.ref(table)

    def objects_after(*values):
        tables = [go(value) for value in values]
        gc.collect()
        assert all(table() is None for table in tables)
        return len(gc.get_objects())

    # A trace that stayed in one of JAX's caches would be about a thousand objects.
    assert -objects_after(1.0, 2.0) + objects_after(3.0, 4.0, 5.0, 6.0) < 1000


def test_nor_of_those_that_its_state_holds():
    def go():
        table, x = jnp.ones(1000), np.ones((3, 1))
        optimizer = optax.stateless(lambda gradient, _: table.mean() * gradient)
        cloud = deep.Cloud(pj.init(KEY, np.ones((2, 3)), optimizer=optimizer))
        network = deep.init([lambda row: table.mean() * row, cloud])
        pj.run(network, deep.Risk(x, x[:, 0]), STILL, 1, step_fn=deep.step)
        return weakref.ref(table)

    table = go()
    gc.collect()
    assert table() is None


@pytest.mark.slow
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


@pytest.mark.slow
def test_equal_lambdas_and_other_lengths_do_not_recompile():
    def go(steps):
        state = pj.init(KEY, np.ones((4, 2)), optimizer=optax.ema(0.5))
        energy = pj.Potential(lambda u: u @ u, lambda u, v: jnp.cos(u @ v))
        pj.run(state, energy, lambda k: pj.Hyper(1 + k, 0.1), steps, record=lambda s: s.mass)
        pj.sweep(state, energy, pj.grid(beta=[1, 2], step_size=0.1), steps)
        pj.predict(state, np.ones((3, 2)), lambda theta, x: theta @ x)

    go(3)
    with compilations() as seen, jax.log_compiles():  # a setting that changes no program
        go(3)
        go(70)
    assert not seen


@pytest.mark.slow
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
