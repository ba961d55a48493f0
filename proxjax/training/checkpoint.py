"""Save a journal, and take it up again only for the run that it belongs to."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from proxjax._internal import hosts
from proxjax.training import archive, failures, schema
from proxjax.training.archive import CheckpointError
from proxjax.training.identity import Identity
from proxjax.trajectory.journal import Journal
from proxjax.trajectory.runner import Runner


class Checkpoint:
    """The file of one run. Where processes share the run all call it, and `writer` writes."""

    def __init__(self, path: Path, runner: Runner, writer: bool) -> None:
        self.path, self.runner, self.writer = path, runner, writer
        self.identity = Identity(runner)

    def save(self, journal: Journal) -> None:
        header = {
            "format": schema.FORMAT,
            "done": journal.done,
            "every": journal.every,
            "failures": journal.failures,
            "domain": schema.domain_name(journal.state),
            "run": self.identity.marks,
        }
        arrays = schema.named("state", journal.state) | schema.named("history", journal.history())
        packed = archive.pack(header, arrays | self.identity.arrays(journal.done))
        if self.writer:
            archive.write(self.path, packed)

    def resume(self, total: int, every: int) -> Journal:
        header, arrays = schema.read(self.path)
        cause = self.identity.mismatch(header, arrays)
        if not cause and header["done"] > total:
            cause = f"it has taken {header['done']} steps, more than the {total} asked for"
        if not cause and every % header["every"]:
            cause = f"its history has an entry every {header['every']} steps, not {every}"
        if cause:
            raise CheckpointError(
                f"{self.path} holds another run: {cause}. It is unchanged; save this one elsewhere"
            )
        start = self.runner.start
        state = jax.tree.map(_place, schema.restore(arrays, "state", start), start)
        history = schema.restore(arrays, "history", self.identity.entry)
        entries = jax.tree.map(lambda a: np.moveaxis(a, start.step.ndim, 0), history)
        failed = tuple((lane, message) for lane, message in header["failures"])
        journal = Journal(state, header["every"], header["done"], (entries,), failed)
        return failures.retry_solves(self.runner, journal).thinned(every)


def _place(array: Any, like: jax.Array) -> jax.Array:
    if len(like.sharding.device_set) == 1 and not like.committed:
        return jax.device_put(array)
    if hosts.is_key(array):
        words = _place(hosts.to_host(array), jax.random.key_data(like))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(like))
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
