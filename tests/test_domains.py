import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, WARM, assert_identical, bowl, normal
from scipy import optimize, special, stats

import proxjax as pj

OPTIMISED = True
FREE = pj.Potential(lambda u: 0.0)
STEPS = [pj.step, pj.kinetic_step, pj.birth_death_step]


def uniform(size, dimension, low, high):
    return np.random.default_rng(0).uniform(low, high, (size, dimension))


@pytest.mark.slow
def test_a_study_finds_kuramotos_order_parameter_on_the_circle():
    def kuramoto(K):
        return pj.Potential(lambda u: 0.0, lambda u, v: -K * jnp.cos(u - v))

    def order(state):
        return jnp.abs(state.weights @ jnp.exp(1j * state.particles[:, 0]))

    result = pj.study(
        lambda key: pj.init(key, jax.random.normal(key, (150, 1)), domain=pj.Periodic()),
        kuramoto, pj.grid(beta=[1, 2], step_size=0.02), 400,
        seeds=2, parameters={"K": [0.5, 3]}, every=10, record=order,
    )  # fmt: skip
    assert list(result.axes) == ["seed", "beta", "K"]
    assert np.abs(result.state.particles).max() <= np.pi
    assert result.select(K=0.5).history.record[..., 25:].mean() < 0.1
    for beta in 1, 2:
        k = 3 * beta
        exact = optimize.brentq(lambda r, k=k: special.i1(k * r) / special.i0(k * r) - r, 0.1, 1)
        found = result.select(beta=beta, K=3).history.record[:, 25:]
        assert found.mean() == pytest.approx(exact, abs=0.025)


@pytest.mark.slow
def test_reflected_diffusion_decays_as_its_cosine_series():
    start = pj.init(KEY, np.full((2000, 2), 0.1), domain=pj.Box(0, [1, np.inf]))
    state, history = pj.run(start, FREE, pj.Hyper(1, 2e-3), 40)
    assert not history.skipped.any()
    assert state.particles.min() >= 0
    x, y = np.asarray(state.particles).T
    expected = np.cos(0.1 * np.pi) * np.exp(-(np.pi**2) * 0.08)
    assert state.weights @ np.cos(np.pi * x) == pytest.approx(expected, abs=0.025)
    assert state.weights @ y == pytest.approx(stats.foldnorm(0.25, scale=0.4).mean(), abs=0.012)


@pytest.mark.parametrize("step_fn", STEPS)
@pytest.mark.slow
def test_a_slope_against_a_wall(step_fn):
    start = pj.init(KEY, uniform(400, 1, 0, 1), domain=pj.Box(0, 1))
    hyper = pj.Hyper(1, 0.02 if step_fn is pj.kinetic_step else 1e-3)
    _, history = pj.run(
        start, pj.Potential(lambda u: 3 * u[0]), hyper, 2000,
        step_fn=step_fn, every=20, record=lambda s: s.weights @ s.particles[:, 0],
    )  # fmt: skip
    assert history.record[30:].mean() == pytest.approx(1 / 3 - 1 / np.expm1(3), abs=0.012)


@pytest.mark.parametrize("step_fn", STEPS)
@pytest.mark.slow
def test_von_mises_fisher_on_the_sphere(step_fn):
    start = pj.init(KEY, normal(500, 3), domain=pj.Sphere())
    hyper = pj.Hyper(2, 0.1 if step_fn is pj.kinetic_step else 0.01)
    state, history = pj.run(
        start, pj.Potential(lambda u: -2 * u[2]), hyper, 800,
        step_fn=step_fn, every=10, record=lambda s: s.weights @ s.particles[:, 2],
    )  # fmt: skip
    np.testing.assert_allclose(np.linalg.norm(state.particles, axis=1), 1, atol=1e-6)
    assert history.record[30:].mean() == pytest.approx(1 / np.tanh(4) - 1 / 4, abs=0.02)


@pytest.mark.slow
def test_density_and_free_energy_of_uniform_laws():
    for domain, draws, volume, edge in [
        (pj.Periodic(), uniform(4000, 1, -20 * np.pi, 20 * np.pi), 2 * np.pi, [[np.pi], [-9]]),
        (pj.Box(0, [1, 5]), uniform(4000, 2, 0, [1, 5]), 5, [[0, 2], [0.5, 5]]),
        (pj.Sphere(), normal(4000, 3), 4 * np.pi, [[0, 0, 1]]),
    ]:
        states = [pj.init(KEY, particles, domain=domain) for particles in np.split(draws, 4)]
        energies = [pj.free_energy(state, FREE, pj.Hyper(1, 1)) for state in states]
        np.testing.assert_allclose(energies, -np.log(volume), atol=0.06)
        densities = np.mean([pj.density(state, edge) for state in states], axis=0)
        np.testing.assert_allclose(densities, 1 / volume, rtol=0.1)


