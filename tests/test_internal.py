"""`Internal`, against sums of Gaussians in closed form, and Barenblatt's profile."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, WARM, normal
from scipy import special, stats
from test_interactions import assert_field, error

import proxjax as pj

slow = pytest.mark.slow
WIDTH = 0.3
SQUARE = pj.Internal(jnp.square, WIDTH)


def of_the_square(sources, weights, points, width=WIDTH):
    """For f = ρ², ψ is twice the sum of Gaussians that are √2 times as wide."""
    gaps = np.float64(points)[:, None] - np.float64(sources)
    terms = np.exp(-np.sum(gaps**2, axis=2) / (4 * width**2)) * np.float64(weights)
    terms *= 2 / (4 * np.pi * width**2) ** (gaps.shape[2] / 2)
    return terms.sum(axis=1), np.einsum("ij,ijk->ik", terms, gaps) / (-2 * width**2)


@pytest.mark.parametrize("dimension", [1, pytest.param(2, marks=slow), pytest.param(3, marks=slow)])
def test_the_square_is_a_gaussian_interaction(strict, dimension):
    x, weights = normal(400, dimension), np.random.default_rng(1).exponential(size=400)
    far, weightless = x.copy(), x.copy()
    far[:10] = 1e4 * np.arange(1, 11)[:, None]
    weightless[::2] += 1e4
    for unit, particles, own in [
        (1, x, weights),
        (0.01, x, weights),
        (100, x + 30, weights),
        (1, far, weights),
        (1, weightless, weights * (np.arange(400) % 2)),
    ]:
        state = pj.init(KEY, unit * particles, own, mass=2)
        found = pj.variation(state, pj.Internal(jnp.square, unit * WIDTH), WARM)
        expected = of_the_square(state.particles, state.weights, state.particles, unit * WIDTH)
        assert_field(found, expected, 3e-3)
        assert found.value == pytest.approx(np.float64(state.weights) @ expected[0] / 2, rel=1e-3)


@slow
@pytest.mark.parametrize(
    ("domain", "images"),
    [
        (pj.Periodic(0, 2.5), lambda x: [x + 2.5 * n for n in range(-2, 3)]),
        (pj.Periodic(0, 1e3), lambda x: [x - 1e3, x, x + 1e3]),
        (pj.Box(0, 4), lambda x: [x, -x, 8 - x]),
        (pj.Box(0, np.inf), lambda x: [x, -x]),
        (pj.Box(-1e5, 1e5), lambda x: [x]),
    ],
)
def test_walls_and_periods_add_images(domain, images):
    x = normal(300) if domain.periodic else np.abs(normal(300))
    state = pj.init(KEY, x, domain=domain)
    sources = np.concatenate(images(np.float64(state.particles)))
    expected = functools.partial(of_the_square, sources, 1 / 300)
    assert_field(pj.variation(state, SQUARE, WARM), expected(state.particles), 3e-3)
    points = np.linspace(0, 2.5, 20)[:, None]
    assert_field(pj.field(state, SQUARE, WARM, points), expected(points), 3e-3)


@slow
def test_the_entropy_of_one_blob():
    energy = pj.Internal(lambda density: density * jnp.log(density), WIDTH)
    state = pj.init(KEY, [[0.0, 0], [1e4, 0], [0, 1e4]], [1, 1, 0])
    value, _, gradient = pj.variation(state, energy, WARM)
    assert value == pytest.approx(-np.log(2 * 2 * np.pi * np.e * WIDTH**2), rel=1e-3)
    np.testing.assert_allclose(gradient, 0, atol=0.01)


@slow
@pytest.mark.parametrize("m", [2, 3])
@pytest.mark.parametrize(("dimension", "size", "width"), [(1, 500, 0.04), (2, 4000, 0.07)])
def test_barenblatts_profile(m, dimension, size, width):
    """ρ is proportional to (1 - r²/R²)^q, with q = 1/(m - 1), and R grows as t^b."""
    q, b, half = 1 / (m - 1), 1 / (dimension * (m - 1) + 2), dimension / 2
    k = b * (m - 1) / (2 * m)
    volume = np.pi**half * special.gamma(q + 1) / special.gamma(q + 1 + half)
    radius = (k**q * volume) ** (-1 / (2 * q + dimension))
    index = np.arange(size)
    angles = index * np.pi * (1 if dimension == 1 else 3 - np.sqrt(5))
    squares = stats.beta.ppf((index + 0.5) / size, half, q + 1)
    x = radius * np.sqrt(squares)[:, None] * np.c_[np.cos(angles), np.sin(angles)][:, :dimension]

    energy = pj.Internal(lambda density: density**m / (m - 1), width, lattice=256 // dimension)
    state, history = pj.run(pj.init(KEY, 0.2**b * x), energy, pj.Hyper(np.inf, 5e-4), 1600)
    found = np.sort(np.sum(np.square(state.particles), axis=1))
    assert history.converged.all()
    assert found.mean() == pytest.approx(radius**2 * squares.mean(), rel=0.02)
    assert error(np.sqrt(found), radius * np.sqrt(squares)) < 0.03


@slow
def test_a_cloud_that_outgrows_the_lattice_is_reported():
    energy = pj.Internal(jnp.square, 0.1, lattice=128)
    x = normal(200) / 2
    neighbours = np.r_[x, [[50], [50.2]]]
    assert np.isnan(pj.variation(pj.init(KEY, neighbours), energy, WARM).value)
    with pytest.raises(pj.TrainingError, match="raise `lattice` in Internal") as failure:
        pj.train(pj.init(KEY, x), energy, pj.Hyper(1, 0.005), 2000)
    assert failure.value.state.step > 50


def test_a_sphere_is_refused():
    with pytest.raises(ValueError, match="Sphere"):
        pj.variation(pj.init(KEY, normal(5, 3), domain=pj.Sphere()), SQUARE, WARM)
