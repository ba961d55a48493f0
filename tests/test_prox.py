import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from helpers import KEY, l1, oracle

import proxjax as pj
from proxjax._internal import blocks
from proxjax.prox import kernel

OPTIMISED = True
# weights, positions, potential, (beta, h, epsilon), the right new weights
TRAPS = {
    "cancellation": ([.7, .2, .1], [0, .1, 1e4], [0, 0, 0], (1e4, .1, .01), [.51117, .38883, .1]),
    "row underflows": ([.5, .5], [0, 1], [0, 1], (1e4, .3, 1e-3), [.5, .5]),
    "column underflows": ([1, 0], [0, 1], [0, 0], (1, .1, 1e-3), [.99297, .00703]),
    "large log z": ([.9, .1], [0, 100], [0, 1e3], (100, 1, 1e-3), [.9, .1]),
    "alpha near 1": ([.9, .1], [0, 1], [0, 0], (.01, 1, 1e-6), [.50125, .49875]),
    "slow": ([.7, .2, .1], [0, 1, 2], [0, 0, 0], (1, 1, 1e-4), [.50645, .30721, .18634]),
    "rounded gap": ([.7, .2, .1], [0, .02, 2000], [0, 0, 0], (1e4, .1, 1e-4), [.63213, .26787, .1]),
    "offset potential": ([.9, .1], [0, .05], [1e6, 1e6], (100, 1, 2e-5), [.53103, .46897]),
}  # fmt: skip


class Given(pj.Potential):
    """A potential given at each particle, with no drift."""

    values: jax.Array

    def __init__(self, values):
        super().__init__(jnp.sum)
        self.values = values

    def __call__(self, particles, weights, key):
        return 0.0, self.values, jnp.zeros_like(particles)


@pytest.mark.parametrize("dimension", [1, 9])
@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.slow
def test_float32_traps(name, dimension):
    weights, x, potential, settings, expected = TRAPS[name]
    x = np.pad(np.array(x)[:, None], ((0, 0), (0, dimension - 1)))
    hyper = pj.Hyper(*settings, noise_scale=0)
    # The slow row is far below the stated range, and needs about 1/κ iterations.
    solver = pj.Solver(max_iters=10**6) if name == "slow" else None
    state, stepped = pj.paper_step(
        pj.init(KEY, x, weights), Given(np.float32(potential)), hyper, solver
    )
    alone = pj.prox_update(weights, x, x, potential, hyper, solver)
    for result, info in alone, (state.weights, stepped):
        assert info.converged
        np.testing.assert_allclose(result, expected, atol=2e-5)
    if name == "slow":  # with the default limit it must own up
        assert not pj.prox_update(weights, x, x, potential, hyper)[1].converged


@pytest.mark.filterwarnings("ignore:If reg_type")
@pytest.mark.parametrize("dimension", [2, 7])
def test_equals_pot(x64, strict, dimension):
    rng = np.random.default_rng(dimension)
    old, potential, weights = rng.normal(size=(30, dimension)), rng.normal(size=30), rng.random(30)
    new = old + 0.2 * rng.normal(size=old.shape)
    for beta, h, epsilon in (1, 0.1, 0.5), (3, 0.5, 0.2), (0.05, 1e-3, 1):
        plan = ot.sinkhorn_unbalanced(
            weights, np.exp(-beta * potential), ot.dist(old, new) / 2, epsilon, (np.inf, h / beta),
            reg_type="entropy", stopThr=1e-15,
        )  # fmt: skip
        result, info = pj.prox_update(weights, old, new, potential, pj.Hyper(beta, h, epsilon))
        assert info.converged
        assert result.dtype == np.float64
        assert l1(result, plan.sum(axis=0)) < 1e-10


