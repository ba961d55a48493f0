"""Find the step at which a lane fails, say why, and try it again once the remedy is taken."""

from typing import Any

import jax
import numpy as np

from proxjax._internal import functions
from proxjax._internal.hosts import to_host
from proxjax._internal.xla import select
from proxjax.energies.base import OnLattice
from proxjax.energies.data import Data
from proxjax.hyper import Solver, ranges
from proxjax.state import clouds_in
from proxjax.trajectory.history import History
from proxjax.trajectory.journal import Failure, Journal, take
from proxjax.trajectory.lanes import setting_at
from proxjax.trajectory.runner import Runner

GAVE_UP = "solver"  # the code of the one failure whose remedy lets a checkpoint go on

_select_leaves = jax.jit(select)


def _select(lanes: np.ndarray, chosen: Any, otherwise: Any) -> Any:
    leaves, structure = jax.tree.flatten(chosen)  # or JAX would keep the state's functions
    return jax.tree.unflatten(structure, _select_leaves(lanes, leaves, jax.tree.leaves(otherwise)))


def take_piece(runner: Runner, journal: Journal, total: int) -> Journal:
    """The next piece. It is cut short at a failure, so that a failed step is a piece of its own."""
    alive, count = journal.alive(), runner.next_length(journal, total)
    state, piece = runner.take(journal, count)
    while count > 1 and (alive & ~piece.converged).any():
        count = runner.next_length(journal, total, count // 2)
        state, piece = runner.take(journal, count)
    good = alive & piece.converged.all(axis=0)
    if good.all():
        return journal.add(state, piece, count)

    failed = tuple(
        Failure(int(lane), *_explain(runner, journal, state, take(piece, 0), lane))
        for lane in np.flatnonzero(alive & ~good)
    )
    blank = jax.tree.map(lambda a: np.full_like(a, np.nan if a.dtype.kind == "f" else 0), piece)
    blank = blank._replace(step=np.broadcast_to(to_host(journal.state.step), piece.step.shape))
    journal = journal._replace(failures=journal.failures + failed)
    return journal.add(_select(good, state, journal.state), _by_lane(good, piece, blank), count)


def retry_solves(runner: Runner, journal: Journal) -> Journal:
    """Bring each lane whose solver gave up level with the rest, now that it may iterate longer."""
    for lane, code, _ in journal.failures:
        if code == GAVE_UP:
            journal = _catch_up(runner, journal, lane)
    return journal


def _catch_up(runner: Runner, journal: Journal, lane: int) -> Journal:
    steps = to_host(journal.state.step) - to_host(runner.start.step)
    only = np.arange(steps.size).reshape(steps.shape) == lane
    done, entries = int(steps.flat[lane]), journal.entries()
    kept = take(entries, slice(journal.windows.count(done)))
    kept = kept._replace(converged=kept.converged | True)  # as all its steps so far were
    others = tuple(Failure(int(other)) for other in np.flatnonzero(~only))
    behind = Journal(journal.state, journal.windows, done, (kept,), others)
    while behind.done < journal.done and behind.alive().any():
        behind = take_piece(runner, behind, journal.done)

    def completed(new: np.ndarray, old: np.ndarray) -> np.ndarray:  # if it failed again
        return np.concatenate([new, old[len(new) :]])

    own = jax.tree.map(completed, behind.entries(), entries)
    own = own._replace(step=np.maximum.accumulate(own.step))
    failures = [failure for failure in journal.failures if failure.lane != lane]
    return journal._replace(
        state=_select(only, behind.state, journal.state),
        pieces=(_by_lane(only, own, entries),),
        failures=(*failures, *behind.failures[len(others) :]),
    )


def _by_lane(lanes: np.ndarray, chosen: History, otherwise: History) -> History:
    def one(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(lanes.reshape(lanes.shape + (1,) * (a.ndim - 1 - lanes.ndim)), a, b)

    return jax.tree.map(one, chosen, otherwise)


def _explain(
    runner: Runner, journal: Journal, after: Any, entry: History, lane: Any
) -> tuple[str, str]:
    """A failure's code and message."""

    def own(array: Any) -> np.ndarray:
        values = to_host(array)
        return values[lane] if after.step.ndim and values.ndim else values

    step, hyper = int(own(journal.state.step)), runner.dynamics.hyper
    if callable(hyper):
        hyper = setting_at(hyper, np.int32(step))
    for name, values, (test, wanted) in ranges(hyper):
        if not test(own(values)):
            return "hyper", f"{name} must be {wanted}, got {own(values)} at step {step}"
    if own(after.step) <= step:
        return "step_fn", f"step_fn did not count step {step}; return advance(state)"
    if (iterations := own(entry.iterations)) >= np.max(
        (runner.dynamics.solver or Solver()).max_iters
    ):
        return GAVE_UP, (
            f"the proximal solver did not converge in {iterations} iterations at step {step}; "
            "raise epsilon to step_size / beta or more, or raise Solver.max_iters"
        )
    clouds, finite_risk = clouds_in(after), np.isfinite(own(entry.risk))
    finite_particles = all(np.isfinite(own(cloud.particles)).all() for cloud in clouds)
    if own(hyper.beta) == np.inf and finite_risk and finite_particles:
        return "hyper", (
            f"beta is infinite in this precision, and this step needs a finite one (step {step})"
        )
    lattices = [e for e in functions.find(OnLattice, runner.dynamics.energy) if e.has_lattice]
    if lattices and np.isnan(own(entry.risk)) and finite_particles:
        return "energy", (
            f"the lattice no longer resolves the cloud at step {step}, as it has collapsed or "
            f"spread; raise `lattice` in {type(lattices[0]).__name__}"
        )
    has_data = functions.find(Data, runner.dynamics.energy)
    if step == own(runner.start.step) and not finite_risk:
        advice = "; standardise the data, and check the loss" if has_data else ""
        return "energy", f"the energy is not finite at the starting cloud, at step {step}{advice}"
    if step == own(runner.start.step) and not finite_particles:
        return "energy", (
            f"the run diverged at step {step}, its first: look for a gradient that is not finite, "
            "as of a root at 0 or in the unused side of a jnp.where; or else lower step_size"
        )
    if finite_risk and finite_particles:
        return "step_fn", (
            f"step_fn failed at step {step}: it reported so, or left a weight that is negative "
            "or not finite; a lower step_size may help"
        )
    return "diverged", (
        f"the run diverged at step {step}: a value is not finite; "
        f"lower step_size{', or standardise the data' if has_data else ''}"
    )