@pytest.mark.slow
def test_density_and_entropy_of_peaked_laws():
    law = stats.vonmises_fisher([0, 1, 0], 6, seed=0)
    state, points = pj.init(KEY, law.rvs(2000), domain=pj.Sphere()), law.rvs(200)
    assert np.mean(np.abs(pj.density(state, points) / law.pdf(points) - 1)) < 0.15
    assert pj.free_energy(state, FREE, pj.Hyper(1, 1)) == pytest.approx(-law.entropy(), abs=0.08)

    line, across_the_seam = np.linspace(-np.pi, np.pi, 500), np.pi + 0.3 * normal(500)
    for domain, particles in (
        (pj.Periodic(), across_the_seam),
        (pj.Box(0, np.inf), abs(normal(500)) / 2),
    ):
        values = pj.density(pj.init(KEY, particles, domain=domain), line)
        assert np.trapezoid(values, line) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("by_product", "of_angle"),
    [
        (lambda u, v: 1 / jnp.sqrt(2 - 2 * u @ v), lambda a: 1 / (2 * np.sin(a / 2))),
        (lambda u, v: jnp.arccos(u @ v) ** 2, lambda a: a**2),
        (lambda u, v: jnp.exp(-jnp.arccos(jnp.clip(u @ v, -1, 1))), lambda a: np.exp(-a)),
        (lambda u, v: -jnp.log(jnp.abs(1 - u @ v)), lambda a: -np.log(1 - np.cos(a))),
    ],
)
def test_rounding_hides_no_singular_pair_on_the_sphere(by_product, of_angle):
    x = normal(200, 3)
    x[-1] = -x[0]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        pairs = of_angle(np.where(np.eye(200), 0, np.arccos((x @ x.T).clip(-1, 1))))
    state = pj.init(KEY, x, domain=pj.Sphere())
    value, _, gradient = pj.variation(state, pj.Potential(lambda u: 0.0, by_product), WARM)
    assert value == pytest.approx(pairs[np.isfinite(pairs)].sum() / (2 * 200**2), rel=1e-3)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("domain", [pj.Sphere(), pj.Box(-9, 9, [True, False])])
@pytest.mark.slow
def test_checkpoints_keep_the_domain(tmp_path, domain):
    job = pj.Potential(bowl), WARM, 5
    result = pj.train(pj.init(KEY, normal(30, 2), domain=domain), *job, checkpoint=tmp_path / "run")
    assert_identical(pj.load(tmp_path / "run"), result)
    with pytest.raises(pj.CheckpointError, match="domain differs"):
        pj.train(pj.init(KEY, result[0].particles), *job, checkpoint=tmp_path / "run")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("within the box", lambda: pj.init(KEY, [[2.0]], domain=pj.Box(0, 1))),
        ("must have 1 coordinates", lambda: pj.init(KEY, [[0.5]], domain=pj.Box(0, [1, 1]))),
        ("positive", lambda: pj.Box(1, 0)),
        ("non-zero", lambda: pj.init(KEY, np.eye(3, 2), domain=pj.Sphere())),
        ("no domain", lambda: pj.paper_step(pj.init(KEY, [[0]], domain=pj.Periodic()), FREE, WARM)),
    ],
)
def test_mistakes_are_named(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_a_boxs_kernel_sums_the_images_of_each_coordinate():
    low, high = np.array([0, 0, -np.inf, 1, -np.inf, -3]), np.array([4, 8, 2, np.inf, np.inf, 3])
    rng, width = np.random.default_rng(0), np.float32([0.5, 0.6, 2, 1, 3, 0.7])
    x = rng.uniform(np.maximum(low, -4), np.minimum(high, 9), (200, 6))
    x[0, 0], x[1, 2] = 0, 2  # on walls
    state = pj.init(KEY, x, domain=pj.Box(low, high, np.arange(6) == 1))
    x = np.float64(state.particles).T
    images = [
        [x[0], -x[0], 8 - x[0]],
        [x[1], x[1] + 8, x[1] - 8],
        [x[2], 4 - x[2]],
        [x[3], 2 - x[3]],
        [x[4]],
        [x[5], -6 - x[5], 6 - x[5]],
    ]
    factors = [
        sum(np.exp(-(((own[:, None] - image) / w) ** 2) / 2) for image in some)
        for own, some, w in zip(x, images, width, strict=True)
    ]
    found = jax.jit(lambda s: s.domain.kernel(s.particles, s.particles, width))(state)
    np.testing.assert_allclose(found, np.prod(factors, axis=0), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("size", [300, 1000])
@pytest.mark.parametrize("side", [1, -1])
def test_a_far_wall_changes_nothing_at_a_near_one(side, size):
    x, hyper = side * uniform(size, 1, 0, 0.2), pj.Hyper(1, 1e-3)
    (alone, _), (found, info) = (
        pj.step(pj.init(KEY, x, domain=pj.Box(*sorted([0, side * far]))), FREE, hyper)
        for far in (np.inf, 1e8)
    )
    assert not info.skipped
    np.testing.assert_allclose(found.particles, alone.particles, atol=1e-7)
    np.testing.assert_allclose(found.weights, alone.weights, rtol=1e-4)
