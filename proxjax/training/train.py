"""The host's loop around compiled pieces of a run: progress, failures and checkpoints."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from proxjax._internal import checks, hosts
from proxjax._internal.program import is_eager
from proxjax.hyper import Hyper, Solver
from proxjax.steps.contract import StepFunction
from proxjax.steps.proxlearn import step
from proxjax.training import archive
from proxjax.training.checkpoint import Checkpoint
from proxjax.training.failures import take_piece
from proxjax.trajectory import lanes
from proxjax.trajectory.history import History
from proxjax.trajectory.journal import Journal
from proxjax.trajectory.runner import Runner
from proxjax.trajectory.scan import Schedule, checked_dynamics
from proxjax.trajectory.windows import checked_windows

S = TypeVar("S")

MOST_ENTRIES = 512  # in a history, by default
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
    at: Sequence[int] | None = None,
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
        CheckpointError: if the file is damaged, is being written, or holds another run.
    """
    total = checks.count("num_steps", num_steps)
    any_every = every is None and at is None
    if any_every:
        every = 1 << ((total - 1) // MOST_ENTRIES).bit_length()
    windows = checked_windows(every, at, total)
    dynamics = checked_dynamics(state, energy, hyper, solver or Solver(), step_fn, record)
    if not is_eager():
        raise TypeError("train runs on the host; under jit, vmap or grad, use run or sweep")
    size = lanes.count_lanes(state, hyper)
    if size is None and mesh is not None:
        raise ValueError("mesh spreads the lanes of a sweep; for one run, shard its data or cloud")
    lanes.require_memory(state, size)
    runner = Runner(
        state, dynamics, size, (mesh or lanes.default_mesh(state, dynamics)) if size else None
    )
    journal = runner.begin(total, windows)
    writer = not runner.shared or jax.process_index() == 0

    with _opened(checkpoint, runner, writer) as file:
        if file and file.path.exists():
            journal = file.resume(total, windows, any_every)
        quiet = None if progress and writer else True
        with tqdm(
            total=total, initial=journal.done, unit="step", disable=quiet, leave=False
        ) as bar:
            journal = _finish(runner, journal, total, file, bar)
    return _conclude(journal.thinned(windows) if windows.at else journal)


@contextlib.contextmanager
def _opened(path: Any, runner: Runner, writer: bool) -> Iterator[Checkpoint | None]:
    if path is None:
        yield None
        return
    path = archive.real_path(path)
    with contextlib.ExitStack() as stack:
        held = False
        try:
            if writer:
                stack.enter_context(archive.locked(path))
            held = True
        finally:  # the other processes must hear of a refusal
            if runner.shared and not hosts.first_process(held) and held:
                raise archive.CheckpointError(f"{path} could not be opened by process 0")
        yield Checkpoint(path, runner, writer)
        if runner.shared:
            hosts.first_process(True)  # so that any may now read the file


def _finish(
    runner: Runner, journal: Journal, total: int, file: Checkpoint | None, bar: tqdm
) -> Journal:
    saved, since_save = None, SAVE_SECONDS  # a full disk then fails at once
    try:
        while journal.done < total and journal.alive().any():
            before, journal = journal.done, take_piece(runner, journal, total)
            bar.set_postfix(risk=np.fmin.reduce(journal.pieces[-1].risk[-1], None), refresh=False)
            bar.update(journal.done - before)
            if file and (since_save := since_save + runner.seconds) >= SAVE_SECONDS:
                # Processes that share a run must save together, so they cannot go by its success.
                saved = journal if file.save(journal) and not runner.shared else None
                since_save = 0.0
    except KeyboardInterrupt:
        # In a shared run the other processes may not be listening.
        if file and journal.done and journal is not saved and not runner.shared:
            file.save(journal, last=True)
        raise
    if file and journal is not saved:
        file.save(journal, last=True)
    return journal


def _conclude(journal: Journal) -> tuple[Any, History]:
    state, history = journal.state, journal.windows.shown(journal.history())
    label = "lane {}: {}" if state.step.ndim else "{1}"
    message = "\n".join(label.format(lane, text) for lane, _, text in sorted(journal.failures))
    if not journal.alive().any():
        error = TrainingError(message)
        error.state, error.history = state, history
        raise error
    if message:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return state, history