def hard_case(rng, size, dimension):
    """Clusters far from the origin, weights over 40 decades, and steep potentials."""
    epsilon, h, kappa = 10 ** rng.uniform([-5, -4, -1], [1, 0, 3])
    scale = np.sqrt(epsilon)
    centres = rng.normal(size=(3, dimension)) * scale * 10 ** rng.uniform(-1, 4)
    spread = scale * 10 ** rng.uniform(-1, 1.3) / np.sqrt(dimension)
    old = centres[rng.integers(3, size=size)] + spread * rng.normal(size=(size, dimension))
    moves = rng.normal(size=old.shape)
    moves *= scale * 10 ** rng.uniform(-2, 1.49) / np.linalg.norm(moves, axis=1).max()
    potential = (
        (rng.random(size) * 10 ** rng.uniform(-2, 2.69) + rng.choice([0, 1e4])) * epsilon / h
    )
    weights = 10 ** (-rng.random(size) * rng.choice([1, 10, 40])) * (
        rng.random(size) > 0.1 * rng.integers(2)
    )
    weights[0] = 1
    arrays = weights / weights.sum(), old, old + moves, potential
    return [np.float32(a) for a in arrays], [
        float(np.float32(v)) for v in (kappa * h / epsilon, h, epsilon)
    ]


@pytest.mark.parametrize("dimension", [1, 9])
@pytest.mark.slow
def test_hard_inputs_meet_the_standard(dimension):
    rng = np.random.default_rng(dimension)
    for _ in range(200):
        arrays, settings = hard_case(rng, 16, dimension)
        result, info = pj.prox_update(*arrays, pj.Hyper(*settings))
        assert info.converged
        assert info.iterations <= 300
        assert l1(result, oracle(*arrays, *settings)) < 1e-4


@pytest.mark.slow
def test_blocked_kernel_meets_the_standard(monkeypatch):
    monkeypatch.setattr(kernel, "STORED_ENTRIES", 0)
    monkeypatch.setattr(blocks, "MEMORY_ENTRIES", 5 * 23)  # 23 rows, in blocks of 5
    rng = np.random.default_rng(0)
    for _ in range(60):
        arrays, settings = hard_case(rng, 23, 6)
        result, info = pj.prox_update(*arrays, pj.Hyper(*settings))
        assert info.converged
        assert l1(result, oracle(*arrays, *settings)) < 1e-4


@pytest.mark.parametrize("dimension", [1, 9])
@pytest.mark.slow
def test_skip_changes_no_weight_beyond_rounding(dimension):
    rng = np.random.default_rng(dimension)
    skips = 0
    for _ in range(60):
        epsilon, beta = 10 ** rng.uniform([-7 if dimension == 1 else -3.5, 0], [-1, 3])
        hyper = pj.Hyper(beta, beta * epsilon / 10, epsilon)
        cloud, weights = rng.normal(size=(8, dimension)) + 30, 10 ** -rng.uniform(0, 6, 8)
        potential = np.float32(rng.normal(size=8) * 30 / beta)
        state = pj.init(KEY, cloud, weights)
        for _ in range(8):  # later steps lean on an anchor that has gone stale
            before = state
            state, info = pj.paper_step(before, Given(potential), hyper)
            if info.skipped:
                skips += 1
                problem = before.weights, before.particles, state.particles, potential
                exact = oracle(*problem, beta, beta * epsilon / 10, epsilon)
                np.testing.assert_allclose(state.weights, exact, rtol=1.2e-7)
    assert 100 < skips < 400  # both sides of the threshold were tried


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("argument", [1, 2, 3])
def test_non_finite_input_does_not_converge(argument, bad):
    arguments = [np.ones(2), np.zeros((2, 1)), np.zeros((2, 1)), np.zeros(2)]
    arguments[argument][0] = bad
    assert not pj.prox_update(*arguments, pj.Hyper(1, 1))[1].converged


def test_traced_bad_values_show_in_converged():
    @jax.jit
    def converged(weight, beta, h, epsilon):
        x, hyper = np.array([[0.0], [1.0]]), pj.Hyper(beta, h, epsilon)
        return pj.prox_update([1.0, weight], x, x, [0, 0], hyper)[1].converged

    assert converged(1, 1, 1, 1)
    for values in (-1, 1, 1, 1), (1, -1, -1, 1), (1, 1, 0, 1), (1, 1, 1, -1):
        assert not converged(*values)


def test_giving_up_is_reported():
    x = [[0.0], [1.0]]
    _, info = pj.prox_update([0.9, 0.1], x, x, [0, 0], pj.Hyper(1, 1, 1), pj.Solver(max_iters=2))
    assert (info.iterations, info.converged) == (2, False)
