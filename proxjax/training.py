"""The host's loop around compiled pieces of a run: progress, failures and checkpoints."""

import functools
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from tqdm import tqdm

from proxjax import checks
from proxjax.checkpoint import to_host
from proxjax.hyper import Hyper, Solver
from proxjax.journal import Journal
from proxjax.resume import PROBE_STEPS, Keeper
from proxjax.steps import step
from proxjax.sweeps import count_lanes, default_mesh, scan_lanes
from proxjax.tracing import as_pytree
from proxjax.trajectory import History, Schedule, StepFunction, scan_steps

S = TypeVar("S")
Advance = Callable[[Journal, int], tuple[Any, History]]

MOST_ENTRIES = 512  # in a history, by default
PIECE_SECONDS = 0.25  # how long Ctrl-C and the progress bar may have to wait
SAVE_SECONDS = 3.0


class TrainingError(RuntimeError):
    """A run diverged, or its solver gave up. Carries the last good `state`, and the `history`."""

    state: Any
    history: History


def train(
    state: S,
    energy: Any,
    hyper: Hyper | Schedule,
    num_steps: int,
    *,
    step_fn: StepFunction = step,
    solver: Solver | None = None,
    every: int | None = None,
    record: Callable[[S], Any] | None = None,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = True,
) -> tuple[S, History]:
    """`run`, or `sweep` if given a grid or a batch of states, for long jobs. Not for use in `jit`.

    Args:
        every: steps for each entry of the history. By default the least power of two that keeps
            it to 512 entries, so that memory does not grow with the run.
        checkpoint: a file to save to every few seconds. If it exists, the same call resumes from
            it and ends bit for bit as an unbroken run; a larger `num_steps` extends it.
        progress: show a bar, if standard error is a terminal.

    Raises:
        TrainingError: at the first step that fails. In a sweep, a failed lane stops at its last
            good state with a warning, and this is raised only when no lane is left.
        CheckpointError: if the file is damaged, or holds a run with other settings or data.
    """
    total = checks.count("num_steps", num_steps)
    if every is None:
        every = 1 << ((total - 1) // MOST_ENTRIES).bit_length()
    every, solver = checks.count("every", every), solver or Solver()
    state, advance = _prepare(state, (energy, hyper, solver, record), mesh, step_fn)
    journal = Journal(state, every)
    shared = not all(leaf.is_fully_addressable for leaf in jax.tree.leaves(state))
    writer = not shared or jax.process_index() == 0

    keeper = None
    if checkpoint is not None:
        name = np.bytes_(getattr(step_fn, "__name__", "").encode())
        fixed = {"data": as_pytree(energy), "solver": solver, "step_fn": name}
        keeper = Keeper(Path(checkpoint), state, advance(journal, PROBE_STEPS), hyper, **fixed)
        if keeper.path.exists():
            journal = keeper.resume(total, every)

    quiet = None if progress and writer else True
    saved, pace, since_save = journal, 1, SAVE_SECONDS  # a bad path then fails at once
    with tqdm(total=total, initial=journal.done, unit="step", disable=quiet, leave=False) as bar:
        try:
            while journal.done < total and journal.alive().any():
                count = min(pace, total - journal.done, every - journal.done % every)
                began = time.perf_counter()
                journal, count = _take_piece(journal, advance, count, solver)
                seconds = time.perf_counter() - began
                if shared:  # all processes must cut the run at the same steps
                    seconds = float(multihost_utils.broadcast_one_to_all(np.float32(seconds)))
                pace = max(1, min(4 * pace, int(count * PIECE_SECONDS / seconds)))
                bar.set_postfix(risk=np.fmin.reduce(journal.entries[-1].risk, None), refresh=False)
                bar.update(count)
                if keeper and (since_save := since_save + seconds) >= SAVE_SECONDS:
                    keeper.save(journal, writer)
                    saved, since_save = journal, 0.0
        except KeyboardInterrupt:
            if keeper and journal is not saved and not shared:  # the others may not be listening
                keeper.save(journal, writer)
            raise
    if keeper and journal is not saved:
        keeper.save(journal, writer)
    if keeper and shared:
        multihost_utils.sync_global_devices("proxjax: saved")  # so that any may now read the file
    return _conclude(journal)


def _prepare(state: Any, args: tuple, mesh: Mesh | None, step_fn: Any) -> tuple[Any, Advance]:
    """The first state, and a function that takes any number of steps with one compilation."""
    size = count_lanes(state, args[1])
    options: dict[str, Any] = {"step_fn": step_fn, "entries": 1, "every": None}
    if size is None and mesh is not None:
        raise ValueError("mesh spreads the lanes of a sweep; for one run, shard its data or cloud")
    if size is not None:
        mesh = mesh or default_mesh(state, *args[:2])
        if not state.step.ndim:
            state = _repeat(state, size)

    def scan(journal: Journal, count: int) -> tuple[Any, History]:
        arguments: Any = (journal.state, *args, count)
        if size is None:
            return scan_steps(*arguments, **options)
        # A failed lane repeats a healthy one, or its hopeless solves would slow down the rest.
        alive = journal.alive()
        lanes = np.where(alive, np.arange(size), alive.argmax())
        return scan_lanes(lanes, mesh, *arguments, **options)

    # Zero steps lay the state out on the devices. It is then held to that layout, since another
    # would mean another program, and other rounding.
    start = scan(Journal(state, 1), 0)[0]
    layout = jax.tree.map(lambda leaf: leaf.sharding, start)

    def advance(journal: Journal, count: int) -> tuple[Any, History]:
        end, history = scan(journal, count)
        entry = jax.tree.map(lambda leaf: to_host(leaf).squeeze(end.step.ndim), history)
        return (jax.device_put(end, layout) if start.step.committed else end), entry

    return start, advance


@functools.partial(jax.jit, static_argnums=1)
def _repeat(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (size,)), tree)


