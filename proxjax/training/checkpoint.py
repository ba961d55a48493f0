"""Save a journal, and take it up again only for the run that it belongs to."""

import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from proxjax._internal import hosts
from proxjax.training import archive, failures, schema
from proxjax.training.archive import CheckpointError
from proxjax.training.identity import Identity
from proxjax.trajectory.journal import Failure, Journal
from proxjax.trajectory.runner import Runner
from proxjax.trajectory.windows import Windows

LAST_PATIENCE = 10  # seconds that a last save waits for a reader of the file
QUIET_REFUSALS = 10  # saves in a row that may fail before a warning


class Checkpoint:
    """The file of one run. Where processes share the run all call it, and `writer` writes."""

    def __init__(self, path: Path, runner: Runner, writer: bool) -> None:
        self.path, self.runner, self.writer = path, runner, writer
        self.identity = Identity(runner)
        self._refusals = 0

    def save(self, journal: Journal, last: bool = False) -> bool:
        """Whether it was saved. A file that a reader holds keeps its older contents."""
        header = {
            "format": schema.FORMAT,
            "done": journal.done,
            "every": journal.windows.every,
            "at": journal.windows.at,
            "failures": journal.failures,
            "domain": schema.domain_name(journal.state),
            "run": self.identity.marks,
        }
        arrays = schema.named("state", journal.state) | schema.named("history", journal.history())
        packed = archive.pack(header, arrays | self.identity.arrays(journal.done))
        try:
            if self.writer:
                archive.write(self.path, packed, LAST_PATIENCE if last else 0)
        except PermissionError as error:
            self._refusals += 1
            if last or self._refusals == QUIET_REFUSALS:
                warnings.warn(f"{error}; it holds an earlier step", RuntimeWarning, stacklevel=4)
            return False
        self._refusals = 0
        return True

    def resume(self, total: int, windows: Windows, any_every: bool) -> Journal:
        """With `any_every` or `at`, a history that is not the one asked for stays as it is."""
        header, arrays = schema.read(self.path)
        kept = schema.windows_in(header)
        if any_every and kept.every and windows.every:
            windows = Windows(kept.every * -(-windows.every // kept.every))
        saved = self.identity.marks_in(header)
        cause = self.identity.mismatch(saved, header["done"], arrays)
        if not cause and header["done"] > total:
            cause = f"it has taken {header['done']} steps, more than the {total} asked for"
        lacking = np.setdiff1d(windows.ends(header["done"]), kept.ends(header["done"]))
        if not cause and len(lacking):
            held = f"every {kept.every} steps" if kept.every else "at other steps"
            cause = f"its history has an entry {held}, and none at step {lacking[0]}"
        if cause:
            raise CheckpointError(
                f"{self.path} holds another run: {cause}. It is unchanged; save this one elsewhere"
            )
        start = self.runner.start
        state = jax.tree.map(_place, schema.restore(arrays, "state", start), start)
        history = schema.restore(arrays, "history", self.identity.entry)
        entries = jax.tree.map(lambda a: np.moveaxis(a, start.step.ndim, 0), history)
        failed = tuple(Failure(*failure) for failure in header["failures"])
        journal = Journal(state, kept, header["done"], (entries,), failed)
        if saved["max_iters"] < self.identity.marks["max_iters"]:
            journal = failures.retry_solves(self.runner, journal)
        if windows.at:
            closed = kept.ends(journal.done)[: -1 if kept.is_open(journal.done) else None]
            windows = Windows(None, tuple(np.union1d(closed, windows.at).tolist()))
        return journal.thinned(windows)


def _place(array: Any, like: jax.Array) -> jax.Array:
    if len(like.sharding.device_set) == 1 and not like.committed:
        return jax.device_put(array)
    if hosts.is_key(array):
        words = _place(hosts.to_host(array), jax.random.key_data(like))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(like))
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
