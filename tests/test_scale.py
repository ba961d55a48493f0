"""Memory ceilings, read from the compiled programs."""

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import HYPER, KEY

import proxjax as pj


def scratch_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("particles", "rows"), [(50_001, 400), (1000, 1_000_003)])
def test_large_runs_stay_small(particles, rows):
    state, x = pj.init(KEY, np.zeros((particles, 12))), np.zeros((rows, 10), np.float32)
    assert scratch_bytes(pj.step, state, pj.Risk(x, x[:, 0]), HYPER) < 400e6
    assert scratch_bytes(pj.predict, state, x) < 400e6


def test_blocks_allow_for_a_wide_neuron():
    particles, neuron = pj.module_cloud(lambda k: eqx.nn.MLP(2, 1, 512, 1, key=k), KEY, 1000)
    x = np.zeros((10_000, 2))
    assert scratch_bytes(lambda s: pj.predict(s, x, neuron), pj.init(KEY, particles)) < 400e6


def test_a_plain_neuron_with_many_outputs_forms_no_cube():
    def neuron(theta, x):
        return theta[:100] * jax.nn.relu(theta[100:] @ x)

    risk = pj.Risk(np.zeros((400, 2)), np.zeros((400, 100)), neuron)
    state = pj.init(KEY, np.zeros((1000, 102)))
    assert "1000,100,400" not in (text := str(jax.make_jaxpr(pj.langevin_step)(state, risk, HYPER)))
    assert "f32[1000,400]" in text
