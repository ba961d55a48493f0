"""The duality gap, against quadrature in the plane."""

import contextlib

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, normal
from scipy import optimize, special, stats

import proxjax as pj
from benchmarks import diagnostics

OPTIMISED = True
X, BETA, DECAY = normal(30, 2), 50, 0.02
Y = 0.5 * np.tanh(X @ [1.5, -1]) + 0.3 * np.tanh(X @ [0.5, 2])
HYPER = pj.Hyper(BETA, 0.1, weight_decay=DECAY)
PLANE = np.stack(np.meshgrid(*[np.linspace(-7, 7, 141)] * 2), -1).reshape(-1, 2)
P, PENALTY, CELL = np.tanh(PLANE @ X.T), DECAY * np.sum(PLANE**2, axis=1) / 2, 0.01


def neuron(theta, x):
    return jnp.tanh(theta @ x)


def gibbs(f):
    return special.softmax(-BETA * (2 * P @ (f - Y) / 30 + PENALTY))


def free_energy(law):
    return np.mean((law @ P - Y) ** 2) + law @ PENALTY + special.xlogy(law, law / CELL).sum() / BETA


def optimum():
    return gibbs(optimize.root(lambda f: gibbs(f) @ P - f, Y, method="lm").x)


def measured(law, size, seed):
    """The estimate from a sample of the law, and the law's gap given that sample's potential."""
    rng = np.random.default_rng(seed)
    points = rng.choice(PLANE, size, p=law) + rng.uniform(-0.05, 0.05, (size, 2))
    exact = stats.entropy(law, gibbs(np.tanh(points @ X.T).mean(axis=0))) / BETA
    return pj.duality_gap(pj.init(KEY, points), pj.Risk(X, Y, neuron), HYPER), exact


@pytest.mark.slow
def test_it_matches_quadrature_and_bounds_the_distance_from_the_optimum():
    best = optimum()
    for tilt in 0.1, 0.5:
        law = special.softmax(np.log(best + 1e-300) + tilt * PLANE[:, 0])
        for seed in range(3):
            gap, exact = measured(law, 1000, seed)
            assert abs(gap.value - exact) < gap.error < exact + 0.2 / BETA
            assert gap.value + gap.error > free_energy(law) - free_energy(best)


@pytest.mark.slow
def test_it_goes_to_zero_and_is_never_negative_beyond_its_bar():
    small, large = (
        [measured(optimum(), size, seed)[0] for seed in range(3)] for size in (150, 1000)
    )
    assert all(gap.value > -gap.error for gap in small + large)
    assert np.mean(np.abs(large), axis=0).sum() < np.mean(np.abs(small), axis=0).sum() / 2


@pytest.mark.slow
def test_training_closes_it():
    start, risk = pj.init(KEY, normal(4000, 2)), pj.Risk(X, Y, neuron)
    early = pj.run(start, risk, HYPER, 30)[0]
    before, after = (
        pj.duality_gap(s, risk, HYPER) for s in (early, pj.run(early, risk, HYPER, 2000)[0])
    )
    assert abs(after.value) < after.error < (before.value - before.error) / 5


@pytest.mark.slow
def test_draws_from_a_cold_networks_optimum_have_no_gap_whatever_their_order_or_padding():
    net, rng = diagnostics.network(features=1, beta=300, decay=0.1), np.random.default_rng(0)
    x = net.draw(rng, net.optimum(), 500)[0]
    padded = np.repeat(x, 2, axis=0) + 5 * (np.arange(1000) % 2)[:, None]
    for state in (
        pj.init(KEY, x),
        pj.init(KEY, x[np.argsort(x[:, 0])]),
        pj.init(KEY, padded, np.arange(1000) % 2 == 0),
        net.state,
    ):
        gap = pj.duality_gap(state, net.risk, net.hyper)
        assert abs(gap.value) < gap.error
    assert gap.value + gap.error < 1 / 300


@pytest.mark.slow
@pytest.mark.parametrize("size", [150, 500])
def test_a_shell_or_a_few_copied_points_get_no_false_certificate(size):
    # With a linear neuron and y = 0, the optimum is the standard normal law.
    risk = pj.Risk(normal(20, 4), np.zeros(20), lambda theta, x: theta @ x / 10)
    hyper = pj.Hyper(10, 0.1, weight_decay=0.1)
    for seed, width in enumerate([0.01, 0.03, 0.03, 0.1, 0.1, 0.3]):
        x, radii = normal(size, 4, seed), 2 + width * normal(size, seed=99)
        shell = radii * x / np.linalg.norm(x, axis=1, keepdims=True)
        own = stats.norm(0, width).entropy() + np.log(2 * np.pi**2) + 3 * np.log(radii).mean()
        exact = (np.mean(radii**2) / 2 + 2 * np.log(2 * np.pi) - own) / 10
        with contextlib.suppress(ValueError):
            assert sum(pj.duality_gap(pj.init(KEY, shell), risk, hyper)) > exact
    with pytest.raises(ValueError, match="not counting copies"):
        pj.duality_gap(pj.init(KEY, np.tile(normal(10, 4), (size // 10, 1))), risk, hyper)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("weight_decay", {"hyper": pj.Hyper(1, 1)}),
        ("at most 4 columns", {"state": pj.init(KEY, normal(150, 5))}),
        ("effective sample size", {"state": pj.init(KEY, normal(50, 2))}),
        ("convex", {"energy": pj.Risk(X, Y, neuron, lambda f, y: jnp.tanh(optax.l2_loss(f, y)))}),
        ("takes a Risk", {"energy": pj.Potential(jnp.sum)}),
        ("cannot be estimated", {"energy": pj.Risk(X, 9 * Y**2, lambda t, x: (t @ x) ** 2 / 9)}),
    ],
)
def test_it_refuses_where_it_is_unreliable(message, change):
    job = {"state": pj.init(KEY, normal(150, 2)), "energy": pj.Risk(X, Y, neuron), "hyper": HYPER}
    with pytest.raises(ValueError, match=message):
        pj.duality_gap(**job | change)
