"""Memory ceilings, read from the compiled programs."""

import os
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import HYPER, KEY, bowl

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


class Halved(pj.BatchedNeuron):
    def factors(self, particles, x):
        return pj.Factors(particles[:, :100] / 2, jax.nn.relu(particles[:, 100:] @ x.T))


def plain(theta, x):
    return theta[:100] * jax.nn.relu(theta[100:] @ x)


@pytest.mark.parametrize("neuron", [Halved(), plain, lambda *args: -plain(*args) / 2])
def test_a_neuron_with_many_outputs_forms_no_cube(neuron):
    risk = pj.Risk(np.zeros((400, 2)), np.zeros((400, 100)), neuron)
    state = pj.init(KEY, np.zeros((1000, 102)))
    assert "1000,100,400" not in (text := str(jax.make_jaxpr(pj.langevin_step)(state, risk, HYPER)))
    assert "f32[1000,400]" in text


def test_a_million_particles_take_memory_in_proportion():
    state = pj.init(KEY, np.zeros((10**6, 2)))
    assert scratch_bytes(pj.step, state, pj.Potential(bowl), HYPER) < 400e6
    assert scratch_bytes(pj.density, state, np.zeros((10**5, 2))) < 400e6


CAPPED = """
import os, resource, signal, threading, time
resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30,) * 2)
import jax, numpy as np, pytest
import proxjax as pj
from proxjax.sklearn import ProxLearnClassifier

def cloud(*shape):
    return pj.init(jax.random.key(0), np.zeros(shape, np.float32))

flow, hyper = pj.Potential(lambda u: u @ u), pj.Hyper(1, 0.01)
lanes = pj.grid(beta=np.linspace(1, 2, 10**5), step_size=0.01)
x, crowd = np.zeros((10**5, 1)), cloud(10**6, 3)
for name, call in [
    ("every", lambda: pj.run(cloud(10, 1), flow, hyper, 10**9)),
    ("every", lambda: jax.jit(lambda: pj.run(cloud(10, 1), flow, hyper, 10**9))()),
    ("every", lambda: pj.train(crowd, flow, hyper, 500, record=lambda s: s.particles)),
    ("too many lanes", lambda: pj.sweep(cloud(1000, 32), flow, lanes, 10)),
    ("particles are too many", lambda: pj.run(cloud(10**7, 3), flow, hyper, 10)),
    ("particles are too many", lambda: pj.step(cloud(10**7, 3), flow, hyper)),
    ("every pair", lambda: pj.paper_step(crowd, flow, hyper)),
    ("every pair", lambda: pj.step(crowd, pj.Potential(flow.V, lambda u, v: u @ v), hyper)),
    ("every pair", lambda: pj.free_energy(crowd, flow, hyper)),
    ("too many rows", lambda: pj.feature_matrix(crowd.particles, x)),
    ("classes", lambda: ProxLearnClassifier().fit(x[:80_000], np.arange(80_000) // 2)),
]:
    with pytest.raises(ValueError, match=name):
        call()

threading.Timer(3, os.kill, [os.getpid(), signal.SIGINT]).start()
with pytest.raises(KeyboardInterrupt):
    pj.run(cloud(300, 1), flow, hyper, 10**9, every=10**8)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_what_cannot_fit_is_refused_and_ctrl_c_ends_the_process():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", CAPPED], check=True, timeout=90, env=environment)
