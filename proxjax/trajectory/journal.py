"""How far a run in pieces has got: its state, its history and its failures."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from proxjax.trajectory.history import History, merge


class Failure(NamedTuple):
    """Why a lane stopped: a `code` for programs, and a `message` for people."""

    lane: int
    code: str = ""
    message: str = ""


class Journal(NamedTuple):
    """Immutable, so that an interrupt never finds it half updated.

    Entry k covers steps k·every to (k + 1)·every of the `done`, however they were cut up. Each of
    `pieces` holds some entries, with time on its first axis.
    """

    state: Any
    every: int
    done: int = 0
    pieces: tuple[History, ...] = ()
    failures: tuple[Failure, ...] = ()

    def add(self, state: Any, piece: History, count: int) -> "Journal":
        """Note `count` more steps. If a window is open, they must all lie within it."""
        pieces = (*self.pieces, piece)
        if self.done % self.every:
            last = self.pieces[-1]
            closed = [take(last, slice(-1))] if len(last.step) > 1 else []
            pieces = (*self.pieces[:-1], *closed, merge(take(last, slice(-1, None)), piece))
        return self._replace(state=state, done=self.done + count, pieces=pieces)

    def entries(self) -> History:
        """All of them, with time on the first axis."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.pieces)

    def history(self) -> History:
        """The entries on a time axis that follows the lanes', if there is one."""
        return jax.tree.map(lambda a: np.moveaxis(a, 0, self.state.step.ndim), self.entries())

    def thinned(self, every: int) -> "Journal":
        """As if it had been kept with windows of a multiple of their length."""
        entries, size = self.entries(), every // self.every
        firsts, total = np.arange(0, len(entries.step), size), len(entries.step)
        members = (
            take(entries, np.minimum(firsts + k, total - 1)) for k in range(min(size, total))
        )
        return self._replace(every=every, pieces=(functools.reduce(merge, members),))

    def alive(self) -> np.ndarray:
        """Which lanes have not failed."""
        alive = np.ones(math.prod(self.state.step.shape), bool)
        alive[[failure.lane for failure in self.failures]] = False
        return alive.reshape(self.state.step.shape)


def take(entries: History, index: Any) -> History:
    return jax.tree.map(lambda a: a[index], entries)
