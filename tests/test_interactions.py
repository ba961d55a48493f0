"""Sums over pairs, lattices and random batches, against NumPy in float64 and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, WARM, assert_identical, bowl, lane, normal
from test_gradients import assert_matches_differences

import proxjax as pj
from proxjax._internal.program import at_root
from proxjax.energies import radial_pairs

slow = pytest.mark.slow


def gaussian(r):
    return jnp.exp(-r * r / 2)


def no_force(u):
    return 0.0


# Each k; the same in NumPy with its derivative; and what a pair at one point adds.
PROFILES = {
    "gaussian": (gaussian, lambda r: np.exp(-r * r / 2), lambda r: -r * np.exp(-r * r / 2), 1),
    "log": (jnp.log, np.log, lambda r: 1 / r, 0),
    "coulomb": (lambda r: 1 / r, lambda r: 1 / r, lambda r: -1 / r**2, 0),
    "morse": (lambda r: jnp.exp(-r), lambda r: np.exp(-r), lambda r: -np.exp(-r), 1),
    "sinc": (
        lambda r: jnp.sin(r) / r,
        lambda r: np.sin(r) / r,
        lambda r: np.cos(r) / r - np.sin(r) / r**2,
        1,
    ),
}


def cloud(size, dimension, seed=0, domain=None):
    weights = np.random.default_rng(seed).exponential(size=size)
    return pj.init(KEY, normal(size, dimension, seed), weights, domain=domain)


def exact(state, name, points=None, periods=np.inf):
    _, k, slope, at_zero = PROFILES[name]
    x, weights = np.float64(state.particles), np.float64(state.weights)
    gaps = (x if points is None else np.float64(points))[:, None] - x
    periods = np.broadcast_to(periods, x.shape[1])
    gaps -= np.where(np.isinf(periods), 0, periods) * np.round(gaps / periods)
    r = np.linalg.norm(gaps, axis=2)
    safe = np.where(r == 0, 1, r)
    gradient = np.einsum("ij,ijk,j->ik", slope(safe) / safe, gaps, weights)
    return np.where(r == 0, at_zero, k(safe)) @ weights, gradient


def error(found, expected):
    return np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected)


def assert_field(found, expected, tolerance):
    assert error(found.potential, expected[0]) < tolerance
    assert error(found.gradient, expected[1]) < tolerance


@functools.cache
def radial(name, **options):
    return pj.Radial(PROFILES[name][0], **options)


@pytest.mark.parametrize(
    ("name", "dimension"),
    [
        ("log", 1),
        ("coulomb", 4),
        pytest.param("coulomb", 20, marks=slow),
        *(pytest.param(n, 2, marks=slow) for n in PROFILES),
        *(pytest.param("gaussian", p, marks=slow) for p in (3, 8, 40)),
    ],
)
def test_every_pair_is_summed_exactly(monkeypatch, strict, name, dimension):
    monkeypatch.setattr(radial_pairs, "CPU_TILE", 64)
    plain = cloud(300, dimension)
    x = np.array(plain.particles)
    x[1], x[200], x[3] = x[0], x[2] * (1 + 1e-5), 1e4  # a copy, a near copy and a far particle
    for particles in plain.particles, jnp.asarray(x), plain.particles + 1000:
        state = plain.replace(particles=particles)
        found, expected = pj.variation(state, radial(name), WARM), exact(state, name)
        assert_field(found, expected, 2e-5)
        assert found.value == pytest.approx(np.dot(state.weights, expected[0]) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("k", "needs_root"),
    [
        (gaussian, False),
        (lambda r: jnp.exp(-0.5 * (r / 0.3) ** 2), False),
        (lambda r: 1 / (1 + jnp.square(-3 * r) + r * (r / 2)), False),
        (lambda r: r * r * r + (2 / r) ** 2 + (r + 1) ** 2 + r / (2 * r), True),
        (lambda r: jnp.sum((r * jnp.arange(3.0)) ** 2) + (2 * r) ** -2, True),
        (lambda r: jnp.where(r < 1, r * r, jax.nn.relu(r - 2)), True),
        (lambda r: r, True),
    ],
)
def test_a_profile_is_the_same_as_a_function_of_the_square(k, needs_root):
    def both(function):
        return jax.jit(jax.vmap(jax.value_and_grad(function)))

    squares, ours = jnp.logspace(-3, 1, 9), both(functools.partial(at_root, k))
    np.testing.assert_allclose(ours(squares), both(lambda s: k(s**0.5))(squares), rtol=2e-5)
    assert ("stablehlo.sqrt" in ours.lower(squares).as_text()) == needs_root


@slow
@pytest.mark.parametrize("dimension", [2, 12])
def test_however_w_is_spelled_it_has_the_same_field(dimension):
    state, points = cloud(150, dimension), normal(7, dimension, seed=1)
    for W in [
        lambda u, v: jnp.log((u - v) @ (u - v)) / 2,
        lambda u, v: jnp.log(jnp.linalg.norm(u - v)),
        lambda u, v: jnp.log(sum((u[k] - v[k]) ** 2 for k in range(dimension))) / 2,
    ]:
        energy = pj.Potential(no_force, W)
        assert_field(pj.variation(state, energy, WARM), exact(state, "log"), 1e-5)
        assert_field(pj.field(state, energy, WARM, points), exact(state, "log", points), 1e-5)
    smooth = pj.Potential(
        no_force, lambda u, v: jnp.exp(-sum((u[k] - v[k]) ** 2 for k in range(dimension)) / 2)
    )
    assert_field(pj.variation(state, smooth, WARM), exact(state, "gaussian"), 1e-5)


@slow
@pytest.mark.parametrize("options", [{}, {"lattice": 64}], ids=str)
@pytest.mark.parametrize(
    ("domain", "periods"),
    [
        (pj.Periodic(-4, 4), 8),
        (pj.Periodic(0, [9, 9.7]), [9, 9.7]),
        (pj.Box([0, -5], [9, 5], [True, False]), [9, np.inf]),
        (pj.Sphere(), np.inf),
    ],
)
def test_the_distance_is_the_domains(domain, periods, options):
    state, energy = cloud(800, 2, domain=domain), radial("gaussian", **options)
    potential, gradient = exact(state, "gaussian", periods=periods)
    expected = potential, np.asarray(domain.tangent(state.particles, gradient))

    def hidden(*cloud):
        return energy(*cloud)

    def by_hand(state, energy, hyper, solver):
        return pj.advance(state), pj.StepInfo(energy(state.particles, state.weights, KEY).value)

    assert_field(pj.variation(state, hidden, WARM), expected, 1e-3)
    assert_field(pj.field(state, energy, WARM, state.particles), expected, 1e-3)
    risk = pj.run(state, energy, WARM, 1, step_fn=by_hand)[1].risk
    assert risk[0] == pytest.approx(np.dot(state.weights, potential) / 2, rel=1e-4)


def weightless_and_far(x, weights):
    x[::2], weights[::2] = x[::2] + 9, 0


def a_few_far(x, weights):
    x[:20] *= np.logspace(1, 8, 20)[:, None]


def far_from_the_origin(x, weights):
    x += 300


def tight(x, weights):
    x *= 1e-4


def on_a_line(x, weights):
    x[:, 1:] = 0


def in_two_clumps(x, weights):
    x[:] = x / 10 + 3 * (np.arange(len(x)) % 2)[:, None]


def few_with_weight(x, weights):
    weights[5:] = 0


@pytest.mark.parametrize("dimension", [pytest.param(1, marks=slow), 2, pytest.param(3, marks=slow)])
def test_a_lattice_has_the_forces_of_the_pairs(strict, dimension):
    energy = radial("gaussian", lattice=64)
    for change in [
        lambda *_: None,
        weightless_and_far,
        a_few_far,
        far_from_the_origin,
        tight,
        on_a_line,
        in_two_clumps,
        few_with_weight,
    ]:
        x, weights = normal(1000, dimension), np.random.default_rng(1).exponential(size=1000)
        change(x, weights)
        state = pj.init(KEY, x, weights)
        found, expected = pj.variation(state, energy, WARM), exact(state, "gaussian")
        assert_field(found, expected, 1e-3)
        assert found.value == pytest.approx(np.dot(state.weights, expected[0]) / 2, rel=1e-4)


@slow
def test_a_lattice_has_the_field_at_any_points():
    state, energy = cloud(1000, 2), radial("gaussian", lattice=64)
    points = np.r_[3 * normal(500, 2, seed=1), [[1e6, 0]]]
    assert_field(pj.field(state, energy, WARM, points), exact(state, "gaussian", points), 1e-3)
    with pytest.raises(ValueError, match="lattice"):
        pj.field(state, energy, WARM, np.r_[points[:500], 100 * points[:500]] * 2)


@slow
@pytest.mark.parametrize("lattice", [32, 256])
def test_on_a_lattice_log_r_is_nearer_to_the_continuum(lattice):
    for unit in 0.01, 1, 100:
        x = normal(3000, 2)
        squares = np.sum(x * x, axis=1, keepdims=True)
        continuum, state = x * -np.expm1(-squares / 2) / squares / unit, pj.init(KEY, unit * x)
        value, _, gradient = pj.variation(state, radial("log", lattice=lattice), WARM)
        assert error(gradient, continuum) < 0.8 * error(exact(state, "log")[1], continuum)
        assert value == pytest.approx((np.log(2 * unit) - np.euler_gamma / 2) / 2, abs=0.01)


@slow
@pytest.mark.parametrize("name", ["gaussian", "log"])
def test_a_lattice_takes_a_cloud_at_one_point(name):
    state, points = pj.init(KEY, np.full((100, 2), 3.0)), normal(50, 2)
    value, _, gradient = pj.variation(state, radial(name, lattice=32), WARM)
    assert value == pytest.approx(PROFILES[name][3] / 2)
    assert not gradient.any()
    found = pj.field(state, radial(name, lattice=32), WARM, points)
    assert_field(found, exact(state, name, points), 1e-5)


@slow
def test_a_lattice_never_gives_a_wrong_force_quietly():
    @jax.jit
    def both(state, width):
        energies = (pj.Radial(lambda r: gaussian(r / width), lattice=n) for n in (32, None))
        return [pj.variation(state, energy, WARM) for energy in energies]

    rng, passed = np.random.default_rng(0), []
    for _ in range(60):
        x = rng.standard_t(rng.uniform(1, 10), (2000, 2)) * 10 ** rng.uniform(-1, 0, 2)
        x[: rng.choice([0, 200, 1000])] *= 10 ** rng.uniform(-3, 0)
        found, pairs = both(pj.init(KEY, x), 10 ** rng.uniform(-1, 0.5))
        passed.append(np.isfinite(found.value))
        assert not passed[-1] or error(found.gradient, pairs.gradient) < 0.03
        assert passed[-1] or error(found.gradient, pairs.gradient) > 0.002
    assert 10 < sum(passed) < 50


@slow
@pytest.mark.parametrize("dimension", [1, 2])
def test_a_clump_within_a_cell_is_reported(dimension):
    for seed in range(6):
        for share, spread in (0, 1), (0.25, 0.015), (0.25, 0.002), (0.03, 1e-4):
            x = normal(20_000, dimension, seed)
            x[: int(20_000 * share)] *= spread
            value = pj.variation(pj.init(KEY, x), radial("log", lattice=64), WARM).value
            assert np.isfinite(value) == (share == 0), (seed, share, spread)


@slow
@pytest.mark.parametrize(
    ("k", "dimension"),
    [
        (lambda r: jnp.exp(-2 * r) - jnp.exp(-r / 2) / 2, 1),
        (lambda r: jnp.where(r < 1, (1 - r) ** 2.5, 0), 1),
        (lambda r: jnp.where(r < 1, -r * r / 2, -0.5), 1),
        (lambda r: jnp.where(r > 0, -jnp.log(r), 0), 2),
    ],
    ids=["morse", "compact", "cut off", "guarded"],
)
def test_a_lattice_follows_the_pairs_under_kinks(k, dimension):
    spreads = []
    for energy in pj.Radial(k, lattice=128), pj.Radial(k):
        job = cloud(1500, dimension), energy, pj.Hyper(20, 0.02), 150
        state, history = pj.run(*job, step_fn=pj.langevin_step)
        assert history.converged.all()
        spreads.append(state.particles.var())
    assert spreads[0] == pytest.approx(float(spreads[1]), rel=0.005)


@slow
@pytest.mark.parametrize("chi", [0.5, 2])
def test_keller_segel_on_both_sides_of_its_critical_mass(chi):
    """With W = 4χ log r the second moment grows at the rate 4(1 - χ), until a collapse."""
    start, energy = pj.init(KEY, normal(10_000, 2)), 4 * chi * radial("log", lattice=64)
    job = start, energy, pj.Hyper(1, 1e-3), 600
    options = {"step_fn": pj.langevin_step, "record": lambda s: s.particles.var(axis=0).sum()}
    if chi < 1:
        history = pj.train(*job, every=20, **options)[1]
    else:
        with pytest.raises(pj.TrainingError, match="raise `lattice` in Radial") as failure:
            pj.train(*job, every=20, **options)
        history = failure.value.history
    steps, moments = history.step[history.converged], history.record[history.converged]
    assert steps[-1] >= 100
    law = start.particles.var(axis=0).sum() + 4 * (1 - chi) * 1e-3 * steps
    np.testing.assert_allclose(moments, law, atol=0.1)


@pytest.mark.parametrize(
    "energy",
    [
        radial("gaussian", batch_size=4),
        pytest.param(
            pj.Potential(no_force, lambda u, v: jnp.exp(-(u - v) @ (u - v) / 2), batch_size=4),
            marks=slow,
        ),
    ],
)
def test_batches_have_no_bias_under_unequal_weights(strict, energy):
    x = normal(100, 4) / 2
    state = pj.init(KEY, x, np.where(np.arange(100) % 5, np.exp(4 * x[:, 0]), 0), mass=3)
    keys = jax.random.split(KEY, 2000)
    draws = jax.jit(jax.vmap(lambda key: energy(state.particles, state.weights, key)))(keys)
    for found, expected in zip(draws[1:], exact(state, "gaussian"), strict=True):
        found = np.float64(found)
        assert np.abs((found.mean(axis=0) - expected) / found.std(axis=0)).max() < 4.5 / 2000**0.5


@slow
def test_the_error_of_batches_falls_with_the_step():
    start, errors = cloud(200, 6), []
    for h in 0.16, 0.04, 0.01:
        ends = [
            pj.run(start, -energy, pj.Hyper(np.inf, h), round(1.6 / h))[0].particles
            for energy in (radial("morse", batch_size=4), radial("morse"))
        ]
        errors.append(error(*ends))
    np.testing.assert_allclose(np.divide(errors[:-1], errors[1:]), 2, rtol=0.15)


ENERGIES = {
    "pairs": lambda a: pj.Radial(lambda r: gaussian(a * r)),
    "singular": lambda a: pj.Radial(lambda r: -a * jnp.log(r)),
    "lattice": lambda a: pj.Radial(lambda r: gaussian(a * r), lattice=128),
    "batches": lambda a: pj.Radial(lambda r: gaussian(a * r), batch_size=3),
    "internal": lambda a: pj.Internal(jnp.square, 0.4 * a, lattice=64),
}


INPUTS = {"a": np.array(0.8), "spread": np.array(1.0), "beta": np.array(2.0)}


def differentiated(make, dimension=2):
    def outcome(v):
        x = (v["spread"] * normal(60, dimension)).at[0].add(30)
        job = pj.init(KEY, x), pj.Potential(bowl) + make(v["a"]), pj.Hyper(v["beta"], 0.02), 3
        state, history = pj.run(*job, step_fn=pj.langevin_step)
        return jnp.sum(jnp.sin(state.particles)) + history.risk[-1]

    return jax.jit(jax.value_and_grad(outcome))


@slow
@pytest.mark.parametrize(("name", "dimension"), [("singular", 2), ("singular", 7), ("batches", 2)])
def test_gradients_through_a_run(monkeypatch, x64, name, dimension):
    monkeypatch.setattr(radial_pairs, "CPU_TILE", 32)
    both = differentiated(ENERGIES[name], dimension)
    assert_matches_differences(lambda v: both(v)[0], both(INPUTS)[1], INPUTS)


@slow
@pytest.mark.parametrize("power", [0.5, 1, 2.5])
@pytest.mark.parametrize("radial", [True, False])
def test_a_length_scale_has_a_gradient_whatever_happens_at_zero(radial, power):
    x = np.r_[normal(5, 2), [[0, 0]]]
    distances = np.linalg.norm(x[:, None] - x, axis=2)

    def value(scale, height):
        def k(r):
            return height * jnp.exp(-((r / scale) ** power))

        def W(u, v):
            return height * jnp.exp(-(jnp.linalg.norm((u - v) / scale) ** power))

        energy = pj.Radial(k) if radial else pj.Potential(no_force, W)
        found = pj.variation(pj.init(KEY, x), energy, WARM)
        return found.value + 0 * found.gradient.sum()

    terms = np.exp(-(distances**power)) / 2
    expected = np.mean(terms * power * distances**power), terms.mean()
    np.testing.assert_allclose(jax.jit(jax.grad(value, (0, 1)))(1.0, 1.0), expected, rtol=5e-3)


@slow
@pytest.mark.parametrize("power", [1, 12])
@pytest.mark.parametrize("radial", [True, False])
def test_a_pole_that_is_guarded_by_hand_stays_out_of_the_energy(radial, power):
    def value(height):
        def k(r):
            return jnp.where(r > 0, height / jnp.where(r > 0, r, 1) ** power, 3)

        plain = pj.Potential(no_force, lambda u, v: k(jnp.abs(u - v)))
        return pj.variation(pj.init(KEY, [[0], [1]]), pj.Radial(k) if radial else plain, WARM).value

    expected = 1 / 4 + radial * 3 / 4, 1 / 4  # a Potential counts any pole as 0
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(value))(1.0), expected, rtol=1e-5)


@slow
def test_an_interaction_has_its_limit_where_its_formula_has_none():
    state = pj.init(KEY, np.r_[normal(20, 3), [[0, 0, 0]]])
    energy = pj.Potential(no_force, lambda u, v: PROFILES["sinc"][0](jnp.linalg.norm(u - v)))
    assert_field(pj.variation(state, energy, WARM), exact(state, "sinc"), 1e-5)


@slow
@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("lattice", ENERGIES["pairs"]),
        (
            "internal",
            lambda a: pj.Radial(lambda r: gaussian(r / a / 0.32**0.5) / 0.32 / np.pi / a**2),
        ),
    ],
)
def test_gradients_on_a_lattice_are_those_of_the_pairs(name, same):
    found, expected = (differentiated(make)(INPUTS)[1] for make in (ENERGIES[name], same))
    for key in INPUTS:
        assert found[key] == pytest.approx(float(expected[key]), rel=1e-2), key


@slow
@pytest.mark.parametrize("name", ["pairs", "lattice", "batches", "internal"])
def test_sweeps_and_checkpoints(tmp_path, name):
    start, energy = cloud(80, 2), ENERGIES[name](1.0) + pj.Potential(bowl)
    options = {"step_fn": pj.langevin_step, "every": 2}
    whole = pj.run(start, energy, WARM, 6, **options)
    assert whole[1].converged.all()
    pj.train(start, energy, WARM, 4, checkpoint=tmp_path / "run", **options)
    assert_identical(
        pj.train(start, energy, WARM, 6, checkpoint=tmp_path / "run", **options), whole
    )
    lanes = pj.sweep(start, energy, pj.grid(beta=[1, 2], step_size=0.05), 6, **options)[0]
    np.testing.assert_allclose(lane(lanes, 1).particles, whole[0].particles, atol=1e-4)


@slow
def test_a_sweep_of_small_clouds_holds_one_large_lattice_at_a_time():
    def scratch(lanes):
        grid = pj.grid(beta=np.arange(1.0, lanes + 1), step_size=0.01)
        job = cloud(20, 3), pj.Internal(jnp.square, 0.5), grid, 2
        sweep = jax.jit(lambda: pj.sweep(*job, step_fn=pj.langevin_step))
        return sweep.lower().compile().memory_analysis().temp_size_in_bytes

    assert scratch(100) < 1.5 * scratch(1)


@slow
@pytest.mark.parametrize("options", [{}, {"lattice": 32}], ids=str)
@pytest.mark.parametrize(
    "step_fn", [pj.step, pj.kinetic_step, pj.metropolis_step, pj.birth_death_step]
)
def test_every_sampler_keeps_the_law_of_a_quadratic_attraction(step_fn, options):
    start = pj.init(KEY, normal(300) / 2)
    energy = pj.Potential(bowl) + pj.Radial(lambda r: 1.5 * r * r, **options)
    hyper = pj.Hyper(1, 0.1 if step_fn is pj.kinetic_step else 0.01)
    _, history = pj.run(
        start, energy, hyper, 1000, step_fn=step_fn, every=20,
        record=lambda s: jnp.cov(s.particles[:, 0], aweights=s.weights),
    )  # fmt: skip
    assert history.converged.all()
    assert history.record.mean() == pytest.approx(1 / 4, rel=0.06)


@slow
@pytest.mark.parametrize("step_fn", [pj.conic_step, pj.paper_step])
def test_the_other_steps_take_a_lattice(step_fn):
    ends = [
        pj.run(cloud(80, 2), pj.Potential(bowl) + ENERGIES[name](1.0), WARM, 3, step_fn=step_fn)[0]
        for name in ("lattice", "pairs")
    ]
    assert error(ends[0].particles, ends[1].particles) < 1e-3
    assert error(ends[0].weights, ends[1].weights) < 1e-3


@pytest.mark.parametrize(
    ("message", "make", "dimension"),
    [
        ("k must be a function", lambda: pj.Radial(3), 1),
        ("k must return one number", lambda: pj.Radial(lambda r: jnp.stack([r, r])), 1),
        ("lattice must be at least 8", lambda: pj.Radial(gaussian, lattice=2), 1),
        ("not both", lambda: pj.Radial(gaussian, lattice=32, batch_size=4), 1),
        ("batch_size must be at least 1", lambda: pj.Potential(bowl, jnp.dot, batch_size=0), 1),
        ("at most 3 columns.*batch_size", lambda: pj.Radial(gaussian, lattice=32), 4),
        ("lattice is too large", lambda: pj.Radial(gaussian, lattice=10_000), 3),
        ("width must be positive", lambda: pj.Internal(jnp.square, 0), 1),
        ("at most 3 columns", lambda: pj.Internal(jnp.square, 0.1), 4),
    ],
)
def test_bad_input_is_named(message, make, dimension):
    with pytest.raises((ValueError, TypeError), match=message):
        pj.variation(cloud(5, dimension), make(), WARM)


def test_too_many_pairs_are_refused_with_the_ways_out():
    crowd = jax.eval_shape(pj.init, KEY, jax.ShapeDtypeStruct((3 * 10**6, 2), np.float32))
    for energy in radial("log"), pj.Potential(bowl, jnp.dot):
        with pytest.raises(ValueError, match="every pair.*batch_size.*lattice"):
            pj.langevin_step.eval_shape(crowd, energy, WARM)
