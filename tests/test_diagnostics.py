import jax
import numpy as np
import pytest
from helpers import KEY, normal
from scipy import integrate, special, stats

import proxjax as pj
from benchmarks import diagnostics

OPTIMISED = True
LINE = np.linspace(-2.5, 2.5, 1001)


def well(u):
    return (u**2 - 1) ** 2 + 0.3 * u


@pytest.mark.parametrize("h", [1e-2, 1e-3, 1e-4])
@pytest.mark.slow
def test_density_beats_scipy_on_a_double_well(h):
    gibbs = np.exp(-2 * well(LINE)) / np.trapezoid(np.exp(-2 * well(LINE)), LINE)
    draws = np.random.default_rng(0).random((4, 500, 1))
    particles = np.interp(draws, np.cumsum(gibbs) / gibbs.sum(), LINE)
    starts = jax.vmap(pj.init)(jax.random.split(KEY, 4), particles)
    states, _ = pj.sweep(starts, pj.Potential(well), pj.Hyper(2, h), 300, every=300)
    ours = pj.density(states, LINE[:, None])
    theirs = np.array([stats.gaussian_kde(cloud[:, 0])(LINE) for cloud in states.particles])
    np.testing.assert_allclose(np.trapezoid(ours, LINE), 1, atol=1e-3)
    assert np.abs(ours - gibbs).sum() < 0.8 * np.abs(theirs - gibbs).sum()


def test_density_follows_weights_scale_copies_and_an_outlier():
    mixing, offset = np.array([[30.0, 0], [29, 1e-1]]), np.array([1e3, -5])
    white = normal(2000, 2)
    white[:200], white[-1] = white[200:400], -9
    state = pj.init(KEY, white @ mixing.T + offset, np.exp(white[:, 0] / 2), mass=7)
    points = normal(300, 2, seed=1) + np.array([0.5, 0])
    exact = stats.multivariate_normal([0.5, 0]).pdf(points) / np.linalg.det(mixing)
    assert np.mean(np.abs(pj.density(state, points @ mixing.T + offset) / exact - 1)) < 0.2


@pytest.mark.slow
def test_density_is_not_fooled_by_tails_weightless_particles_or_near_copies():
    line, x = np.linspace(-6, 6, 601), normal(6000)

    def error(particles, weights=None, law=stats.norm):
        found = pj.density(pj.init(KEY, particles, weights), line)
        return np.trapezoid(np.abs(found - law.pdf(line)), line)

    assert error(np.r_[x[:999], [[1e5]]]) < 0.1
    assert error(stats.cauchy.rvs(size=(1000, 1), random_state=0), law=stats.cauchy) < 0.12
    assert max(error(x, np.arange(6000) % 2 == odd) for odd in (0, 1)) < 0.07
    copies = np.tile(x[:500], (2, 1))
    assert error(copies + 1e-4 * normal(1000, seed=1)) == pytest.approx(error(copies), abs=0.01)


def entropy(particles, weights=None, **options):
    state = pj.init(KEY, particles, weights, **options)
    return -pj.free_energy(state, pj.Potential(lambda u: 0.0), pj.Hyper(1, 1))


def mixture(rng, dimension, gap, fraction, ratio):
    """A sample of two Gaussians, and the log-density of each point."""
    centre = gap * rng.normal(size=dimension)
    centre *= gap / (np.linalg.norm(centre) or 1)
    second = rng.random(1000) < fraction
    white = rng.normal(size=(1000, dimension))
    x = np.where(second[:, None], centre + ratio * white, white)
    logs = [stats.norm.logpdf(x).sum(1), stats.norm.logpdf(x, centre, ratio).sum(1)]
    return x, special.logsumexp(logs, axis=0, b=[[1 - fraction], [fraction]])


# Compared with the sample's own mean log-density, since in 50 dimensions that of any 1,000 points
# is itself 0.16 from the entropy. In a free energy, the energy's term cancels that.
@pytest.mark.parametrize("dimension", [1, 3, 6, 20, 50])
@pytest.mark.slow
def test_entropy_of_gaussians_and_mixtures(dimension):
    rng = np.random.default_rng(dimension)
    cases = [(0, 0, 1), (3, 0.5, 1), (6, 0.5, 1), (20, 0.2, 1), (8, 0.3, 0.5)]
    for case in cases if dimension <= 8 else cases[:1]:  # past that, only a Gaussian is claimed
        x, logs = mixture(rng, dimension, *case)
        assert entropy(x) == pytest.approx(-logs.mean(), abs=0.2), case

        scales = rng.uniform(0.1, 10, dimension)
        mixed = x @ stats.special_ortho_group(dimension, seed=rng).rvs() if dimension > 1 else x
        expected = np.log(scales).sum() - logs.mean()
        assert entropy(mixed * scales + 50) == pytest.approx(expected, abs=0.2), case

        copies = np.r_[np.arange(50), np.arange(950)]
        assert entropy(x[copies]) == pytest.approx(-logs[copies].mean(), abs=0.2), case

        weights = rng.exponential(size=1000) ** 0.5
        assert entropy(x, weights) == pytest.approx(-np.average(logs, weights=weights), abs=0.2)

    x = normal(1000, dimension)  # weighted into N(0.5, 0.8²) along one axis
    logs = stats.norm.logpdf(x[:, 0], 0.5, 0.8) + stats.norm.logpdf(x[:, 1:]).sum(1)
    weights = np.exp(logs - stats.norm.logpdf(x).sum(1))
    assert entropy(x, weights) == pytest.approx(-np.average(logs, weights=weights), abs=0.2)


@pytest.mark.slow
def test_entropy_of_laws_that_are_far_from_gaussian():
    rng = np.random.default_rng(0)
    assert entropy(rng.laplace(size=(1000, 3))) == pytest.approx(3 * np.log(2 * np.e), abs=0.2)
    modes = 10 * rng.integers(3, size=(1000, 1)) * np.array([[1, 0, 0]])
    exact = np.log(3) + 3 * stats.norm.entropy()
    assert entropy(normal(1000, 3) + modes) == pytest.approx(exact, abs=0.2)
    gibbs = np.exp(-2 * well(LINE)) / np.trapezoid(np.exp(-2 * well(LINE)), LINE)
    exact = integrate.trapezoid(special.entr(gibbs), LINE)
    assert entropy(np.linspace(-2.5, 2.5, 1001)[:, None], gibbs) == pytest.approx(exact, abs=0.2)


@pytest.mark.parametrize("dimension", [2, 4])
@pytest.mark.slow
def test_entropy_of_awkward_laws(dimension):
    for name, law in diagnostics.LAWS.items():
        error = diagnostics.entropy_error(*law(np.random.default_rng(7), dimension))
        assert abs(error) < 0.2, name


@pytest.mark.slow
def test_entropy_of_a_networks_law_and_of_its_fold():
    net = diagnostics.network(features=5, beta=300, decay=0.1)
    x, logs = net.draw(np.random.default_rng(0), net.optimum(), 1000)
    assert abs(diagnostics.entropy_error(x, logs)) < 0.2
    for cloud in x, net.state.particles:
        lost = entropy(cloud) - entropy(cloud * np.sign(cloud[:, :1]))
        assert lost == pytest.approx(np.log(2), abs=0.15)


@pytest.mark.parametrize(
    "particles", [np.ones((5, 1)), np.ones((5, 4)), normal(2, 9), normal(20, 21)]
)
@pytest.mark.slow
def test_degenerate_clouds_give_numbers(particles):
    assert np.isfinite(entropy(particles))
    assert not np.isnan(pj.density(pj.init(KEY, particles), particles)).any()
