"""A run in pieces, between which Python has control: for Ctrl-C, progress and checkpoints."""

import functools
import math
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from proxjax._internal import hosts, limits
from proxjax._internal.jit import Call, prepare
from proxjax._internal.xla import on_cpu
from proxjax.trajectory import lanes
from proxjax.trajectory.history import History
from proxjax.trajectory.journal import Journal
from proxjax.trajectory.scan import PIECE_ENTRIES, Dynamics, require_room, with_entries_of
from proxjax.trajectory.windows import Windows

PIECE_SECONDS = 0.25  # how long Ctrl-C and the progress bar may have to wait
GROWTH = 8  # of one piece's length over the last; on an accelerator, lengths are its powers


class Runner:
    """Takes any number of steps, with the functions as they were when it was made."""

    def __init__(self, state: Any, dynamics: Dynamics, size: int | None, mesh: Mesh | None) -> None:
        """`size` is the number of lanes, or None for one run."""
        self.dynamics, self.size, self.mesh = dynamics, size, mesh
        self._calls: dict[Any, Call] = {}
        self.start = self._laid_out(self._completed(state))
        self.shared = not all(map(hosts.is_local, jax.tree.leaves(self.start)))
        self.seconds = 0.0  # that the last piece took

    def _completed(self, state: Any) -> Any:
        """The state in every lane, with every entry of `extra` that the step keeps."""
        if self.size is not None and not state.step.ndim:
            state = lanes.repeat(state, self.size)
        return with_entries_of(self.call(state).outputs[0], state)

    def _laid_out(self, state: Any) -> Any:
        """The state as the program spreads it over the devices, which zero steps show."""
        if jax.device_count() == 1 or jax.config.jax_disable_jit:
            return state
        return self.call(state, 0)(*self._arguments(state, None, 0, 1))[0]

    def call(self, state: Any, count: int = 1, every: int = 1) -> Call:
        """On a CPU one program serves for all lengths. An accelerator needs to know its own."""
        leaves, structure = jax.tree.flatten(state)
        key = structure, tuple(map(jax.typeof, leaves)), on_cpu() or (count, every)
        if key not in self._calls:
            scan = lanes.scan_one if self.size is None else lanes.scan_lanes
            self._calls[key] = prepare(scan, *self._arguments(state, None, count, every))
        return self._calls[key]

    def digest(self) -> str:
        """A hash of the program."""
        return self.call(self.start).executable(*self._arguments(self.start, None, 1, 1)).digest

    @functools.cached_property
    def _pace(self) -> list[int]:
        """The length of the next piece, as its one item."""
        # Processes that share a run must agree on it, and each has a past of its own.
        return [1] if self.shared or jax.config.jax_disable_jit else _pace_of(self.digest())

    def _arguments(self, state: Any, alive: np.ndarray | None, count: int, every: int) -> tuple:
        lengths = (np.int32(count), np.int32(every)) if on_cpu() else (count, every)
        if self.size is None:
            return state, self.dynamics, *lengths
        numbers = np.arange(self.size)
        if alive is not None:
            # A failed lane repeats a healthy one, or its hopeless solves would slow down the rest.
            numbers = np.where(alive, numbers, alive.argmax())
        spread = self.mesh is not None
        return lanes.place(numbers, self.mesh), state, self.dynamics, *lengths, self.size, spread

    def begin(self, total: int, windows: Windows) -> Journal:
        history = self.call(self.start).outputs[1]
        entry_bytes = limits.size_in_bytes(history) // history.step.shape[-1]
        require_room(windows.count(total), entry_bytes, on_host=True)
        return Journal(self.start, windows)

    def next_length(self, journal: Journal, total: int, most: int | None = None) -> int:
        """How many steps the next piece should take."""
        entries = self.call(self.start).outputs[1].step.shape[-1] if on_cpu() else PIECE_ENTRIES
        every, entries = journal.windows.ahead(journal.done, entries)
        room = entries * every
        if jax.config.jax_debug_nans:  # a piece with a NaN is taken again, slowly
            room = 1
        count = min(most or self._pace[0], total - journal.done, room)
        if on_cpu():
            return count
        unit = every if count >= every else 1
        return unit * GROWTH ** (((count // unit).bit_length() - 1) // int(math.log2(GROWTH)))

    def take(self, journal: Journal, count: int) -> tuple[Any, History]:
        """The state after `count` more steps, and their entries on the host, time first."""
        began, every = time.perf_counter(), min(journal.windows.ahead(journal.done, 1)[0], count)
        arguments = self._arguments(journal.state, journal.alive(), count, every)
        state, history = self.call(self.start, count, every)(*arguments)
        jax.block_until_ready(history.step)  # the one wait that Ctrl-C can interrupt
        entries, axis = math.ceil(count / every), state.step.ndim
        piece = jax.tree.map(lambda a: hosts.to_host(a).swapaxes(0, axis)[:entries].copy(), history)
        self.seconds = time.perf_counter() - began
        if self.shared:  # all processes must cut the run at the same steps
            self.seconds = hosts.first_process(self.seconds)
        fitting = int(count * PIECE_SECONDS / self.seconds)
        self._pace[0] = max(1, min(GROWTH * self._pace[0], fitting))
        if jax.device_count() > 1 and self.start.step.committed:
            # Another layout would mean another program, and other rounding.
            state = jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, self.start))
        return state, piece


@functools.lru_cache(maxsize=256)
def _pace_of(digest: str) -> list[int]:
    """The length of piece that last suited this program, so that a short run is one piece."""
    return [1]
