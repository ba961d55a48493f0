"""The two steps that sample exactly, and the field that they judge proposals by."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, WARM, bowl, crowd, moments, normal, problem, setup
from scipy import special

import proxjax as pj

OPTIMISED = True
EXACT = [pj.metropolis_step, pj.birth_death_step]


def two_modes(columns, mass, width, unit=1):
    """An even start on modes of this mass and the rest, their energy, and the first one's mass."""
    centres, widths = np.zeros((2, columns)), np.array([1, width])
    centres[1, 0] = 8

    def V(u):
        logs = np.log([mass, 1 - mass]) - columns * np.log(widths)
        return -jax.nn.logsumexp(logs - jnp.sum((u / unit - centres) ** 2, 1) / (2 * widths**2))

    mode = np.arange(500) % 2
    start = unit * (centres[mode] + widths[mode, None] * normal(500, columns))
    return (
        start,
        pj.Potential(V),
        lambda s: s.weights @ (s.particles[:, 0] < unit * (8 - 4 * width)),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "mass", "width", "unit"),
    [(1, 0.25, 0.1, 1), (2, 0.5, 0.1, 1), (2, 0.75, 1, 30), (5, 0.75, 1, 1), (8, 0.75, 0.3, 1)],
)
def test_birth_death_finds_the_masses_of_modes(columns, mass, width, unit):
    start, energy, first = two_modes(columns, mass, width, unit)
    state = pj.init(KEY, start, np.random.default_rng(1).exponential(size=500))
    job = state, energy, pj.Hyper(1, 0.3 * (width * unit) ** 2), 4000
    _, history = pj.run(*job, step_fn=pj.birth_death_step, record=first)
    assert history.record[1000:].mean() == pytest.approx(mass, abs=0.02)
    assert history.extra["jumps"].mean() > 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "domain", [pj.Sphere(), pj.Periodic(-1, 1), pj.Box(-1, 1), pj.Box(-1, 1, [True, False, False])]
)
def test_birth_death_finds_the_masses_on_a_domain(domain):
    on_sphere = isinstance(domain, pj.Sphere)
    centres = np.array([[1.0, 0, 0], [0, 1, 0] if on_sphere else [0, 0, 0]])

    def V(u):  # the first mode lies on a wall or a seam
        gaps = u - centres if on_sphere else jnp.sin(np.pi / 2 * (u - centres)) * 2 / np.pi
        return -jax.nn.logsumexp(np.array([0, 2]) - jnp.sum(gaps**2, 1) / np.array([0.03, 0.01]))

    points = np.random.default_rng(0).uniform(-1, 1, (2_000_000, 3))
    if on_sphere:
        points = normal(2_000_000, 3)
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    exact = special.softmax(-np.float64(jax.vmap(V)(points))) @ (np.abs(points[:, 0]) > 0.5)
    start = (centres[np.arange(400) % 2] + 0.05 * normal(400, 3)).clip(-1, 1)
    start[::4, 0] *= 1 if on_sphere else -1  # between walls, that mode is two
    _, history = pj.run(
        pj.init(KEY, start, domain=domain), pj.Potential(V), pj.Hyper(1, 2e-3), 2000,
        step_fn=pj.birth_death_step, record=lambda s: jnp.mean(jnp.abs(s.particles[:, 0]) > 0.5),
    )  # fmt: skip
    assert history.record[500:].mean() == pytest.approx(exact, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("size", [300, 3000])
def test_birth_death_crosses_a_barrier_that_langevin_does_not(size):
    def well(u):
        return 12 * (u**2 - 1) ** 2 + 0.5 * u

    line = np.linspace(-2, 2, 4001)
    law = np.exp(-well(line)) / np.exp(-well(line)).sum()
    start = pj.init(KEY, np.where(np.arange(size) % 10, 1, -1)[:, None] + 0.1 * normal(size))

    def observe(state):
        x = state.particles[:, 0]
        return jnp.stack([state.weights @ (x > 0), state.weights @ (jnp.abs(x) - 1) ** 2])

    job = start, pj.Potential(well), pj.Hyper(1, 1e-3), 2000
    ours, plain = (
        pj.run(*job, step_fn=step_fn, every=50, record=observe)[1].record[20:].mean(axis=0)
        for step_fn in (pj.birth_death_step, pj.langevin_step)
    )
    assert ours[0] == pytest.approx(law @ (line > 0), abs=0.02)
    assert ours[1] == pytest.approx(law @ (np.abs(line) - 1) ** 2, rel=0.1)
    assert plain[0] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("step_fn", EXACT)
def test_a_stiff_interaction_keeps_its_variance(step_fn):
    energy = pj.Potential(bowl, lambda u, v: 40 * u @ v)
    job = pj.init(KEY, normal(200, 5)), energy, pj.Hyper(1, 0.01), 2000
    _, history = pj.run(*job, step_fn=step_fn, every=10, record=moments)
    assert history.record[1][20:].mean() == pytest.approx(1 - 1 / 200, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("step_fn", EXACT)
def test_a_step_too_long_for_the_interaction_is_reported(step_fn):
    # The cloud's mean is stable up to h = 2/2.1, and the variance should be 1/(β·decay).
    risk = pj.Risk(np.ones((2, 1)), np.ones(2), lambda theta, x: theta @ x)
    grid = pj.grid(beta=100, step_size=[0.1, 0.7, 1, 1.5, 5], weight_decay=0.1)
    job = pj.init(KEY, 1 + normal(200) / 3), risk, grid, 1000
    _, history = pj.sweep(*job, step_fn=step_fn, every=100, record=moments)
    assert history.converged.all(axis=1).tolist() == [True, True, False, False, False]
    assert history.record[1][:2].mean() == pytest.approx(0.1, rel=0.1)


@pytest.mark.slow
def test_jumps_keep_the_exact_law_of_a_few_interacting_particles():
    # With so short a time step only the jumps move them. The mean has the variance 1/N(1 + 6).
    energy = pj.Potential(bowl, lambda u, v: 6 * u @ v)
    starts = jax.vmap(pj.init)(jax.random.split(KEY, 64), normal(64 * 24).reshape(64, 24, 1))
    _, history = pj.sweep(
        starts, energy, pj.Hyper(1, 1e-8, weight_decay=1), 2000,
        step_fn=pj.birth_death_step, every=10, record=lambda s: s.particles.mean() ** 2,
    )  # fmt: skip
    assert history.record[:, 50:].mean() == pytest.approx(1 / (24 * (2 + 6)), rel=0.06)


@pytest.mark.slow
def test_metropolis_keeps_neals_funnel():
    def funnel(u):
        return u[0] ** 2 / 18 + u[0] / 2 + u[1] ** 2 * jnp.exp(-u[0]) / 2

    v, z = normal(4000, 2).T
    start = pj.init(KEY, np.c_[3 * v, np.exp(1.5 * v) * z])
    job = start, pj.Potential(funnel), pj.Hyper(1, 0.01), 2000
    state, history = pj.run(*job, step_fn=pj.metropolis_step, every=100)
    assert state.particles[:, 0].std() == pytest.approx(3, abs=0.12)
    assert 0.8 < history.extra["acceptance"].mean() < 1


def test_metropolis_arrives_from_afar_and_has_no_bias_at_a_long_step():
    start, quartic = pj.init(KEY, np.full((1000, 1), 10.0)), pj.Potential(lambda u: u[0] ** 4)
    grid = pj.grid(beta=1, step_size=[0.01, 0.5])
    _, history = pj.sweep(start, quartic, grid, 600, step_fn=pj.metropolis_step, record=moments)
    exact = special.gamma(3 / 4) / special.gamma(1 / 4)
    np.testing.assert_allclose(history.record[1][:, 200:].mean(axis=(1, 2)), exact, rtol=0.03)


def test_a_particle_is_not_repelled_by_the_place_that_it_leaves():
    coulomb = pj.Potential(bowl, lambda u, v: 1 / jnp.linalg.norm(u - v))
    _, info = pj.metropolis_step(pj.init(KEY, normal(30, 3)), coulomb, pj.Hyper(1, 1e-6))
    assert info.extra["acceptance"] == pytest.approx(1)


@pytest.mark.parametrize("step_fn", EXACT)
@pytest.mark.slow
def test_what_has_no_gibbs_law_is_refused(step_fn):
    particles, _, x, y = problem()
    with pytest.raises(ValueError, match="no optimizer"):
        step_fn(pj.init(KEY, particles, optimizer=optax.scale_by_adam()), pj.Risk(x, y), HYPER)
    with pytest.raises(ValueError, match="batch_size"):
        step_fn(pj.init(KEY, particles), pj.Risk(x, y, batch_size=5), HYPER)
    with pytest.raises(pj.TrainingError, match="needs a finite one"):
        pj.train(*crowd(), pj.Hyper(np.inf, 0.1), 2, step_fn=step_fn)


def energies():
    risk = setup()[1]
    flow = pj.Potential(bowl, lambda u, v: jnp.sin(u @ v + u[0]))
    return {"risk": risk, "flow": flow, "function": lambda *a: risk(*a), "sum": risk - flow / 2}


@pytest.mark.parametrize("name", energies())
def test_the_field_is_the_variation_at_a_weightless_particle(x64, strict, name):
    particles, weights, *_ = problem(dtype=np.float64)
    state, energy, points = pj.init(KEY, particles, weights, 2), energies()[name], normal(4, 5)
    joined = pj.init(KEY, np.r_[points, particles], np.r_[np.zeros(4), weights], 2)
    expected = [part[:4] for part in pj.variation(joined, energy, HYPER)[1:]]
    chex.assert_trees_all_close(list(pj.field(state, energy, HYPER, points.tolist())), expected)


def test_an_energy_that_goes_by_index_has_no_field():
    def by_half(particles, weights, key):
        centres = jnp.where(jnp.arange(len(weights)) < 30, 1, -1) + weights @ particles[:, 0]
        return 0, centres * particles[:, 0], centres[:, None]

    state = crowd()[0]
    with pytest.raises(ValueError, match="treat all particles alike"):
        pj.field(state, by_half, WARM, [0.0, 1.0])
    with pytest.raises(ValueError, match="any number of particles"):
        pj.field(state, lambda x, w, _: (0, np.arange(60) * w, x), WARM, [0.0])
    assert not pj.metropolis_step(state, by_half, WARM)[1].converged
