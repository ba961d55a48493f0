"""The steps of one lane, traced as one loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from proxjax._internal import limits, loops
from proxjax._internal.functions import Function
from proxjax._internal.program import trace
from proxjax.hyper import Hyper, Solver
from proxjax.state import State, StepInfo, clouds_in
from proxjax.steps import contract
from proxjax.trajectory.history import History, merge

Schedule = Callable[[Array], Hyper]

PIECE_ENTRIES, PIECE_BYTES = 4096, 2**20  # of history, that one piece can return


class Job(NamedTuple):
    """All that a run is given, but for its state and its length."""

    energy: Any
    hyper: Hyper | Schedule
    solver: Solver | None
    step_fn: Function
    record: Callable[[Any], Any] | None


def make_job(state: Any, energy: Any, hyper: Any, solver: Any, step_fn: Any, record: Any) -> Job:
    contract.check_arguments(state, energy, hyper, solver)
    for name, function in ("step_fn", step_fn), ("record", record or step_fn):
        if not callable(function):
            raise TypeError(f"{name} must be a function, got a {type(function).__name__}")
    return Job(energy, hyper, solver, Function.of(step_fn), record)


def scan_steps(state: Any, job: Job, count: Any, every: Any, lanes: int) -> tuple[Any, History]:
    """`count` steps. With traced lengths there is no gradient, and the history has spare room.

    `lanes` is how many such runs there are, whose histories must fit in memory together.
    """

    def one_step(state: Any) -> tuple[Any, StepInfo]:
        hyper = job.hyper(state.step) if callable(job.hyper) else job.hyper
        return contract.take_step(job.step_fn.value, state, job.energy, hyper, job.solver)

    state = contract.note_neuron(state, job.energy)
    step = trace(one_step, state)
    if (filled := with_entries_of(step.outputs[0], state)) is not state:
        state, step = filled, trace(one_step, filled)
    _require_same_shapes(state, step.outputs[0])

    def blank() -> StepInfo:
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), step.outputs[1])
        return zeros._replace(converged=jnp.array(True), skipped=jnp.array(True))

    def merged_step(carry: tuple[Any, StepInfo]) -> tuple[Any, StepInfo]:
        state, info = step(carry[0])
        return state, merge(carry[1], info)

    def close(carry: tuple[Any, StepInfo]) -> tuple[tuple[Any, StepInfo], History]:
        state, info = carry
        info = info._replace(converged=info.converged & contract.is_sound(state))
        recorded = None if job.record is None else job.record(state)
        return (state, blank()), History(step=state.step, record=recorded, **info._asdict())

    carry = (state, blank())
    parts = trace(merged_step, carry), trace(close, carry), carry
    entry_bytes = lanes * limits.size_in_bytes(parts[1].outputs[1])
    if isinstance(count, int):
        require_room(-(-count // every), entry_bytes)
        carry, history = loops.windows(*parts, count, every)
    else:
        room = min(max(PIECE_BYTES // entry_bytes, 1), PIECE_ENTRIES)
        carry, history = loops.counted_windows(*parts, count, every, room)
    return carry[0], history


def require_room(entries: int, entry_bytes: int) -> None:
    remedy = f"every is too small, for a history of {entries:,} entries"
    limits.require_memory({remedy: 2 * entries * entry_bytes})


def with_entries_of(result: Any, state: Any) -> Any:
    """The state, with zeros for each entry of `extra` that only a step's result has."""
    pairs = list(zip(clouds_in(state), clouds_in(result), strict=True))
    if all(new.extra.entries.keys() <= old.extra.entries.keys() for old, new in pairs):
        return state

    def fill(old: Any, new: Any) -> Any:
        if not isinstance(old, State):
            return old
        missing = {k: v for k, v in new.extra.entries.items() if k not in old.extra.entries}
        return old.replace(extra=jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), missing))

    return jax.tree.map(fill, state, result, is_leaf=lambda node: isinstance(node, State))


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
