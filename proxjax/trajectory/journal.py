"""How far a run in pieces has got: its state, its history and its failures."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from proxjax.trajectory.history import History, merge
from proxjax.trajectory.windows import Windows


class Failure(NamedTuple):
    """Why a lane stopped: a `code` for programs, and a `message` for people."""

    lane: int
    code: str = ""
    message: str = ""


class Journal(NamedTuple):
    """Immutable, so that an interrupt never finds it half updated.

    It has an entry for each window of the steps that are `done`, however they were cut up. Each of
    `pieces` holds some entries, with time on its first axis.
    """

    state: Any
    windows: Windows
    done: int = 0
    pieces: tuple[History, ...] = ()
    failures: tuple[Failure, ...] = ()

    def add(self, state: Any, piece: History, count: int) -> "Journal":
        """Note `count` more steps. If a window is open, they must all lie within it."""
        pieces = (*self.pieces, piece)
        if self.windows.is_open(self.done):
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

    def thinned(self, windows: Windows) -> "Journal":
        """As if it had been kept with these windows, each of which is some of its own together."""
        lasts = np.searchsorted(self.windows.ends(self.done), windows.ends(self.done))
        entries, firsts = self.entries(), np.r_[0, lasts[:-1] + 1]
        longest = (lasts - firsts).max() + 1
        members = (take(entries, np.minimum(firsts + k, lasts)) for k in range(longest))
        return self._replace(windows=windows, pieces=(functools.reduce(merge, members),))

    def alive(self) -> np.ndarray:
        """Which lanes have not failed."""
        alive = np.ones(math.prod(self.state.step.shape), bool)
        alive[[failure.lane for failure in self.failures]] = False
        return alive.reshape(self.state.step.shape)


def take(entries: History, index: Any) -> History:
    return jax.tree.map(lambda a: a[index], entries)
