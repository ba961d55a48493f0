"""The steps of one lane, traced as one loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from proxjax._internal import limits, loops
from proxjax._internal.functions import Function
from proxjax._internal.meshes import vary, zeros
from proxjax._internal.program import Program, trace
from proxjax.hyper import Hyper, Solver
from proxjax.state import StepInfo, clouds_in, is_cloud
from proxjax.steps import contract
from proxjax.trajectory.history import History, merge
from proxjax.trajectory.windows import Windows

Schedule = Callable[[Array], Hyper]

PIECE_ENTRIES, PIECE_BYTES = 4096, 2**20  # of history, that one piece can return


class Dynamics(NamedTuple):
    """All that a run is given, but for its state and its length."""

    energy: Any
    hyper: Hyper | Schedule
    solver: Solver | None
    step_fn: Function
    record: Callable[[Any], Any] | None

    def take_step(self, state: Any) -> tuple[Any, StepInfo]:
        hyper = self.hyper(state.step) if callable(self.hyper) else self.hyper
        return contract.take_step(self.step_fn.value, state, self.energy, hyper, self.solver)


def checked_dynamics(
    state: Any, energy: Any, hyper: Any, solver: Any, step_fn: Any, record: Any
) -> Dynamics:
    contract.check_arguments(state, energy, hyper, solver)
    for name, function in ("step_fn", step_fn), ("record", record or step_fn):
        if not callable(function):
            raise TypeError(f"{name} must be a function, got a {type(function).__name__}")
    return Dynamics(energy, hyper, solver, Function.of(step_fn), record)


def scan_steps(
    state: Any, dynamics: Dynamics, count: Any, every: Any, lanes: int
) -> tuple[Any, History]:
    """`count` steps. With traced lengths there is no gradient, and the history has spare room.

    `every` is a number of steps, or `Windows` with steps `at` which they end. `lanes` is how many
    such runs there are, whose histories must fit in memory together.
    """

    def entry(state: Any, info: StepInfo) -> History:
        info = info._replace(converged=info.converged & contract.is_sound(state))
        recorded = None if dynamics.record is None else dynamics.record(state)
        return History(step=state.step, record=recorded, **info._asdict())

    if jax.config.jax_disable_jit and count:
        windows = every if isinstance(every, Windows) else Windows(int(every))
        return _step_in_python(dynamics, entry, state, windows.lengths(int(count)))
    state, step = _settle(dynamics, state)

    def blank() -> StepInfo:
        info = jax.tree.map(zeros, step.outputs[1])
        return info._replace(converged=~info.converged, skipped=~info.skipped)

    # The loop carries leaves: JAX would keep the structure, and the functions in it, for good.
    leaves, structure = jax.tree.flatten(state)

    def merged_step(carry: tuple[list, StepInfo]) -> tuple[list, StepInfo]:
        state, info = step(carry[0])
        return list(map(vary, jax.tree.leaves(state), carry[0])), merge(carry[1], info)

    def close(carry: tuple[list, StepInfo]) -> tuple[tuple[list, StepInfo], History]:
        return (carry[0], blank()), entry(jax.tree.unflatten(structure, carry[0]), carry[1])

    carry = (leaves, blank())
    parts = trace(merged_step, carry), trace(close, carry), carry
    entry_bytes = lanes * limits.size_in_bytes(parts[1].outputs[1])
    if isinstance(every, Windows):
        require_room(every.count(count), entry_bytes)
        carry, history = loops.uneven_windows(*parts, every.lengths(count))
    elif isinstance(count, int):
        require_room(-(-count // every), entry_bytes)
        carry, history = loops.windows(*parts, count, every)
    else:
        room = min(max(PIECE_BYTES // entry_bytes, 1), PIECE_ENTRIES)
        carry, history = loops.counted_windows(*parts, count, every, room)
    return jax.tree.unflatten(structure, carry[0]), history


def _settle(dynamics: Dynamics, state: Any) -> tuple[Any, Program]:
    """The state in the form that a step keeps, as a loop needs it; and that step, traced."""
    step = trace(dynamics.take_step, state)
    settled = with_entries_of(step.outputs[0], state)
    if settled is state:
        _require_same_shapes(state, step.outputs[0])
        settled = jax.tree.map(vary, state, step.outputs[0])
        if all(a is b for a, b in zip(*map(jax.tree.leaves, (state, settled)), strict=True)):
            return state, step
    return _settle(dynamics, settled)


def _step_in_python(
    dynamics: Dynamics, entry: Callable[..., History], state: Any, lengths: np.ndarray
) -> tuple[Any, History]:
    """For `jax.disable_jit`, under which a step is given arrays, and never tracers."""
    entries = []
    for length in lengths:
        infos = []
        for _ in range(length):
            state, info = dynamics.take_step(state)
            infos.append(info)
        entries.append(entry(state, functools.reduce(merge, infos)))
    return state, jax.tree.map(lambda *column: jnp.array(column), *entries)


def require_room(entries: int, entry_bytes: int, on_host: bool = False) -> None:
    remedy = f"every is too small, or at too long, for a history of {entries:,} entries"
    limits.require_memory({remedy: 2 * entries * entry_bytes}, on_host)


def with_entries_of(result: Any, state: Any) -> Any:
    """The state, with zeros for each entry of `extra` that only a step's result has."""
    pairs = list(zip(clouds_in(state), clouds_in(result), strict=True))
    if all(new.extra.entries.keys() <= old.extra.entries.keys() for old, new in pairs):
        return state

    def fill(old: Any, new: Any) -> Any:
        if not is_cloud(old):
            return old
        missing = {k: v for k, v in new.extra.entries.items() if k not in old.extra.entries}
        return old.replace(extra=jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), missing))

    return jax.tree.map(fill, state, result, is_leaf=is_cloud)


def _require_same_shapes(state: Any, result: Any) -> None:
    before, after = (
        {
            jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (state, result)
    )
    for path in sorted(before.keys() | after.keys()):
        if before.get(path) != after.get(path):
            raise ValueError(
                f"step_fn must keep the state's shapes and dtypes, but state{path} goes from "
                f"{before.get(path)} to {after.get(path)}"
            )
