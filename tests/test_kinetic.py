import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, bowl, normal
from scipy import linalg, stats

import proxjax as pj

OPTIMISED = True


def test_positions_and_velocities_reach_their_gibbs_law_at_each_friction():
    def well(u):
        return (u**2 - 1) ** 2 + u / 4

    grid = pj.grid(beta=1.5, step_size=0.05, friction=[0.5, 3])
    job = pj.init(KEY, np.ones((5000, 1))), pj.Potential(well), grid, 2000
    states, _ = pj.sweep(*job, step_fn=pj.kinetic_step, every=2000)
    line = np.linspace(-3, 3, 6001)
    cdf = np.cumsum(np.exp(-1.5 * well(line)))
    for x, v in zip(states.particles[..., 0], states.extra["velocity"][..., 0], strict=True):
        assert stats.kstest(x, lambda x: np.interp(x, line, cdf / cdf[-1])).pvalue > 1e-3
        assert stats.kstest(v * np.sqrt(1.5), "norm").pvalue > 1e-3


def test_the_error_is_of_second_order(x64):
    exact = (linalg.expm(2 * np.array([[0, 1], [-1, -0.7]])) @ [1, 0.5])[0]

    def error(steps):
        start = pj.init(KEY, [[1.0]], extra={"velocity": [[0.5]]})
        hyper = pj.Hyper(np.inf, 2 / steps, friction=0.7)
        end, _ = pj.run(start, pj.Potential(bowl), hyper, steps, step_fn=pj.kinetic_step)
        return abs(end.particles[0, 0] - exact)

    assert [error(n) / error(2 * n) for n in (20, 40)] == pytest.approx([4, 4], rel=0.05)


def test_it_stays_of_second_order_when_the_step_size_drops(x64):
    exact = (linalg.expm(2 * np.array([[0, 1], [-1, -0.7]])) @ [1, 0.5])[0]

    def error(steps):
        def schedule(step):
            return pj.Hyper(np.inf, jnp.where(step < steps, 1, 0.1) / steps, friction=0.7)

        start = pj.init(KEY, [[1.0]], extra={"velocity": [[0.5]]})
        end, _ = pj.run(start, pj.Potential(bowl), schedule, 11 * steps, step_fn=pj.kinetic_step)
        return abs(end.particles[0, 0] - exact)

    assert error(20) / error(40) == pytest.approx(4, rel=0.05)


def test_with_an_interaction_the_variance_is_exact_even_at_a_long_step():
    energy = pj.Potential(bowl, lambda u, v: bowl(u - v))
    job = pj.init(KEY, normal(500)), energy, pj.Hyper(2, 0.5), 600
    _, history = pj.run(*job, step_fn=pj.kinetic_step, record=lambda s: jnp.var(s.particles))
    assert history.record[100:].mean() == pytest.approx(1 / 4, rel=0.02)
