"""`run` and `sweep`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from proxjax._internal import checks
from proxjax._internal.jit import afresh
from proxjax._internal.program import is_eager
from proxjax._internal.xla import on_cpu
from proxjax.hyper import Hyper, Solver
from proxjax.steps.contract import StepFunction
from proxjax.steps.proxlearn import step
from proxjax.trajectory import lanes
from proxjax.trajectory.history import History
from proxjax.trajectory.runner import Runner
from proxjax.trajectory.scan import Dynamics, Schedule, checked_dynamics
from proxjax.trajectory.windows import Windows, checked_windows

S = TypeVar("S")


def run(
    state: S,
    energy: Any,
    hyper: Hyper | Schedule,
    num_steps: int,
    *,
    step_fn: StepFunction = step,
    solver: Solver | None = None,
    every: int = 1,
    at: Sequence[int] | None = None,
    record: Callable[[S], Any] | None = None,
) -> tuple[S, History]:
    """Take `num_steps` steps in one compiled, differentiable loop.

    It never raises for a failed step: look at `history.converged`, or use `train`.

    Args:
        state: from `init`, or from an earlier run, which then goes on bit for bit.
        energy: a `Risk`, a `Potential`, or a function like them.
        hyper: a `Hyper`, or a function from the step number to one.
        num_steps: how many more steps to take.
        step_fn: `step`, another of the steps, or a function like them.
        solver: when the proximal solver stops.
        every: steps for each entry of the history.
        at: in place of `every`, the steps after which to make an entry. They count from this
            call's start, and rise from 1 to at most `num_steps`; repeats are merged.
        record: a function of the state, whose values go in `history.record`.
    """
    dynamics = checked_dynamics(state, energy, hyper, solver, step_fn, record)
    return _drive(state, dynamics, None, None, num_steps, every, at)


def sweep(
    state: S,
    energy: Any,
    hyper: Hyper | Schedule,
    num_steps: int,
    *,
    step_fn: StepFunction = step,
    solver: Solver | None = None,
    every: int = 1,
    at: Sequence[int] | None = None,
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
    dynamics = checked_dynamics(state, energy, hyper, solver, step_fn, record)
    size = lanes.count_lanes(state, hyper)
    if size is None:
        raise ValueError("sweep needs a grid for hyper, or a batch of states; for one, use run")
    return _drive(
        state, dynamics, size, mesh or lanes.default_mesh(state, dynamics), num_steps, every, at
    )


def _drive(
    state: Any,
    dynamics: Dynamics,
    size: int | None,
    mesh: Mesh | None,
    num_steps: int,
    every: int,
    at: Any,
) -> tuple[Any, History]:
    total = checks.count("num_steps", num_steps, least=0)
    windows = checked_windows(None if at is not None and every == 1 else every, at, total)
    if windows.every:
        windows = Windows(min(windows.every, max(total, 1)))
    lanes.require_memory(state, size)
    # The same program, called in pieces. Nothing can stop a CPU within one; and an accelerator
    # needs them to know the lengths of uneven windows.
    in_pieces = jax.device_count() == 1 and mesh is None and (on_cpu() or at is not None)
    if total and in_pieces and is_eager() and not jax.config.jax_disable_jit:
        runner = Runner(state, dynamics, size, None)
        journal = runner.begin(total, windows)
        while journal.done < total:
            count = runner.next_length(journal, total)
            journal = journal.add(*runner.take(journal, count), count)
        return journal.state, jax.device_put(windows.shown(journal.history()))
    lengths = total, windows.every or windows
    if size is None:
        state, history = afresh(lanes.scan_one)(state, dynamics, *lengths)
    else:
        numbers = lanes.place(np.arange(size), mesh)
        state, history = afresh(lanes.scan_lanes)(
            numbers, state, dynamics, *lengths, size, mesh is not None
        )
    return state, windows.shown(history)
