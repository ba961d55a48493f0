"""Checks that need several devices, and so a process of their own. See test_devices.py."""

import sys
from unittest import mock

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import proxjax as pj
from proxjax import deep
from proxjax._internal import blocks
from proxjax._internal.hosts import digest, to_host
from proxjax.energies import radial_pairs

if sys.argv[1] == "two_processes":  # before the first array is made
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(
        address, 2, int(sys.argv[3]),
        coordinator_bind_address=address, cluster_detection_method="deactivate",
    )  # fmt: skip
else:
    jax.config.update("jax_num_cpu_devices", 4)

from helpers import HYPER, KEY, WARM, assert_identical, crowd, lane, normal, problem  # noqa: E402

PARTICLES, WEIGHTS, X, Y = problem(rows=44)
GRID = pj.grid(beta=[10, 20, 30, 40, 50], step_size=0.05, weight_decay=0.01)


def shard(array, mesh):
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def assert_close(a, b):
    chex.assert_trees_all_close(*jax.tree.map(to_host, (a, b)), rtol=1e-4, atol=1e-5)


def outcome(result):
    state, history = result
    return state.particles, state.weights, history.risk


def plain():
    return pj.init(KEY, PARTICLES, WEIGHTS), pj.Risk(X, Y)


def one_process(kind):
    blocks.MEMORY_ENTRIES = 4 * 12  # each device has several blocks
    mesh = jax.make_mesh((4,), ("d",)) if kind == "explicit" else Mesh(jax.devices(), "d")
    state, risk = plain()
    expected = pj.run(state, risk, HYPER, 5)

    by_rows = pj.Risk(shard(X, mesh), shard(Y, mesh))
    program = jax.jit(lambda *args: pj.run(*args, 5)).lower(state, by_rows, HYPER).compile()
    assert_close(outcome(program(state, by_rows, HYPER)), outcome(expected))
    assert "all-reduce" in program.as_text()
    assert "all-gather" not in program.as_text()  # the table stays where it is
    solved = [pj.run(state, energy, HYPER, 5, step_fn=pj.paper_step) for energy in (by_rows, risk)]
    assert_close(*map(outcome, solved))
    assert_close(pj.predict(state, shard(X, mesh)), pj.predict(state, X))

    with jax.set_mesh(mesh):
        result = pj.run(pj.init(KEY, shard(PARTICLES, mesh), WEIGHTS), pj.Risk(X, Y), HYPER, 5)
    assert result[0].particles.addressable_shards[0].data.shape == (3, 5)
    assert_close(outcome(result), outcome(expected))

    for size in 60, 1200:  # a stored kernel, and a lattice
        start, flow = crowd(size, 2)
        spread = pj.run(pj.init(KEY, shard(start.particles, mesh)), flow, pj.Hyper(1, 0.1), 3)
        assert not spread[1].skipped.any()
        assert_close(outcome(spread), outcome(pj.run(start, flow, pj.Hyper(1, 0.1), 3)))

    lanes = pj.sweep(state, risk, GRID, 5, mesh=mesh if kind == "explicit" else None)
    assert len(lanes[0].particles.sharding.device_set) == 4
    assert_close([to_host(part)[1] for part in outcome(lanes)], list(outcome(expected)))


