"""Many runs at once, over hyperparameters, starting states and devices."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from proxjax.hyper import Hyper, Solver
from proxjax.steps import step
from proxjax.tracing import compiled
from proxjax.trajectory import History, Schedule, StepFunction, scan_steps, windows

S = TypeVar("S")

# Lanes are vmapped while together they hold no more pairs than this, and otherwise take turns.
CPU_PAIRS, ACCELERATOR_PAIRS = 2**17, 2**28


def sweep(
    state: S,
    energy: Any,
    hyper: Hyper | Schedule,
    num_steps: int,
    *,
    step_fn: StepFunction = step,
    solver: Solver | None = None,
    every: int = 1,
    record: Callable[[S], Any] | None = None,
    mesh: Mesh | None = None,
) -> tuple[S, History]:
    """`run` in many lanes, which come back on a leading axis. A failure stays in its own lane.

    Args:
        state: one state, whose noise the lanes then share, or a batch with one for each lane.
        hyper: a `grid`, or a schedule that returns one; or one setting for a batch of states.
        mesh: the devices to spread the lanes over. By default all local ones, unless the data or
            the particles are already sharded.

    The other arguments are `run`'s.
    """
    size = count_lanes(state, hyper)
    if size is None:
        raise ValueError("sweep needs a grid for hyper, or a batch of states; for one, use run")
    count, shape = windows(num_steps, every)
    mesh = mesh or default_mesh(state, energy, hyper)
    args = (state, energy, hyper, solver, record, count)
    return scan_lanes(np.arange(size), mesh, *args, step_fn=step_fn, **shape)


def count_lanes(state: Any, hyper: Hyper | Schedule) -> int | None:
    """The length of the leading axis of the states and settings, or None if there is none."""
    setting = jax.eval_shape(hyper, jnp.int32(0)) if callable(hyper) else hyper
    shapes = {np.shape(leaf) for leaf in [state.step, *jax.tree.leaves(setting)]} - {()}
    if len(shapes) > 1 or any(len(shape) != 1 or shape == (0,) for shape in shapes):
        raise ValueError(f"state and hyper must share one leading axis, got {sorted(shapes)}")
    return shapes.pop()[0] if shapes else None


def default_mesh(state: Any, energy: Any, hyper: Any) -> Mesh | None:
    arrays = [a for a in jax.tree.leaves((state, energy, hyper)) if isinstance(a, jax.Array)]
    if any(isinstance(a, jax.core.Tracer) for a in arrays):
        return None
    for tree, lane_axes in ((energy, 0), (state, state.step.ndim)):
        for a in jax.tree.leaves(tree):
            shard = a.sharding.shard_shape(a.shape) if isinstance(a, jax.Array) else np.shape(a)
            if shard[lane_axes:] != np.shape(a)[lane_axes:]:
                return None  # each lane uses all the devices
    for a in arrays:
        if a.committed:
            return getattr(a.sharding, "mesh", None)
    return Mesh(jax.local_devices(), "lanes") if jax.local_device_count() > 1 else None


def scan_lanes(lanes: np.ndarray, mesh: Mesh | None, *args: Any, **options: Any) -> Any:
    """`scan_steps(*args, **options)` for each of these lanes of the state and the settings."""
    numbers: Any = lanes.astype(np.int32)
    if mesh is not None:
        padded = np.pad(numbers, (0, -len(lanes) % mesh.size), "edge")
        numbers = jax.device_put(padded, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    return _scan_lanes(numbers, *args, size=len(lanes), spread=mesh is not None, **options)


@compiled
def _scan_lanes(
    lanes: Int[Array, " L"], state: Any, *shared: Any, size: int, spread: bool, **options: Any
) -> Any:
    def local(lanes: Array, state: Any, energy: Any, hyper: Any, *rest: Any) -> Any:
        def one(lane: Array) -> Any:
            own = jax.tree.map(lambda a: a[lane], state) if state.step.ndim else state
            return scan_steps(own, energy, _setting(hyper, lane), *rest, **options)

        batch = _batch_size(len(lanes), state, energy)
        if batch == 1:
            return lax.map(one, lanes)
        # Padded, since a smaller last batch would compile everything a second time.
        padded = jnp.pad(lanes, (0, -len(lanes) % batch), "edge")
        return _first(len(lanes), lax.map(one, padded, batch_size=batch))

    if not spread:
        return local(lanes, state, *shared)
    mesh = jax.typeof(lanes).sharding.mesh
    dealt = PartitionSpec(mesh.axis_names)
    specs = (dealt, *[PartitionSpec()] * (1 + len(shared)))
    on_devices = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=dealt, check_vma=False)
    return _first(size, on_devices(lanes, state, *shared))


def _setting(hyper: Any, lane: Array) -> Any:
    if callable(hyper):
        return jax.tree_util.Partial(_scheduled, hyper, lane)
    return jax.tree.map(lambda a: jnp.asarray(a)[lane] if jnp.ndim(a) else a, hyper)


def _scheduled(schedule: Schedule, lane: Array, step: Array) -> Hyper:
    return _setting(schedule(step), lane)


def _first(size: int, tree: Any) -> Any:
    return jax.tree.map(lambda a: a[:size], tree)


def _batch_size(lanes: int, state: Any, energy: Any) -> int:
    def longest(tree: Any, axis: int) -> int:
        return max([a.shape[axis] for a in jax.tree.leaves(tree) if a.ndim > axis], default=1)

    particles = longest(state, state.step.ndim)
    pairs = particles * max(particles, longest(energy, 0))
    most = (CPU_PAIRS if jax.default_backend() == "cpu" else ACCELERATOR_PAIRS) // pairs
    return math.ceil(lanes / math.ceil(lanes / max(most, 1)))
