"""JAX's own tools work on steps and on runs."""

import re
import traceback

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, WARM, assert_identical, bowl, compilations, crowd, problem, setup

import proxjax as pj
from proxjax import deep

STEPS = [pj.step, pj.paper_step, pj.langevin_step, pj.kinetic_step, pj.birth_death_step]
STEPS += [pj.metropolis_step, pj.conic_step]
STILL = pj.Hyper(np.inf, 0.5)


@pytest.mark.parametrize("step_fn", STEPS)
def test_a_step_is_a_jitted_function(step_fn):
    job = (*setup(), HYPER)
    assert isinstance(step_fn, jax.stages.Wrapped)
    result = step_fn.lower(*job).compile()(*job)
    assert_identical(result, step_fn(*job))
    chex.assert_trees_all_equal_shapes(step_fn.eval_shape(*job), result)
    with compilations() as seen:
        step_fn(*setup(1), WARM)
    assert not seen


def test_a_step_by_hand_knows_a_function_by_its_identity():
    state, traces = pj.init(KEY, np.ones((4, 2))), []

    def energy(particles, weights, key):
        traces.append(1)
        return 0.0, weights, particles

    for _ in range(3):
        state, _ = pj.langevin_step(state, energy, hyper=STILL)
    assert len(traces) == 1
    assert (state.particles == 1 / 8).all()
    assert "langevin_step" in pj.langevin_step.lower(state, energy, STILL).as_text()


@pytest.mark.slow
def test_without_jit_a_step_is_given_arrays(tmp_path):
    risks = []

    @pj.compile_step
    def nosy_step(state, energy, hyper, solver=None):
        state, info = pj.step(state, energy, hyper)
        risks.append(float(info.risk))
        return state.replace(extra={"last": info.risk}), info

    job, grid = crowd(), pj.grid(beta=[2, 2], step_size=0.05)
    expected = pj.run(*job, WARM, 3, every=2, record=lambda s: s.particles.std())
    options = {"step_fn": nosy_step, "every": 2, "record": lambda s: float(s.particles.std())}
    with jax.disable_jit():
        state, history = pj.run(*job, WARM, 3, **options)
        assert len(risks) == 3
        assert nosy_step(*job, WARM)[1].risk == risks[0]
        swept = jax.tree.map(lambda a: a[1], pj.sweep(*job, grid, 3, **options)[1])
        trained = pj.train(*job, WARM, 3, **options)[1]
        pj.train(*job, WARM, 2, checkpoint=tmp_path / "run")
    for result in history, swept, trained:
        chex.assert_trees_all_close(result, expected[1], rtol=1e-4)
    np.testing.assert_allclose(state.weights, expected[0].weights, rtol=1e-4)
    assert pj.train(*job, WARM, 3, checkpoint=tmp_path / "run")[0].step == 3


def faulty_potential(u):
    return jnp.sum(jnp.sqrt(u))


def faulty_neuron(theta, x):
    return theta[0] * jnp.log(theta[2:] @ x)


@pytest.mark.parametrize("culprit", [faulty_potential, faulty_neuron])
@pytest.mark.parametrize("steps", [None, 50])
def test_debug_nans_names_the_function(culprit, steps):
    job = setup()[0], pj.Risk(*problem()[2:], culprit), STILL
    if culprit is faulty_potential:  # which a run meets after a few steps
        job = pj.init(KEY, np.full((4, 2), 1.0 if steps else -1.0)), pj.Potential(culprit), STILL
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        pj.run(*job, steps) if steps else pj.step(*job)
    assert f"in {culprit.__name__}" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("driver", [pj.run, pj.train])
