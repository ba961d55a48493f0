"""Mobility, species and partial spheres, against closed forms. test_laws.py has their laws."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, WARM, assert_identical, bowl, moments, normal, problem
from scipy import special

import proxjax as pj
from proxjax import mobility

STEPS = {
    "step": pj.step,
    "langevin": pj.langevin_step,
    "kinetic": pj.kinetic_step,
    "metropolis": pj.metropolis_step,
    "birth_death": pj.birth_death_step,
    "conic": pj.conic_step,
}


def two_species(size, masses=(0.8, 0.2), **options):
    """An exact sample under `wells`. The species overlap, and their labels are close."""
    labels = np.arange(size) % 2
    cloud = np.c_[normal(size)[:, 0] + labels, 1e-3 * labels]
    return pj.init(KEY, cloud, np.array(masses)[labels], mobility=[1, 0], **options)


def wells(u):
    return (u[0] - 1e3 * u[1]) ** 2 / 2 + 2e3 * u[1]


@pytest.mark.slow
def test_each_coordinate_has_its_own_clock(strict):
    m, h, steps = np.array([4, 0.25, 0]), 0.01, 50
    start = pj.init(KEY, np.ones((20_000, 3)), mobility=m)
    state, _ = pj.run(start, pj.Potential(bowl), pj.Hyper(2, h), steps, step_fn=pj.langevin_step)
    mean, variance = moments(state)
    kept = 1 - h * m  # by each step of Euler's chain
    np.testing.assert_allclose(mean, kept**steps, atol=0.02)
    np.testing.assert_allclose(variance[:2], ((1 - kept ** (2 * steps)) / (2 - h * m))[:2], 0.04)
    assert (state.particles[:, 2] == 1).all()


@pytest.mark.slow
def test_a_mobility_is_an_inverse_inertia():
    start = pj.init(KEY, np.ones((1, 3)), mobility=[4, 1, 0], extra={"velocity": [[0, 0, 1.0]]})
    hyper = pj.Hyper(np.inf, 0.01, friction=0)
    state, _ = pj.run(start, pj.Potential(bowl), hyper, 100, step_fn=pj.kinetic_step)
    np.testing.assert_allclose(state.particles[0], np.cos([2, 1, 0]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [200, 3000])
def test_a_mobility_is_a_change_of_units_for_the_weights_too(x64, size):
    roots, cloud = np.array([3, 0.5]), 0.3 * normal(size, 2)
    plain, _ = pj.run(pj.init(KEY, cloud), pj.Potential(bowl), WARM, 3)
    start = pj.init(KEY, cloud * roots, mobility=roots**2)
    state, history = pj.run(start, pj.Potential(lambda u: bowl(u / roots)), WARM, 3)
    assert not history.skipped.any()
    np.testing.assert_allclose(state.particles / roots, plain.particles, atol=1e-12)
    np.testing.assert_allclose(state.weights, plain.weights, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_label_never_changes_and_no_mass_passes_between_its_values(name):
    start = two_species(200)
    second = np.asarray(start.particles[:, 1] > 0)

    def record(state):
        return (second * state.weights) @ state.particles[:, 0] / 0.2

    job = start, pj.Potential(wells), pj.Hyper(1, 0.1), 3000
    state, history = pj.run(*job, step_fn=STEPS[name], record=record)
    assert history.converged.all()
    assert_identical(state.particles[:, 1], start.particles[:, 1])
    assert state.weights[second].sum() == pytest.approx(0.2, rel=1e-4)
    assert history.record.mean() == pytest.approx(1, abs=0.06)
    assert (np.ptp(state.weights[second]) > 1e-5) == (name in ("step", "conic"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [60, 3000])
def test_no_label_is_wrapped_or_blurred(size):
    labels = np.arange(size) % 2
    cloud = np.c_[np.random.default_rng(0).uniform(size=size), labels]
    start = pj.init(KEY, cloud, 1 + 3 * labels, domain=pj.Periodic(0, 1), mobility=[1, 0])
    state, _ = pj.run(start, pj.Potential(lambda u: u[1]), pj.Hyper(1, 0.005), 5)
    np.testing.assert_array_equal(state.particles[:, 1], labels)
    assert state.weights @ labels == pytest.approx(0.8, rel=1e-5)


@pytest.mark.slow
def test_frozen_output_weights_stay_under_an_optimizer_and_in_a_checkpoint(tmp_path):
    particles, _, x, y = problem()
    clipped = optax.chain(optax.clip_by_global_norm(1), optax.add_decayed_weights(0.1))
    options = {"domain": pj.Sphere(columns=range(-3, 0)), "mobility": [0, 2, 1, 1, 1]}
    start = pj.init(KEY, particles, optimizer=clipped, **options)
    assert_identical(pj.run(start, pj.Risk(x, y), HYPER, 9)[0].particles[:, 0], particles[:, 0])

    job, path = (pj.Risk(x, y), HYPER, 5), tmp_path / "run"
    state, _ = pj.train(pj.init(KEY, particles, **options), *job, checkpoint=path)
    assert_identical(pj.load(path)[0], state)
    with pytest.raises(pj.CheckpointError, match="start differs"):
        pj.train(pj.init(KEY, particles, **options | {"mobility": 1}), *job, checkpoint=path)


@pytest.mark.slow
def test_a_mobility_may_be_traced():
    def end(m):
        start = pj.init(KEY, [[1.0]], mobility=[m])
        return pj.run(start, pj.Potential(bowl), pj.Hyper(np.inf, 0.1), 3)[0].particles[0, 0]

    np.testing.assert_allclose(jax.vmap(end)(jnp.array([0.0, 2.0])), [1, 0.8**3], rtol=1e-6)
    assert jax.grad(end)(2.0) == pytest.approx(-0.3 * 0.8**2, rel=1e-5)
    assert np.isnan(
        jax.jit(lambda m: pj.init(KEY, [[1, 1]], domain=pj.Sphere(), mobility=m))(
            jnp.array([1.0, 2.0])
        ).mobility
    ).any()


@pytest.mark.parametrize("seed", range(3))
def test_species_are_the_distinct_labels(seed):
    cloud = np.random.default_rng(seed).choice([-1, -0.0, 0, 1, 2], (300, 4))
    found = mobility.species(pj.init(KEY, cloud, mobility=[0, 1, 0, 0]))
    alike = (cloud[:, None] == cloud[None])[..., [0, 2, 3]].all(axis=2)
    np.testing.assert_array_equal(found[:, None] == found[None], alike)


@pytest.mark.slow
def test_the_free_energy_of_two_species():
    found = pj.free_energy(two_species(2000), pj.Potential(wells), pj.Hyper(1, 1))
    entropy = np.log(2 * np.pi * np.e) / 2 + special.entr([0.8, 0.2]).sum()
    assert found == pytest.approx(0.5 + 0.2 * 2 - entropy, abs=0.05)


@pytest.mark.slow
def test_a_sphere_with_a_free_coordinate_has_its_density_and_entropy():
    rng, width = np.random.default_rng(0), 30
    angles = rng.vonmises(0, 2, 3000)
    cloud = np.c_[np.cos(angles), rng.normal(500, width, 3000), np.sin(angles)]
    state = pj.init(KEY, cloud, domain=pj.Sphere(columns=[0, 2]))
    mass = 2 * np.pi * special.i0(2) * np.sqrt(2 * np.pi) * width
    assert pj.density(state, [[1, 500, 0]])[0] == pytest.approx(np.exp(2) / mass, rel=0.15)
    energy = pj.Potential(lambda u: -2 * u[0] + ((u[1] - 500) / width) ** 2 / 2)
    assert pj.free_energy(state, energy, pj.Hyper(1, 1)) == pytest.approx(-np.log(mass), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("curved", [2, 3])
def test_the_weights_add_no_bias_to_langevins_on_a_sphere(curved):
    start = pj.init(KEY, normal(500, 3), domain=pj.Sphere(range(curved)))
    job = start, pj.Potential(lambda u: -2 * u[0] + (curved == 2) * u[2] ** 2), pj.Hyper(1, 0.08)
    options = {"seeds": 4, "record": lambda state: state.weights @ state.particles[:, 0]}
    own, plain = (
        pj.study(*job, 1500, step_fn=step_fn, every=1, **options).history
        for step_fn in (pj.step, pj.langevin_step)
    )
    assert not own.skipped[:, 100:].any()
    assert own.record[:, 100:].mean() == pytest.approx(plain.record[:, 100:].mean(), abs=0.004)


@pytest.mark.slow
def test_an_angle_between_equal_directions_has_a_finite_force():
    directions = np.repeat(normal(20, 3), 2, axis=0)
    state = pj.init(KEY, np.c_[normal(40), directions], domain=pj.Sphere(columns=[1, 2, 3]))
    energy = pj.Potential(lambda u: 0.0, lambda u, v: u[0] * v[0] * jnp.arccos(u[1:] @ v[1:]))
    _, potential, gradient = pj.variation(state, energy, pj.Hyper(1, 1))
    a, w = np.float64(state.particles[:, 0]), np.float64(state.particles[:, 1:])
    np.testing.assert_allclose(
        potential, a * (np.arccos((w @ w.T).clip(-1, 1)) @ a) / 40, atol=1e-3
    )
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mobility": [1, 1]}, r"mobility must have shape \(3,\)"),
        ({"mobility": [1, -1, 1]}, "mobility must be non-negative"),
        ({"mobility": [1, 2, 1], "domain": pj.Sphere([1, 2])}, "the same in all the coordinates"),
        ({"domain": pj.Sphere([1, 3])}, "distinct and under 3"),
        ({"domain": pj.Sphere([2, -1])}, "distinct and under 3"),
        ({"domain": pj.Sphere([1])}, "2 columns or more"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pj.init(KEY, normal(5, 3), **options)


def test_what_has_no_meaning_for_frozen_coordinates_refuses_them():
    state, flow = pj.init(KEY, normal(20, 3), mobility=[0, 1, 1]), pj.Potential(bowl)
    for call in (
        lambda: pj.density(state, normal(1, 3)),
        lambda: pj.free_energy(state, flow, WARM),
        lambda: pj.duality_gap(state, pj.Risk([[1.0]], [1.0]), HYPER),
        lambda: pj.paper_step(state, flow, WARM),
    ):
        with pytest.raises(ValueError, match="mobility"):
            call()
