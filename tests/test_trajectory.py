import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, assert_identical, compilations, crowd, lane, problem, setup

import proxjax as pj
from proxjax._internal.xla import when
from proxjax.trajectory import lanes as sweeps

OPTIMISED = True
# The first two move their weights at every step, the others never.
GRID = pj.grid(beta=[2, 1e9], step_size=0.02, weight_decay=[0, 0.1])


def spread(state):
    return {"spread": state.particles.std()}


def cooling(step):
    return pj.Hyper(20, optax.linear_schedule(0.05, 0.01, 6)(step))


@pytest.mark.parametrize("fancy", [False, True])
@pytest.mark.slow
def test_pieces_equal_the_whole_bit_for_bit(fancy):
    particles, weights, x, y = problem()
    start = pj.init(KEY, particles, weights, optimizer=optax.scale_by_adam() if fancy else None)
    risk, hyper = pj.Risk(x, y, batch_size=7 if fancy else None), cooling if fancy else HYPER
    assert_pieces_equal_the_whole(start, risk, hyper, step_fn=pj.paper_step)


@pytest.mark.parametrize("size", [60, 1500])
@pytest.mark.slow
def test_pieces_equal_the_whole_while_the_default_step_moves_weight(size):
    assert_pieces_equal_the_whole(*crowd(size, 2), pj.Hyper(1, 0.1))


def assert_pieces_equal_the_whole(start, energy, hyper, **options):
    whole, history = pj.run(start, energy, hyper, 9, **options)
    state, risks = start, []
    for count in 1, 4, 4:
        state, piece = pj.run(state, energy, hyper, count, **options)
        risks.extend(piece.risk)
    assert_identical((state, np.array(risks)), (whole, history.risk))
    assert_identical(pj.train(start, energy, hyper, 9, **options), (whole, history))
    jitted = jax.jit(lambda *args: pj.run(*args, **options), static_argnums=3)
    if isinstance(hyper, pj.Hyper):
        assert_identical(jitted(jitted(start, energy, hyper, 1)[0], energy, hyper, 8)[0], whole)
    assert not history.skipped.any()


def test_run_equals_stepping_by_hand_with_a_schedule():
    state, risk = setup()
    end, history = pj.run(state, risk, cooling, 9)
    for k in range(9):
        state, info = pj.step(state, risk, cooling(k))
        np.testing.assert_allclose(history.risk[k], info.risk, rtol=1e-5)
    chex.assert_trees_all_close(end, state, rtol=1e-4)


def test_thinning_keeps_window_ends_and_a_remainder():
    state, risk = setup()
    end, full = pj.run(state, risk, HYPER, 300, record=spread)
    thin_end, thin = pj.run(state, risk, HYPER, 300, every=140, record=spread)
    ends = np.array([139, 279, 299])
    assert_identical((thin_end, thin.risk, thin.step), (end, full.risk[ends], np.int32(ends + 1)))
    np.testing.assert_allclose(thin.record["spread"], full.record["spread"][ends], rtol=1e-6)
    np.testing.assert_allclose(thin.record["spread"][-1], end.particles.std(), rtol=1e-6)
    assert thin.iterations[1] == full.iterations[140:280].max()


def test_thinning_never_hides_a_failure():
    def stiff_once(step):
        return pj.Hyper(1, 0.05, jnp.where(step == 4, 1e-2, 10.0), noise_scale=0.1)

    _, history = pj.run(
        *setup(), stiff_once, 9, every=3, solver=pj.Solver(max_iters=4), step_fn=pj.paper_step
    )
    assert history.converged.tolist() == [True, False, True]


def test_zero_steps():
    state, risk = setup()
    end, history = pj.run(state, risk, HYPER, 0)
    assert_identical(end, state)
    assert history.risk.shape == (0,)


def test_new_values_cause_no_new_compilation():
    def go(seed, beta):
        particles, weights, x, y = problem(seed, dtype=float if seed % 2 else np.float32)
        state, risk = pj.init(jax.random.key(seed), particles, weights), pj.Risk(x, y)
        hyper = pj.Hyper(beta, 0.1, epsilon=None if seed % 2 else 1, weight_decay=seed)
        pj.run(pj.step(state, risk, hyper)[0], risk, hyper, 2)

    betas = [2, np.float32(3), jnp.array(4.0)]
    go(0, 1.0)
    with compilations() as seen:
        for seed, beta in enumerate(betas, 1):
            go(seed, beta)
    assert not seen


def test_grid_is_the_product_with_the_last_keyword_fastest():
    hyper = pj.grid(epsilon=[1, 2], step_size=0.5, beta=[3, 4, 5])
    assert hyper.epsilon.tolist() == [1, 1, 1, 2, 2, 2]
    assert hyper.beta.tolist() == [3, 4, 5, 3, 4, 5]
    assert {leaf.shape for leaf in jax.tree.leaves(hyper)} == {(6,)}
    assert pj.grid(beta=[1, 5], step_size=0.5).epsilon.tolist() == [5, 1]


@pytest.mark.parametrize("how", ["batches", "turns", "vmap"])
@pytest.mark.slow
def test_lanes_equal_single_runs(how, monkeypatch):
    state, risk = crowd(weights=np.arange(60) + 30)
    if how == "vmap":
        states, histories = jax.vmap(lambda hyper: pj.run(state, risk, hyper, 9))(GRID)
    else:
        monkeypatch.setattr(sweeps, "CPU_PAIRS", 3 * 60 * 60 if how == "batches" else 1)
        record = None if how == "batches" else lambda state: None  # a program of its own
        states, histories = pj.sweep(state, risk, GRID, 9, record=record)
    assert histories.skipped.all(axis=1).tolist() == [False, False, True, True]
    for i in range(4):
        single = pj.run(state, risk, lane(GRID, i), 9)
        chex.assert_trees_all_close(lane((states, histories), i), single, rtol=1e-4, atol=1e-6)
    assert pj.density(states, np.zeros((20, 1))).shape == (4, 20)


def test_sweep_of_states_under_a_scheduled_grid():
    risk = setup()[1]
    starts = jax.vmap(lambda key: pj.init(key, problem()[0]))(jax.random.split(KEY, 2))

    def schedule(step):
        return pj.grid(beta=[20, 20], step_size=cooling(step).step_size)

    states, _ = pj.sweep(starts, risk, schedule, 9)
    single, _ = pj.run(lane(starts, 1), risk, cooling, 9)
    chex.assert_trees_all_close(lane(states, 1), single, rtol=1e-4, atol=1e-6)
    assert np.abs(states.particles[0] - states.particles[1]).max() > 0.1


def test_a_failure_stays_in_its_lane():
    state, risk = setup()
    hyper = pj.grid(beta=20, step_size=[0.05, 1e9], weight_decay=0.01)
    states, histories = pj.sweep(state, risk, hyper, 9)
    assert histories.converged.all(axis=1).tolist() == [True, False]
    single, _ = pj.run(state, risk, HYPER, 9)
    chex.assert_trees_all_close(lane(states, 0), single, rtol=1e-4, atol=1e-6)


def test_vmap_does_not_run_a_branch_that_no_lane_needs():
    calls = []

    def lane_result(flag):
        return when(flag, lambda: jax.debug.callback(lambda: calls.append(1)) or 1, 0)

    nested = jax.jit(jax.vmap(jax.vmap(lane_result)))
    assert nested(np.zeros((2, 2), bool)).sum() == 0
    assert not calls
    assert nested(np.eye(2, dtype=bool)).tolist() == [[1, 0], [0, 1]]
    assert calls