@pytest.mark.slow
def test_a_reference_is_read_and_written(driver):
    stiffness, calls = jax.new_ref(jnp.float32(0)), jax.new_ref(0)

    def record(state):
        calls[...] += 1

    energy, start = pj.Potential(lambda u: stiffness[...] * bowl(u)), pj.init(KEY, np.ones((4, 2)))
    for value in 1.0, 3.0:
        stiffness[...] = value
        assert (
            driver(start, energy, STILL, 2, record=record)[0].particles == (1 - value / 2) ** 2
        ).all()
        assert (pj.step(start, energy, STILL)[0].particles == 1 - value / 2).all()
        jitted = jax.jit(lambda start: pj.run(start, energy, STILL, 1, record=record))
        assert (jitted(start)[0].particles == 1 - value / 2).all()
    assert calls[...] == 6


def test_a_checkpoint_refuses_a_reference_that_it_would_lose(tmp_path):
    calls = jax.new_ref(0)

    def record(state):
        calls[...] += 1

    job = pj.init(KEY, np.ones((4, 5))), pj.Potential(bowl), STILL, 2
    with pytest.raises(ValueError, match=r"cannot save a jax\.Ref"):
        pj.train(*job, record=record, checkpoint=tmp_path / "run")
    assert calls[...] == 0


def test_a_run_that_reads_a_reference_can_be_transformed():
    stiffness = jax.new_ref(jnp.float32(2))
    energy, start = pj.Potential(lambda u: stiffness[...] * bowl(u)), pj.init(KEY, np.ones((4, 5)))

    def end(h):
        return pj.run(start, energy, pj.Hyper(np.inf, h), 2)[0].particles[0, 0]

    assert jax.vmap(end)(jnp.array([0.25, 0.5])).tolist() == [0.25, 0]
    assert jax.grad(end)(0.25) == -2


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_raw_keys_of_any_generator(generator):
    with jax.default_prng_impl(generator):
        typed, raw = (pj.init(make(3), [[0.0]]) for make in (jax.random.key, jax.random.PRNGKey))
        assert pj.run(raw, pj.Potential(bowl), WARM, 2)[1].converged.all()
    assert_identical(raw, typed)
    if generator != "unsafe_rbg":  # whose raw keys look like rbg's
        assert_identical(pj.init(jax.random.PRNGKey(3, impl=generator), [[0.0]]), typed)


def test_every_setting_reaches_a_run():
    def neuron(theta, x):
        return theta[0] * jax.random.key_data(jax.random.key(0))[1]

    cloud = pj.init(KEY, [[1.0]])
    assert pj.predict(cloud, [[0.0]], neuron)[0] == 0
    jax.config.update("jax_random_seed_offset", 7)
    try:
        assert pj.predict(cloud, [[0.0]], neuron)[0] == 7
    finally:
        jax.config.update("jax_random_seed_offset", 0)


def precisions(step_fn, *job):
    text = step_fn.trace(*job).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"dot_general.*precision = \[(\w+)", text))


def test_a_user_may_choose_tf32_for_a_network_but_the_weights_stay_exact():
    flow = pj.Potential(lambda u: jnp.sum(u * u), lambda u, v: jnp.sum(u * v))
    assert precisions(pj.langevin_step, *setup(), HYPER) == {"HIGHEST"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert "HIGH" in precisions(pj.langevin_step, *setup(), HYPER)
        assert precisions(pj.step, crowd(5000, 2)[0], flow, WARM) == {"HIGHEST"}
        assert precisions(pj.paper_step, crowd(60, 8)[0], flow, WARM) == {"HIGHEST"}


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.scale_by_polyak(),
        optax.lbfgs(),
        optax.contrib.momo(),
        optax.contrib.reduce_on_plateau(),
    ],
)
def test_an_optimizer_that_needs_extra_arguments_is_refused_by_name(optimizer):
    message = "^optimizer .* extra arguments .* said: .*value"
    with pytest.raises((TypeError, ValueError), match=message):
        pj.init(KEY, np.ones((4, 2)), optimizer=optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        deep.init([eqx.nn.Linear(3, 3, key=KEY), deep.Cloud(setup()[0])], optimizer)