def _take_piece(
    journal: Journal, advance: Advance, count: int, solver: Solver
) -> tuple[Journal, int]:
    """Take `count` steps, or fewer if one fails, so that a failure is a piece of its own."""
    alive = journal.alive()
    state, entry = advance(journal, count)
    while count > 1 and (alive & ~entry.converged).any():
        count //= 2
        state, entry = advance(journal, count)
    good = alive & entry.converged
    if good.all():
        return journal.add(state, entry, count), count

    steps = to_host(journal.state.step)
    failures = tuple(
        (int(lane), _explain(steps.flat[lane], np.ravel(entry.iterations)[lane], solver))
        for lane in np.flatnonzero(alive & ~good)
    )
    blank = jax.tree.map(lambda a: np.full_like(a, np.nan if a.dtype.kind == "f" else 0), entry)
    entry = jax.tree.map(np.asarray, _choose(good, entry, blank._replace(step=steps)))
    journal = journal._replace(failures=journal.failures + failures)
    return journal.add(_choose(good, state, journal.state), entry, count), count


@jax.jit
def _choose(lanes: Any, chosen: Any, otherwise: Any) -> Any:
    def one(a: Any, b: Any) -> Any:
        return jnp.where(lanes.reshape(lanes.shape + (1,) * (a.ndim - lanes.ndim)), a, b)

    return jax.tree.map(one, chosen, otherwise)


def _explain(step: int, iterations: int, solver: Solver) -> str:
    if iterations >= np.max(solver.max_iters):
        return (
            f"the proximal solver did not converge in {iterations} iterations at step {step}; "
            "raise epsilon to step_size / beta or more, or raise Solver.max_iters"
        )
    return (
        f"the run diverged at step {step}: a value is not finite, or is out of range; "
        "lower step_size, or standardise the data"
    )


def _conclude(journal: Journal) -> tuple[Any, History]:
    state, history = journal.state, journal.history()
    label = "lane {}: {}" if state.step.ndim else "{1}"
    message = "\n".join(label.format(*failure) for failure in sorted(journal.failures))
    if not journal.alive().any():
        error = TrainingError(message)
        error.state, error.history = state, history
        raise error
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return state, history
