"""A history at chosen steps."""

import chex
import jax
import numpy as np
import pytest
from helpers import HYPER, KEY, assert_identical, bowl, setup

import proxjax as pj

OPTIMISED = True
AT = [1, 2, 3, 5, 7, 9, 30, 31]


def record(state):
    return state.particles[0]


def picked(history, at):
    return jax.tree.map(
        lambda a: np.take(np.asarray(a), np.array(at) - 1, history.step.ndim - 1), history
    )


@pytest.mark.slow
@pytest.mark.parametrize("steps", [31, 40])
def test_every_driver_gives_those_entries_of_the_whole_history(steps):
    grid = pj.grid(beta=[20, 30], step_size=0.05)
    for driver, hyper in (pj.run, HYPER), (pj.sweep, grid), (pj.train, HYPER), (pj.train, grid):
        state, whole = driver(*setup(), hyper, steps, record=record)

        def some(driver=driver, hyper=hyper):
            return driver(*setup(), hyper, steps, at=AT, record=record)

        assert_identical(some(), (state, picked(whole, AT)))
        if driver is not pj.train:
            chex.assert_trees_all_close(jax.jit(some)(), some(), atol=1e-5)
    with jax.disable_jit():
        assert pj.run(*setup(), HYPER, 3, at=[2])[1].step.tolist() == [2]


@pytest.mark.slow
@pytest.mark.parametrize("at", [[1, 2, 30], [17], [10, 20, 40], list(range(1, 300, 2))])
def test_a_gradient_reaches_each_entry(at):
    def entries(rate):
        energy, start = pj.Potential(lambda u: rate * bowl(u)), pj.init(KEY, [[1.0]])
        job = start, energy, pj.Hyper(np.inf, 0.01), max(40, at[-1])
        history = pj.run(*job, at=at, record=record)[1]
        return history.record[:, 0], history.step

    slopes, steps = jax.jacrev(entries, has_aux=True)(1.0)
    np.testing.assert_array_equal(steps, at)
    np.testing.assert_allclose(slopes, -0.01 * steps * 0.99 ** (steps - 1), rtol=1e-4)


@pytest.mark.slow
def test_a_failure_past_the_last_entry_is_not_hidden():
    job = pj.init(KEY, [[1.0]]), pj.Potential(bowl), pj.grid(beta=1, step_size=[0.1, 5]), 200
    assert pj.sweep(*job, at=[1, 2])[1].converged.tolist() == [[True, True], [True, False]]
    with pytest.warns(RuntimeWarning, match="lane 1"):
        assert pj.train(*job, at=[1, 2])[1].converged.tolist() == [[True, True], [True, False]]


@pytest.mark.slow
def test_a_checkpoint_goes_on_with_any_steps_that_it_has(tmp_path):
    def train(steps, **options):
        return pj.train(*setup(), HYPER, steps, checkpoint=tmp_path / "run", **options)

    train(6, every=1)
    train(12, at=[2, 3, 9])
    with pytest.raises(pj.CheckpointError, match="none at step 7"):
        train(20, at=[2, 7, 20])
    result = train(20, at=[3, 9, 15])
    assert_identical(result, pj.train(*setup(), HYPER, 20, at=[3, 9, 15]))
    assert_identical(
        pj.load(tmp_path / "run"), pj.train(*setup(), HYPER, 20, at=[*range(1, 7), 9, 15])
    )


@pytest.mark.slow
def test_steps_are_taken_as_users_hold_them():
    for at in np.geomspace(1, 10, 30).round(), range(1, 11), jax.numpy.arange(1, 11):
        assert pj.run(*setup(), HYPER, 10, at=at)[1].step.tolist() == list(range(1, 11))
    for at, message in (
        ([0, 1], "from 1 to num_steps"),
        ([11], "from 1 to num_steps"),
        ([3, 2], "rising"),
        ([1.5], "whole numbers"),
        ([], "non-empty"),
    ):
        with pytest.raises(ValueError, match=message):
            pj.run(*setup(), HYPER, 10, at=at)
    with pytest.raises(ValueError, match="not both"):
        pj.run(*setup(), HYPER, 10, at=[2], every=2)
