"""A run in pieces, between which Python has control: for Ctrl-C, progress and checkpoints."""

import functools
import math
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from proxjax._internal import hosts, limits
from proxjax._internal.jit import Frozen
from proxjax._internal.program import Code
from proxjax._internal.xla import on_cpu
from proxjax.trajectory import lanes
from proxjax.trajectory.history import History
from proxjax.trajectory.journal import Journal
from proxjax.trajectory.scan import PIECE_ENTRIES, Job, require_room, with_entries_of

PIECE_SECONDS = 0.25  # how long Ctrl-C and the progress bar may have to wait
GROWTH = 8  # of one piece's length over the last; on an accelerator, lengths are its powers


class Runner:
    """A job, with its functions as they were when it began, that takes any number of steps."""

    def __init__(self, state: Any, job: Job, size: int | None, mesh: Mesh | None) -> None:
        """`size` is the number of lanes, or None for one run."""
        self.job, self.size, self.mesh = job, size, mesh
        if size is not None and not state.step.ndim:
            state = lanes.repeat(state, size)
        self.start, self._calls = state, {}  # type: ignore[var-annotated]
        self._restart(with_entries_of(self.call(1, 1).program.outputs[0], state))
        self._layout = None
        if jax.device_count() > 1:
            # Zero steps lay the state out on the devices. It is then held to that layout, since
            # another would mean another program, and other rounding.
            self._restart(self.call(0, 1)(*self._arguments(self.start, None, 0, 1))[0])
            if self.start.step.committed:
                self._layout = jax.tree.map(lambda leaf: leaf.sharding, self.start)
        self.shared = not all(map(hosts.is_local, jax.tree.leaves(self.start)))
        program = self.call(1, 1).program
        room = program.outputs[1].step.shape[-1]
        self._entry_bytes = limits.size_in_bytes(program.outputs[1]) // room
        self._room, self._pace = room if on_cpu() else PIECE_ENTRIES, _pace_of(program.code)
        if self.shared:  # each process has a past of its own
            self._pace = [1]
        self.seconds = 0.0  # that the last piece took

    def _restart(self, state: Any) -> None:
        if state is not self.start:
            self.start, self._calls = state, {}

    def call(self, count: int, every: int) -> Frozen:
        """On a CPU one program serves for all lengths. An accelerator needs to know its own."""
        key = None if on_cpu() else (count, every)
        if key not in self._calls:
            arguments = self._arguments(self.start, None, count, every)
            if self.size is None:
                self._calls[key] = lanes.scan_one.freeze(*arguments)
            else:
                options: dict[str, Any] = {"size": self.size, "spread": self.mesh is not None}
                self._calls[key] = lanes.scan_lanes.freeze(*arguments, **options)
        return self._calls[key]

    def _arguments(self, state: Any, alive: np.ndarray | None, count: int, every: int) -> tuple:
        lengths = (np.int32(count), np.int32(every)) if on_cpu() else (count, every)
        if self.size is None:
            return state, self.job, *lengths
        numbers = np.arange(self.size)
        if alive is not None:
            # A failed lane repeats a healthy one, or its hopeless solves would slow down the rest.
            numbers = np.where(alive, numbers, alive.argmax())
        return lanes.place(numbers, self.mesh), state, self.job, *lengths

    def begin(self, total: int, every: int) -> Journal:
        require_room(math.ceil(total / every), self._entry_bytes)
        return Journal(self.start, every)

    def next_length(self, journal: Journal, total: int, most: int | None = None) -> int:
        """How many steps the next piece should take."""
        every, into_window = journal.every, journal.done % journal.every
        room = every - into_window if into_window else self._room * every
        count = min(most or self._pace[0], total - journal.done, room)
        if on_cpu():
            return count
        unit = every if count >= every else 1
        return unit * GROWTH ** (((count // unit).bit_length() - 1) // int(math.log2(GROWTH)))

    def take(self, journal: Journal, count: int) -> tuple[Any, History]:
        """The state after `count` more steps, and their entries on the host, time first."""
        began, every = time.perf_counter(), min(journal.every, count)
        arguments = self._arguments(journal.state, journal.alive(), count, every)
        state, history = self.call(count, every)(*arguments)
        jax.block_until_ready(history.step)  # the one wait that Ctrl-C can interrupt
        entries, axis = math.ceil(count / every), state.step.ndim
        piece = jax.tree.map(lambda a: hosts.to_host(a).swapaxes(0, axis)[:entries].copy(), history)
        self.seconds = time.perf_counter() - began
        if self.shared:  # all processes must cut the run at the same steps
            self.seconds = hosts.first_process(self.seconds)
        fitting = int(count * PIECE_SECONDS / self.seconds)
        self._pace[0] = max(1, min(GROWTH * self._pace[0], fitting))
        return (state if self._layout is None else jax.device_put(state, self._layout)), piece


@functools.lru_cache(maxsize=256)
def _pace_of(code: Code) -> list[int]:
    """The length of piece that last suited this program, so that a short run is one piece."""
    return [1]
