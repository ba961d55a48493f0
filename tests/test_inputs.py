import subprocess
import sys

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import HYPER, KEY, assert_identical, problem

import proxjax as pj

PARTICLES, WEIGHTS, X, Y = problem()


def state():
    return pj.init(KEY, PARTICLES)


def spoilt(array, value):
    array = array.astype(float)
    array.flat[3] = value
    return array


def scaled(theta, x):
    return theta[:3] * x


THREE, BY_NUMBER = pj.DenseNeuron(outputs=3), optax.softmax_cross_entropy_with_integer_labels
REFUSED = [
    ("beta", lambda: pj.Hyper(0, 1)),
    ("beta", lambda: pj.grid(beta=[1, -1], step_size=1)),
    ("beta", lambda: pj.grid(beta=[], step_size=1)),
    ("beta", lambda: pj.Hyper("1", 1)),
    ("step_size", lambda: pj.Hyper(1, np.nan)),
    ("epsilon", lambda: pj.Hyper(1, 1, 0)),
    ("weight_decay", lambda: pj.Hyper(1, 1, weight_decay=-1)),
    ("noise_scale", lambda: pj.Hyper(1, 1, noise_scale=-1)),
    ("tol", lambda: pj.Solver(tol=-1)),
    ("max_iters", lambda: pj.Solver(max_iters=0)),
    ("key", lambda: pj.init(0, PARTICLES)),
    ("particles", lambda: pj.init(KEY, PARTICLES[0])),
    ("particles", lambda: pj.init(KEY, PARTICLES[:0])),
    ("particles", lambda: pj.init(KEY, spoilt(PARTICLES, np.nan))),
    ("weights", lambda: pj.init(KEY, PARTICLES, -WEIGHTS)),
    ("weights", lambda: pj.init(KEY, PARTICLES, 0 * WEIGHTS)),
    ("weights", lambda: pj.init(KEY, PARTICLES, WEIGHTS[1:])),
    ("weights", lambda: pj.prox_update(-WEIGHTS, PARTICLES, PARTICLES, WEIGHTS, HYPER)),
    ("new", lambda: pj.prox_update(WEIGHTS, PARTICLES, PARTICLES[1:], WEIGHTS, HYPER)),
    ("potential", lambda: pj.prox_update(WEIGHTS, PARTICLES, PARTICLES, WEIGHTS[:, None], HYPER)),
    ("gradient", lambda: pj.euler_maruyama(KEY, PARTICLES, PARTICLES[0], HYPER)),
    ("mass", lambda: pj.init(KEY, PARTICLES, mass=0)),
    ("optimizer", lambda: pj.init(KEY, PARTICLES, optimizer=optax.adam(1e-3))),
    ("x", lambda: pj.Risk(X[:0], Y[:0])),
    ("x", lambda: pj.Risk(spoilt(X, np.inf), Y)),
    ("x", lambda: pj.Risk(spoilt(X, 1e60), Y)),
    ("x", lambda: pj.Risk((X, X[1:]), Y)),
    ("x", lambda: pj.Risk([[1, 2], [3]], [1, 2])),
    ("x", lambda: pj.predict(state(), spoilt(X, np.nan))),
    ("y", lambda: pj.Risk(X, Y[1:])),
    ("y", lambda: pj.Risk(X, Y[:, None])),
    ("y", lambda: pj.Risk(X, ["a", "b"] * 10)),
    ("y", lambda: pj.Risk(X, spoilt(Y, np.nan))),
    ("y", lambda: pj.Risk(X, np.ones(20, int), pj.DenseNeuron(outputs=2), optax.huber_loss)),
    ("y", lambda: pj.step(state(), pj.Risk(X, Y[:, None], lambda t, x: t[:3] @ x), HYPER)),
    ("y", lambda: pj.drift_potential(np.ones((2, 20)), Y[:, None])),
    ("sample_weight", lambda: pj.Risk(X, Y, sample_weight=-np.ones(20))),
    ("batch_size", lambda: pj.Risk(X, Y, batch_size=0.5)),
    ("particles", lambda: pj.step(state(), pj.Risk(X[:, :2], Y), HYPER)),
    ("energy", lambda: pj.paper_step(state(), pj.Risk(X, Y, loss=optax.huber_loss), HYPER)),
    ("V", lambda: pj.step(state(), pj.Potential(lambda theta: theta), HYPER)),
    ("hyper", lambda: pj.run(state(), pj.Risk(X, Y), pj.grid(beta=[1, 2], step_size=1), 1)),
    ("num_steps", lambda: pj.run(state(), pj.Risk(X, Y), HYPER, -1)),
    ("every", lambda: pj.run(state(), pj.Risk(X, Y), HYPER, 1, every=0)),
    ("x", lambda: pj.Risk(np.ma.masked_equal(spoilt(X, -999), -999), Y)),
    ("y", lambda: pj.Risk(X, np.ma.masked_equal(spoilt(Y, -999), -999))),
    ("particles", lambda: pj.init(KEY, list(np.ma.masked_equal(spoilt(PARTICLES, -9), -9)))),
    ("x", lambda: pj.Risk(1.7e9 + np.arange(20)[:, None], Y)),
    ("y", lambda: pj.Risk(X, 1_700_000_000 + np.arange(20))),
    ("x", lambda: pj.predict(state(), 1.7e9 + np.arange(60).reshape(20, 3))),
    ("y", lambda: pj.Risk(X, np.arange(20) % 3 - 1, THREE, BY_NUMBER)),
    ("y", lambda: pj.Risk(X, np.arange(20) % 3 + 1, THREE, BY_NUMBER)),
    ("y", lambda: pj.step(state(), pj.Risk(X, np.arange(20) % 3 - 1, scaled, BY_NUMBER), HYPER)),
    ("y", lambda: pj.Risk(X, np.sign(Y), loss=optax.sigmoid_binary_cross_entropy)),
    ("y", lambda: pj.Risk(X, Y > 0, loss=optax.hinge_loss)),
    ("energy", lambda: pj.run(state(), HYPER, pj.Risk(X, Y), 1)),
    ("energy", lambda: pj.step(state(), HYPER, pj.Risk(X, Y))),
    ("state", lambda: pj.train(pj.Risk(X, Y), state(), HYPER, 1)),
    ("hyper", lambda: pj.run(state(), pj.Risk(X, Y), lambda step: 0.1, 1)),
    ("points", lambda: pj.density(state(), X)),
    ("friction", lambda: pj.Hyper(1, 1, friction=-1)),
    ("sweep", lambda: pj.sweep(state(), pj.Risk(X, Y), HYPER, 1)),
]


