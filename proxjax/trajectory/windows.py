"""Which steps each entry of a history covers."""

import bisect
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from proxjax._internal import checks
from proxjax.trajectory.history import History

ENDLESS = 2**31 - 1  # more steps than any run takes


class Windows(NamedTuple):
    """They end `every` so many steps; or `at` those given, with one more for all that follow."""

    every: int | None
    at: tuple[int, ...] = ()

    def count(self, done: int) -> int:
        """How many windows so many steps have begun."""
        if self.every:
            return math.ceil(done / self.every)
        return bisect.bisect_left(self.at, done) + (done > 0)

    def ends(self, done: int) -> np.ndarray:
        """The last step of each of those, so far."""
        closed = np.arange(self.every, done, self.every) if self.every else self.at
        return np.array([*closed[: self.count(done) - 1], done])

    def lengths(self, done: int) -> np.ndarray:
        return np.diff(self.ends(done), prepend=0)

    def is_open(self, done: int) -> bool:
        """Whether the next step belongs to the window of the last one."""
        return self.count(done + 1) == self.count(done)

    def ahead(self, done: int, most: int) -> tuple[int, int]:
        """The steps left in the next step's window; and how many such stretches come in a row."""
        most = 1 if self.is_open(done) else most
        if self.every:
            return self.every - done % self.every, most
        first = bisect.bisect_right(self.at, done)
        lengths = np.diff([done, *self.at[first : first + most]])
        if not len(lengths):
            return ENDLESS, 1
        return int(lengths[0]), int(np.cumprod(lengths == lengths[0]).sum())

    def shown(self, history: History) -> History:
        """Without the entry that follows `at`. A failure in it is reported by the one before."""
        size, lanes = len(self.at), (slice(None),) * (history.step.ndim - 1)
        if not size or history.step.shape[-1] <= size:
            return history
        later = history.converged[..., size:] | (np.arange(size) < size - 1)[(None,) * len(lanes)]
        history = jax.tree.map(lambda a: a[(*lanes, slice(size))], history)
        return history._replace(converged=history.converged & later)


def checked_windows(every: Any, at: Any, total: int) -> Windows:
    """From a user's arguments, of which `every` is None if it was not given."""
    if at is None:
        return Windows(checks.count("every", every))
    if every is not None:
        raise ValueError(f"give every or at, not both; got every={every}")
    steps = checks.visible(at) if isinstance(at, jax.Array) else checks.numbers("at", at)
    if not isinstance(steps, np.ndarray):
        raise ValueError("at sets the history's shape, so it must not be traced; give a list")
    if steps.ndim != 1 or not len(steps):
        raise ValueError(f"at must be a non-empty list of step numbers, got shape {steps.shape}")
    whole = np.round(steps.astype(float))
    rounded = "whole numbers, such as np.geomspace(1, num_steps, 20).round()"
    checks.require("at", steps, lambda v: np.isclose(v, whole, rtol=1e-6, atol=0), rounded)
    within = f"from 1 to num_steps, {total}, counted from this call's start"
    checks.require("at", steps, lambda _: (whole >= 1) & (whole <= total), within)
    checks.require("at", steps, lambda _: np.diff(whole, prepend=0) >= 0, "in rising order")
    return Windows(None, tuple(np.unique(whole).astype(int).tolist()))
