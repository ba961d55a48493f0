"""How far a long run has got: its state, its thinned history and its failures."""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from proxjax.trajectory import History, merge


class Journal(NamedTuple):
    """Immutable, so that an interrupt never finds it half updated.

    Entry k covers steps k·every to (k + 1)·every of the `done`, however they were cut up.
    """

    state: Any
    every: int
    done: int = 0
    entries: tuple[History, ...] = ()
    failures: tuple[tuple[int, str], ...] = ()  # (lane, message)

    def add(self, state: Any, entry: History, count: int) -> "Journal":
        """Note `count` more steps, all within one window."""
        if self.done % self.every:
            entries = (*self.entries[:-1], merge(self.entries[-1], entry))
        else:
            entries = (*self.entries, entry)
        return self._replace(state=state, done=self.done + count, entries=entries)

    def thinned(self, every: int) -> "Journal":
        """As if it had been kept with windows of a multiple of their length."""
        size = every // self.every
        groups = (self.entries[i : i + size] for i in range(0, len(self.entries), size))
        return self._replace(every=every, entries=tuple(functools.reduce(merge, g) for g in groups))

    def history(self) -> History:
        """The entries on a time axis, which follows the lanes' if there is one."""
        return jax.tree.map(lambda *parts: np.stack(parts, self.state.step.ndim), *self.entries)

    def alive(self) -> np.ndarray:
        """Which lanes have not failed."""
        lanes = np.arange(math.prod(self.state.step.shape)).reshape(self.state.step.shape)
        return ~np.isin(lanes, [lane for lane, _ in self.failures])


def unstack(history: History) -> tuple[History, ...]:
    """The inverse of `Journal.history`."""
    axis = history.step.ndim - 1
    return tuple(
        jax.tree.map(functools.partial(np.take, indices=k, axis=axis), history)
        for k in range(history.step.shape[axis])
    )