@pytest.mark.parametrize(("name", "call"), REFUSED, ids=[name for name, _ in REFUSED])
def test_error_names_the_argument(name, call):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        call()


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, pd.DataFrame, np.float64, np.uint8, np.asfortranarray]
)
def test_data_as_users_hold_it(convert):
    x, y = np.abs(3 * X).astype(int), Y > 0
    clean = pj.step(state(), pj.Risk(np.float32(x), np.float32(y)), HYPER)
    assert_identical(pj.step(state(), pj.Risk(convert(x), pd.Series(y)), HYPER), clean)


def test_wide_columns_are_refused_only_where_float32_would_blur_them(x64):
    risk = pj.Risk(X + np.array([[1.7e9, 0, 0]]), Y)
    assert pj.step(pj.init(KEY, np.float64(PARTICLES)), risk, HYPER)[1].converged
    with pytest.raises(ValueError, match="column 0 lies near 1.7e"):
        pj.step(state(), risk, HYPER)


def test_traced_class_numbers_out_of_range_fail_the_step():
    @jax.jit
    def converged(labels):
        return pj.step(state(), pj.Risk(X, labels, scaled, BY_NUMBER), HYPER)[1].converged

    assert [converged(np.arange(20) % 3 + shift) for shift in (-1, 0, 1)] == [False, True, False]


@pytest.mark.slow
def test_predict_does_not_assume_tanh_for_another_neuron(tmp_path):
    relu = pj.Risk(X, Y, pj.DenseNeuron(jax.nn.relu))
    pj.train(state(), relu, HYPER, 2, checkpoint=tmp_path / "run")
    for trained in (
        pj.step(state(), relu, HYPER)[0],
        pj.run(state(), lambda *args: relu(*args), HYPER, 2)[0],
        pj.run(state(), relu + pj.Potential(lambda u: u @ u), HYPER, 2)[0],
        pj.load(tmp_path / "run")[0],
    ):
        with pytest.raises(ValueError, match="^neuron must be the one"):
            pj.predict(trained, X)
        assert np.isnan(jax.jit(pj.predict)(trained, X)).all()
        assert np.isfinite(pj.predict(trained, X, relu.neuron)).all()

    def by_hand(theta, x):
        return theta[0] * jax.numpy.tanh(theta[2:] @ x + theta[1])

    same, _ = pj.step(trained, pj.Risk(X, Y, by_hand), HYPER)
    np.testing.assert_allclose(pj.predict(same, X), pj.predict(same, X, by_hand), atol=1e-6)


def test_both_styles_of_key():
    assert_identical(pj.init(jax.random.PRNGKey(0), PARTICLES), state())


def test_import_is_light_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import proxjax
proxjax.train, proxjax.deep
assert not {"sklearn", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", code], check=True)
