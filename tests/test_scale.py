"""Memory ceilings, read from the compiled programs."""

import os
import subprocess
import sys
from types import SimpleNamespace

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import HYPER, KEY, bowl
from scipy import sparse

import proxjax as pj
from proxjax._internal import limits
from proxjax.sklearn import ProxLearnRegressor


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


@pytest.mark.parametrize(
    ("own", "file"),
    [
        ("0::/", "memory.max"),  # a container
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job_1/step_0", "memory/slurm/job_1/memory.limit_in_bytes"),
        ("4:memory:/docker/hidden\n0::/", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_any_enclosing_control_group_holds(tmp_path, monkeypatch, own, file):
    for name, text in {"own": own, "slurm/job_1/step_0/memory.max": "max", file: 10**9}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n", encoding="utf-8")
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    assert limits.memory(on_host=True) == limits.memory(on_host=False) == 10**9


@pytest.mark.parametrize("stats", [None, {}, {"bytes_limit": 10**6}, {"bytes_limit": 10**15}])
def test_the_host_and_the_devices_have_their_own_memory(monkeypatch, stats):
    host = limits.memory(on_host=True)
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert limits.memory(on_host=False) == (stats["bytes_limit"] if stats else host)
    with pytest.raises(ValueError, match=f"{0.6 * host / 1e9:.3g} GB can be used"):
        ProxLearnRegressor().fit(sparse.eye_array(10**6, format="csr"), np.zeros(10**6))


CAPPED = """
import os, resource, signal, threading, time
resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30,) * 2)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
import jax, numpy as np, pytest
import proxjax as pj
from proxjax.sklearn import ProxLearnClassifier

def cloud(*shape):
    return pj.init(jax.random.key(0), np.zeros(shape, np.float32))

flow, hyper = pj.Potential(lambda u: u @ u), pj.Hyper(1, 0.01)
lanes = pj.grid(beta=np.linspace(1, 2, 10**5), step_size=0.01)
x, crowd = np.zeros((10**5, 1)), cloud(10**6, 3)
many, key = np.linspace(1, 2, 1000), jax.random.key(0)
batch = jax.vmap(lambda _: cloud(2, 3))(x)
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
    ("grid has too many", lambda: pj.grid(beta=many, step_size=many, weight_decay=many)),
    ("too many lanes", lambda: pj.predict(batch, np.zeros((10**6, 1)))),
    ("too many lanes", lambda: pj.density(batch, np.zeros((10**6, 3)))),
    ("too many rows", lambda: pj.predict(cloud(2, 10**5), x, lambda theta, x: theta * x[0])),
    ("num_particles", lambda: pj.module_cloud(lambda _: jax.numpy.ones(99), key, 10**9)),
    ("seeds", lambda: pj.study(cloud(10, 1), flow, hyper, 1, seeds=10**9)),
    ("classes", lambda: ProxLearnClassifier().fit(x[:80_000], np.arange(80_000) // 2)),
]:
    with pytest.raises(ValueError, match=name):
        call()

threading.Timer(3, os.kill, [os.getpid(), signal.SIGINT]).start()
with pytest.raises(KeyboardInterrupt):
    pj.run(cloud(300, 1), flow, hyper, 10**9, every=10**8)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.slow
def test_what_cannot_fit_is_refused_and_ctrl_c_ends_the_process():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", CAPPED], check=True, timeout=90, env=environment)
