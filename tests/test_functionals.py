"""`Functional` and `Changing`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from helpers import HYPER, KEY, WARM, bowl, crowd, normal, problem

import proxjax as pj
from proxjax import deep


def pairs(particles, weights):
    kernel = jnp.exp(-jnp.sum((particles[:, None] - particles[None]) ** 2, axis=2))
    return weights @ jax.vmap(bowl)(particles) + weights @ kernel @ weights / 2


@pytest.mark.slow
def test_a_functional_has_the_field_of_its_potential_even_at_weightless_particles(strict):
    state = pj.init(KEY, normal(9, 2), [0, 1e-30, 1e-12, 1, 2, 3, 4, 5, 6], mass=3)
    known = pj.Potential(bowl, lambda u, v: jnp.exp(-(u - v) @ (u - v)))
    for read in pj.variation, lambda *job: pj.field(*job, normal(4, 2, seed=1)):
        found, expected = (read(state, e, HYPER) for e in (pj.Functional(pairs), known))
        chex.assert_trees_all_close(found, expected, atol=2e-6)


@pytest.mark.slow
def test_a_field_does_not_depend_on_the_constant_that_a_solver_picks():
    def gauged(particles, weights):  # the same on all clouds of mass 1
        return pairs(particles, weights) + len(weights) * (weights.sum() - 1)

    state = pj.init(KEY, normal(9, 2))
    found = pj.field(state, pj.Functional(gauged), HYPER, state.particles)
    expected = pj.variation(state, pj.Functional(gauged), HYPER)
    np.testing.assert_allclose(found.potential, expected.potential, atol=1e-4)


def test_a_functional_gets_the_key_only_if_it_asks():
    def plain(particles, weights, scale=2.0):
        return scale * weights @ particles[:, 0]

    def noisy(particles, weights, rng):
        return plain(particles, weights, jax.random.normal(rng))

    cloud = jnp.ones((2, 1)), jnp.ones(2), KEY
    assert pj.Functional(plain)(*cloud).value == 4
    for F in noisy, lambda x, w, *, key=None: noisy(x, w, key):
        assert pj.Functional(F)(*cloud).value == 2 * jax.random.normal(KEY)
    with pytest.raises(ValueError, match="does not use the weights"):
        pj.Functional(lambda x, w: x.mean())(*cloud)
    with pytest.raises(ValueError, match="F must return one number"):
        pj.Functional(lambda x, w: w)(*cloud)


@pytest.mark.slow
def test_a_flow_of_the_wasserstein_distance_ends_where_pot_sends_it():
    source, target = normal(50), np.sort(np.exp(normal(50, seed=1))[:, 0])

    def distance(particles, weights):
        order = jnp.argsort(particles[:, 0])
        return weights[order] @ (particles[order, 0] - target) ** 2

    job = pj.init(KEY, source), pj.Functional(distance), pj.Hyper(np.inf, 0.1), 80
    state, history = pj.run(*job)
    assert history.risk[0] == pytest.approx(ot.emd2_1d(source[:, 0], target), rel=1e-5)
    plan = ot.emd_1d(source[:, 0], target)
    np.testing.assert_allclose(state.particles[:, 0], 50 * plan @ target, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["step", "langevin_step", "metropolis_step", "birth_death_step"])
def test_every_sampler_keeps_the_law_of_a_functional(name):
    def spread(particles, weights):  # its Gibbs law has the variance 1/(1 + 2)β
        x = particles[:, 0]
        return weights @ x**2 / 2 + weights @ (x - weights @ x) ** 2

    job = pj.init(KEY, normal(400) / 3**0.5), pj.Functional(spread), pj.Hyper(1, 0.01), 1500
    _, history = pj.run(*job, step_fn=getattr(pj, name), record=lambda s: s.particles.var())
    assert history.converged.all()
    assert history.record.mean() == pytest.approx(1 / 3, rel=0.05)


def dragged(step, key):
    return pj.Potential(lambda u: bowl(u - 0.05 * step))


@pytest.mark.slow
def test_a_changing_potential_follows_the_step_number_in_every_setting():
    start, energy = crowd(300)[0], pj.Changing(dragged)
    mean = float(start.particles.mean())
    for step in range(60):
        mean -= 0.05 * (mean - 0.05 * step)
    state, _ = pj.run(start, energy, WARM, 30)
    state, history = pj.run(state, energy / 2 + energy / 2, WARM, 30)
    assert not history.skipped.any()
    assert state.weights @ state.particles[:, 0] == pytest.approx(mean, abs=0.06)
    np.testing.assert_allclose(pj.field(state, energy, WARM, [[4.0]]).gradient, [[1]], atol=1e-6)
    for step_fn in pj.metropolis_step, pj.conic_step, pj.paper_step:
        changing, fixed = (step_fn(state, e, WARM)[0] for e in (energy, dragged(60, None)))
        chex.assert_trees_all_close(changing, fixed, atol=1e-5)


def draw(key):
    x = jax.random.normal(key, (16, 3))
    return x, jnp.tanh(x.sum(axis=1))


@pytest.mark.slow
def test_fresh_data_is_learnt_by_shallow_and_deep_networks():
    start, job = pj.init(KEY, problem()[0]), (pj.Hyper(1e4, 0.3), 600)
    state, history = pj.run(start, pj.Changing(lambda _, key: pj.Risk(*draw(key))), *job)
    x = normal(2000, 3)
    assert np.mean((pj.predict(state, x) - np.tanh(x.sum(axis=1))) ** 2) < 0.005
    network = deep.init([deep.Cloud(start)])
    fresh = pj.Changing(lambda _, key: deep.Risk(*draw(key)))
    _, same = pj.run(network, fresh, *job, step_fn=deep.step)
    np.testing.assert_allclose(same.risk, history.risk, rtol=1e-2)
    _, by_hand = pj.run(
        network, lambda n, key: deep.Risk(*draw(key))(n, key), *job, step_fn=deep.step
    )
    assert by_hand.risk[-50:].mean() < 0.005


def test_a_changing_energy_hides_nothing_from_a_steps_checks():
    start, fresh = pj.init(KEY, problem()[0]), pj.Changing(lambda _, key: pj.Risk(*draw(key)))
    with pytest.raises(ValueError, match="must not be random"):
        pj.metropolis_step(start, fresh, HYPER)
    with pytest.raises(ValueError, match="a Potential or a Risk"):
        pj.paper_step(start, fresh + pj.Potential(bowl), HYPER)
    with pytest.raises(ValueError, match="must use its step or its key"):
        pj.step(start, pj.Changing(lambda *_: pj.Risk(normal(4, 3), np.ones(4))), HYPER)
    with pytest.raises(ValueError, match="needs a step number"):
        fresh(start.particles, start.weights, KEY)