def manual_axes():
    """Each device takes its own lane, or its own data, inside a default `jax.shard_map`."""
    blocks.MEMORY_ENTRIES = 20 * 12  # several blocks
    mesh, own = Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "unused")), PartitionSpec("d")
    state, risk = plain()

    def by_data(value):
        start = pj.init(KEY, PARTICLES, optimizer=optax.scale_by_adam())
        end, history = pj.run(start, pj.Risk(X, value * Y), HYPER, 3, record=lambda s: s.particles)
        return history.record, pj.predict(end, X)

    def by_setting(value):
        return outcome(pj.run(*crowd(), pj.Hyper(value, 0.1, 0.05), 3))

    def by_hand(value):
        start = pj.init(KEY, value * np.tile(PARTICLES, 4))
        return pj.paper_step(start, crowd()[1], HYPER)[0].weights

    def by_closure(value):  # the start is shared, which must not add up the devices' forces
        start, flow = crowd()[0], pj.Potential(lambda u: value * u @ u, lambda u, v: value * u @ v)
        steps = pj.langevin_step, pj.kinetic_step, pj.birth_death_step, pj.conic_step
        ends = [pj.run(start, flow, WARM, 2, step_fn=step_fn)[0] for step_fn in steps]
        readings = pj.free_energy(ends[0], flow, WARM), pj.density(ends[0], [0.0])
        return [end.particles for end in ends], readings

    def by_targets(value):
        network = deep.init([eqx.nn.Linear(3, 3, key=KEY), deep.Cloud(state)], optax.sgd(0.1))
        network, _ = pj.run(network, deep.Risk(X, value * Y), HYPER, 2, step_fn=deep.step)
        return deep.predict(network, X), pj.paper_step(state, pj.Risk(X, value * Y), HYPER)[0]

    def neuron(theta, row):  # a product, with a gradient of its own
        return theta[0] * jax.grad(lambda row: jnp.tanh(theta[2:] @ row))(row).sum()

    def by_neuron(value):  # the rows are shared, which must not add up the devices' derivatives
        end, _ = pj.run(state, pj.Risk(X, Y, neuron), pj.Hyper(20, value / 20), 3)
        network = deep.init([deep.Cloud(end, neuron)])
        rows = pj.feature_matrix(end.particles, X, neuron), pj.predict(state, value * X, neuron)
        return end.particles, pj.predict(end, X, neuron), deep.predict(network, X), rows

    def slope(value):
        def final(h):
            return pj.run(state, risk, pj.Hyper(20, h), 3)[1].risk[-1]

        return jax.grad(final)(value / 20)

    values = np.float32([1, 2])
    for function in by_data, by_setting, by_hand, by_closure, by_targets, by_neuron, slope:
        mapped = jax.shard_map(
            lambda value, f=function: jax.tree.map(lambda a: a[None], f(value[0])),
            mesh=mesh, in_specs=own, out_specs=own,
        )  # fmt: skip
        assert_close(lane(jax.jit(mapped)(values), 1), jax.jit(function)(values[1]))

    def trained(total, x):  # a sum that the user asks for is still taken
        flow = pj.Potential(lambda u: total(jnp.sum((x @ u[2:]) ** 2)) / 44 + u @ u)
        return pj.run(state, flow, HYPER, 3)[0].particles

    mapped = jax.shard_map(
        lambda x: trained(lambda part: jax.lax.psum(part, "d"), x),
        mesh=mesh, in_specs=own, out_specs=PartitionSpec(),
    )  # fmt: skip
    assert_close(jax.jit(mapped)(X), trained(lambda whole: whole, X))


def interactions():
    """With sharded particles, on both kinds of mesh; and each device's own, in `jax.shard_map`."""
    radial_pairs.CPU_TILE = 32
    x = np.float32(np.r_[normal(79, 2), [[40, 0]]])
    auto, explicit = Mesh(jax.devices(), "d"), jax.make_mesh((4,), ("d",))

    def moved(make, strength, x):
        state, info = pj.langevin_step(pj.init(KEY, x), make(strength), WARM)
        return state.particles, info.risk

    for make, particles in [
        (lambda a: pj.Radial(lambda r: a * jnp.log(r)), x),
        (lambda a: pj.Radial(lambda r: a * jnp.log(r)), np.tile(x, 4)),
        (lambda a: pj.Radial(lambda r: a * jnp.exp(-r * r), lattice=64), x),
        (lambda a: pj.Radial(lambda r: a * r, batch_size=4), x),
        (lambda a: pj.Potential(lambda u: 0.0, lambda u, v: a * jnp.sin(u @ v)), x),
        (lambda a: pj.Internal(lambda density: a * density**2, 0.5, lattice=64), x),
    ]:
        expected = moved(make, 2.0, particles)
        assert np.isfinite(expected[1])
        for mesh in auto, explicit:
            assert_close(moved(make, 2.0, shard(particles, mesh)), expected)

        def own(strengths, make=make, particles=particles):
            return jax.tree.map(lambda a: a[None], moved(make, strengths[0], particles))

        by_device = PartitionSpec("d")
        mapped = jax.shard_map(own, mesh=auto, in_specs=by_device, out_specs=by_device)
        assert_close(lane(jax.jit(mapped)(jnp.arange(4.0)), 2), expected)


def two_processes(port, index, folder):
    state, risk = plain()
    expected = outcome(pj.train(state, risk, HYPER, 12))
    mesh = jax.make_mesh((2,), ("d",))
    jobs = {
        "rows": (state, pj.Risk(shard(X, mesh), shard(Y, mesh)), HYPER, None),
        "particles": (pj.init(KEY, shard(PARTICLES, mesh), WEIGHTS), risk, HYPER, None),
        "lanes": (state, risk, GRID, mesh),
    }
    spread = shard(X, mesh)
    with mock.patch.object(multihost_utils, "process_allgather", wraps=process_allgather) as gather:
        assert digest(spread) == digest(X) != digest(X[::-1])
    assert [call.args[0].size for call in gather.call_args_list] == [2]  # only the sums travel

    for name, (*job, lanes) in jobs.items():
        whole = jax.tree.map(to_host, pj.train(*job, 12, mesh=lanes))
        assert_close(tuple(part[1] if lanes else part for part in outcome(whole)), expected)
        pj.train(*job, 5, mesh=lanes, checkpoint=f"{folder}/{name}")
        resumed = pj.train(*job, 12, mesh=lanes, checkpoint=f"{folder}/{name}")
        assert_identical(jax.tree.map(to_host, resumed), whole)
        assert np.all(pj.load(f"{folder}/{name}")[0].step == 12)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
