"""Save a journal, and take it up again only for the run that it belongs to."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from proxjax import checkpoint
from proxjax.checkpoint import Arrays, CheckpointError, named, to_host
from proxjax.journal import Journal, unstack
from proxjax.trajectory import History

PROBE_STEPS = 2
SAMPLES = 64


class Keeper:
    """The checkpoint of one run.

    Data is recognised by its hash. The first state is kept whole, since another JAX may round it
    differently. Functions have no stable hash, so a change of neuron, loss, optimiser or record
    has to show in `probe`, the outcome of the run's first steps.
    """

    def __init__(
        self, path: Path, start: Any, probe: tuple[Any, History], hyper: Any, **fixed: Any
    ) -> None:
        self.path, self.start, self.entry, self.hyper = path, start, probe[1], hyper
        self.digests = {name: _digest(value) for name, value in fixed.items()}
        self.first = _telling("start", start)
        self.probe = {
            name: leaf.ravel()[:: leaf.size // SAMPLES + 1]
            for name, leaf in _telling("probe", probe).items()
            if leaf.dtype.kind == "f"
        }

    def save(self, journal: Journal, writer: bool) -> None:
        arrays = named("state", journal.state) | named("history", journal.history())
        arrays = {name: to_host(leaf) for name, leaf in arrays.items()}
        header = {"done": journal.done, "every": journal.every, "failures": journal.failures}
        arrays |= self.first | self.probe | self._settings(journal.done)
        if writer:
            checkpoint.write(self.path, header | {"digests": self.digests}, arrays)

    def resume(self, total: int, every: int) -> Journal:
        header, arrays = checkpoint.read(self.path)
        if cause := self._mismatch(header, arrays, total, every):
            raise CheckpointError(
                f"{self.path} holds another run: {cause}. It is unchanged; save this one elsewhere"
            )
        state = jax.tree.map(_place, checkpoint.restore(arrays, "state", self.start), self.start)
        entries = unstack(checkpoint.restore(arrays, "history", self.entry))
        failures = tuple((lane, message) for lane, message in header["failures"])
        return Journal(state, header["every"], header["done"], entries, failures).thinned(every)

    def _mismatch(self, header: dict, arrays: Arrays, total: int, every: int) -> str | None:
        for name, values in self._settings(header["done"]).items():
            if not _close(arrays.get(name), values, rtol=1e-6, atol=0):
                return f"its {name.removeprefix('hyper/')} differs"
        for name, digest in self.digests.items():
            if header["digests"].get(name) != digest:
                return f"its {name} differs"
        for name, values in self.first.items():
            if not _close(arrays.get(name), values, rtol=1e-5 * (values.dtype.kind == "f"), atol=0):
                return "its start differs"
        for name, values in self.probe.items():
            # Loose enough for another machine's rounding.
            scale = np.abs(values[np.isfinite(values)]).max(initial=0)
            if not _close(arrays.get(name), values, rtol=1e-4, atol=1e-5 * scale):
                return "its neuron, loss, batch size, optimizer or record differs"
        if header["done"] > total:
            return f"it has taken {header['done']} steps, more than the {total} asked for"
        if every % header["every"]:
            return f"its history has an entry every {header['every']} steps, not {every}"
        return None

    def _settings(self, done: int) -> Arrays:
        """The hyperparameters; for a schedule, at steps spread over those already taken."""
        hyper = self.hyper
        if callable(hyper):
            first = to_host(self.start.step).min()
            hyper = jax.vmap(hyper)(np.linspace(first, first + done - 1, SAMPLES, dtype=np.int32))
        return {name: to_host(leaf) for name, leaf in named("hyper", hyper).items()}


def _telling(prefix: str, tree: PyTree) -> Arrays:
    # The anchor only saves time, and a later version may keep another.
    return {name: to_host(a) for name, a in named(prefix, tree).items() if "_anchor" not in name}


def _digest(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for leaf in map(to_host, jax.tree.leaves(tree)):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode())
        digest.update(leaf.tobytes())
    return digest.hexdigest()


def _close(saved: np.ndarray | None, present: np.ndarray, rtol: float, atol: float) -> bool:
    if saved is None or (saved.shape, saved.dtype) != (present.shape, present.dtype):
        return False
    return np.allclose(saved, present, rtol, atol, equal_nan=True)


def _place(array: np.ndarray, like: jax.Array) -> jax.Array:
    if len(like.sharding.device_set) == 1 and not like.committed:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
