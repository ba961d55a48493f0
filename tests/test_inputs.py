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


def test_both_styles_of_key():
    assert_identical(pj.init(jax.random.PRNGKey(0), PARTICLES), state())


def test_import_is_light_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import proxjax
assert not {"sklearn", "matplotlib"} & set(sys.modules)
assert all(jax.config.values[name] == value for name, value in before.items())
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", code], check=True)
