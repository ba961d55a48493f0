"""Many runs at once, over hyperparameters, starting states and devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from proxjax._internal import functions, limits
from proxjax._internal.jit import afresh, jitted, prepare
from proxjax._internal.xla import on_cpu
from proxjax.energies.base import OnLattice
from proxjax.hyper import Hyper
from proxjax.state import clouds_in
from proxjax.steps.contract import working_bytes
from proxjax.trajectory.history import History
from proxjax.trajectory.scan import Dynamics, Schedule, scan_steps

# Lanes are vmapped while together they hold no more pairs and nodes than this, or take turns.
CPU_PAIRS, ACCELERATOR_PAIRS = 2**17, 2**28
STATE_COPIES = 3  # the start, the latest and the next


def count_lanes(state: Any, hyper: Hyper | Schedule) -> int | None:
    """The length of the leading axis of the states and settings, or None if there is none."""
    if callable(hyper):
        hyper = prepare(_setting_at, hyper, np.int32(0)).outputs
    shapes = {np.shape(leaf) for leaf in [state.step, *jax.tree.leaves(hyper)]} - {()}
    if len(shapes) > 1 or any(len(shape) != 1 or shape == (0,) for shape in shapes):
        raise ValueError(f"state and hyper must share one leading axis, got {sorted(shapes)}")
    return shapes.pop()[0] if shapes else None


def _setting_at(schedule: Schedule, steps: Any) -> Hyper:
    """A schedule's value at one step, or at each of several."""
    hyper = lax.map(lambda step: schedule(step), steps) if steps.ndim else schedule(steps)
    if not isinstance(hyper, Hyper):
        raise TypeError(f"hyper must be a Hyper, or return one; got a {type(hyper).__name__}")
    return hyper


setting_at = afresh(_setting_at)


def require_memory(state: Any, lanes: int | None) -> None:
    one = limits.size_in_bytes(state) // math.prod(state.step.shape)
    needs = {"particles are too many": working_bytes(state) + STATE_COPIES * one}
    if lanes is not None:
        needs[f"hyper and state make too many lanes, {lanes:,}"] = STATE_COPIES * (lanes - 1) * one
    limits.require_memory(needs)


def default_mesh(state: Any, dynamics: Dynamics) -> Mesh | None:
    arrays = [a for a in jax.tree.leaves((state, dynamics)) if isinstance(a, jax.Array)]
    if jax.device_count() == 1 or any(isinstance(a, jax.core.Tracer) for a in arrays):
        return None
    for tree, lane_axes in ((dynamics.energy, 0), (state, state.step.ndim)):
        for a in jax.tree.leaves(tree):
            shard = a.sharding.shard_shape(a.shape) if isinstance(a, jax.Array) else np.shape(a)
            if shard[lane_axes:] != np.shape(a)[lane_axes:]:
                return None  # each lane uses all the devices
    for a in arrays:
        if a.committed:
            return getattr(a.sharding, "mesh", None)
    return Mesh(jax.local_devices(), "lanes") if jax.local_device_count() > 1 else None


def place(lanes: np.ndarray, mesh: Mesh | None) -> Any:
    """The lanes' numbers, spread over the mesh."""
    numbers = lanes.astype(np.int32)
    if mesh is None:
        return numbers
    padded = np.pad(numbers, (0, -len(lanes) % mesh.size), "edge")
    return jax.device_put(padded, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def scan_lanes(
    lanes: Int[Array, " L"],
    state: Any,
    dynamics: Dynamics,
    count: Any,
    every: Any,
    size: int,
    spread: bool,
) -> tuple[Any, History]:
    """`scan_steps` for each of these lanes of the state and the settings."""
    arrays, skeleton = functions.partition((state, dynamics, count, every), functions.TRACED)

    def local(lanes: Array, arrays: list[Array]) -> Any:
        state, dynamics, count, every = functions.combine(arrays, skeleton)

        def one(lane: Array) -> Any:
            return scan_steps(*in_lane(state, dynamics, lane), count, every, size)

        batch = _batch_size(len(lanes), state, dynamics.energy)
        if batch == 1 or jax.config.jax_disable_jit:
            return lax.map(one, lanes)
        # Padded, since a smaller last batch would compile everything a second time.
        padded = jnp.pad(lanes, (0, -len(lanes) % batch), "edge")
        return _first(len(lanes), lax.map(one, padded, batch_size=batch))

    if not spread:
        return local(lanes, arrays)
    mesh = jax.typeof(lanes).sharding.mesh
    by_lane = PartitionSpec(mesh.axis_names)
    specs: dict[str, Any] = {"in_specs": (by_lane, PartitionSpec()), "out_specs": by_lane}
    return _first(size, jax.shard_map(local, mesh=mesh, check_vma=False, **specs)(lanes, arrays))


def scan_one(state: Any, dynamics: Dynamics, count: Any, every: Any) -> tuple[Any, History]:
    return scan_steps(state, dynamics, count, every, 1)


def repeat(state: Any, size: int) -> Any:
    leaves, structure = jax.tree.flatten(state)  # or a new optimiser would compile this again
    return jax.tree.unflatten(structure, _broadcast(leaves, size))


@jitted
def _broadcast(leaves: list[Array], size: int) -> list[Array]:
    return [lax.broadcast(leaf, (size,)) for leaf in leaves]


def in_lane(state: Any, dynamics: Dynamics, lane: Any) -> tuple[Any, Dynamics]:
    own = jax.tree.map(lambda a: a[lane], state) if state.step.ndim else state
    return own, dynamics._replace(hyper=settings_of(dynamics.hyper, lane))


def settings_of(hyper: Any, lanes: Any) -> Any:
    """Those of one lane or several, from a grid or a schedule of grids."""
    if callable(hyper):
        return lambda step: settings_of(hyper(step), lanes)
    xp: Any = jnp if isinstance(lanes, jax.Array) else np
    return jax.tree.map(
        lambda a: (a if isinstance(a, jax.Array) else xp.asarray(a))[lanes] if np.ndim(a) else a,
        hyper,
    )


def _first(size: int, tree: Any) -> Any:
    return jax.tree.map(lambda a: a[:size], tree)


def _batch_size(lanes: int, state: Any, energy: Any) -> int:
    particles = max(cloud.weights.shape[-1] for cloud in clouds_in(state))
    rows = max([len(a) for a in functions.partition(energy)[0] if a.ndim], default=1)
    columns = clouds_in(state)[0].particles.shape[-1]
    lattices = sum(part.numbers_held(columns) for part in functions.find(OnLattice, energy))
    each = particles * max(particles, rows) + lattices
    most = (CPU_PAIRS if on_cpu() else ACCELERATOR_PAIRS) // each
    return math.ceil(lanes / math.ceil(lanes / max(most, 1)))
