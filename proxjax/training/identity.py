"""Tell whether a checkpoint belongs to this run."""

import collections
import functools
import hashlib
import importlib.metadata
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from proxjax._internal import closures, functions, hosts
from proxjax._internal.jit import TRACED, mesh_of
from proxjax.hyper import Solver, ranges
from proxjax.training.archive import Arrays
from proxjax.training.schema import domain_name, named
from proxjax.trajectory.history import History
from proxjax.trajectory.journal import Journal, take
from proxjax.trajectory.lanes import setting_at
from proxjax.trajectory.runner import Runner

PROBE_STEPS = 2
SAMPLES = 64
FUNCTIONS_DIFFER = "its neuron, loss, batch size, schedule, optimizer, record or step_fn differs"
STEP_CHANGED = (
    "it was made by `step` of release 0.1.0, whose weights were wrong. To go on from its state, "
    "take `state, _ = proxjax.load(path)`, and train that with another checkpoint"
)
BOOKKEEPING = re.compile(r"/(anchor/\w+|resolved|other_neuron)$")  # it changes no result


class Identity:
    """What makes a run the one that it is.

    Its traced program and the hashes of its arrays settle that exactly. Other versions of the
    libraries trace another program; then the numbers that its functions hold must be the same, and
    so must the outcome of its first steps. The start is kept whole, as they may round it otherwise.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, job, start = runner, runner.job, runner.start
        self.solver: Solver = job.solver or Solver()
        state, entries = runner.take(Journal(start, PROBE_STEPS), PROBE_STEPS)
        self.entry: History = take(entries, 0)
        self.first = _on_host("start", start)
        outcome = _on_host("probe/state", state) | _on_host("probe/history", self.entry)
        self.probe = {
            name: leaf.ravel()[:: leaf.size // SAMPLES + 1]
            for name, leaf in outcome.items()
            if leaf.dtype.kind == "f"
        }
        program, step_fn = runner.call(1, 1).program, job.step_fn.value
        schedule = job.hyper if callable(job.hyper) else None
        in_state = [node for node in jax.tree.leaves(start, _is_function) if _is_function(node)]
        held = [job.energy, job.step_fn, job.record, schedule, in_state]
        self._digests: dict[int, str] = {}
        self.marks: dict[str, Any] = {
            "versions": _versions(mesh_of((start, job)), runner.mesh),
            "data": self._hash(functions.partition(job.energy, TRACED)[0]),
            "domain": domain_name(start),
            "step_fn": getattr(step_fn, "__name__", ""),
            "tol": None if self.solver.tol is None else np.ravel(self.solver.tol).tolist(),
            "max_iters": float(np.max(self.solver.max_iters)),
            "program": program.code.portable_digest(),
            "arrays": self._hash([*functions.partition(held, TRACED)[0], *program.constants]),
            "numbers": self._numbers(held),
        }

    def arrays(self, done: int) -> Arrays:
        """What a checkpoint keeps, beside `marks`."""
        return self.first | self.probe | self._settings(done)

    def mismatch(self, header: dict[str, Any], arrays: Arrays) -> str | None:
        """Why the checkpoint is another run's, if it is."""
        saved = header["run"] if header["format"] > 1 else self._marks_of_format_1(header)
        if saved is None:
            return STEP_CHANGED
        settings = self._settings(header["done"])
        for name in sorted(
            settings.keys() | {name for name in arrays if name.startswith("hyper/")}
        ):
            if not _close(arrays.get(name), settings.get(name), rtol=1e-6, atol=0):
                return f"its {name.removeprefix('hyper/')} differs"
        for name in "data", "domain", "step_fn":
            if saved[name] != self.marks[name]:
                return f"its {name} differs"
        if saved["tol"] != self.marks["tol"] or saved["max_iters"] > self.marks["max_iters"]:
            return "its solver differs, by more than a raised max_iters"
        for name, values in self.first.items():
            if not _close(arrays.get(name), values, rtol=1e-5 * (values.dtype.kind == "f"), atol=0):
                return "its start differs"
        if saved["versions"] == self.marks["versions"]:
            same = all(saved[name] == self.marks[name] for name in ("program", "arrays"))
        else:
            same = _nested(saved["numbers"], self.marks["numbers"])
        return None if same and self._same_probe(arrays) else FUNCTIONS_DIFFER

    def _same_probe(self, arrays: Arrays) -> bool:
        def close(name: str, values: np.ndarray) -> bool:
            # Loose enough for another machine's rounding.
            scale = np.abs(values[np.isfinite(values)]).max(initial=0)
            return _close(arrays.get(name), values, rtol=1e-4, atol=1e-5 * scale)

        # Steps that a lower max_iters cut short say nothing.
        cut_short = not arrays["history/converged"][..., :PROBE_STEPS].all()
        return cut_short or all(close(name, values) for name, values in self.probe.items())

    def _settings(self, done: int) -> Arrays:
        """The hyperparameters; for a schedule, at steps spread over those already taken."""
        hyper = self.runner.job.hyper
        if callable(hyper):
            first = hosts.to_host(self.runner.start.step).min()
            hyper = setting_at(hyper, np.linspace(first, first + done - 1, SAMPLES, dtype=np.int32))
        return _on_host("hyper", {name: v for name, v, _ in ranges(hyper)} | {"extra": hyper.extra})

    def _digest(self, array: Any) -> str:
        if not isinstance(array, jax.Array):
            return hosts.digest(array)
        if id(array) not in self._digests:  # the job keeps it alive
            self._digests[id(array)] = hosts.digest(array)
        return self._digests[id(array)]

    def _hash(self, arrays: list[Any]) -> str:
        return _sha256("".join(map(self._digest, arrays)).encode())

    def _numbers(self, held: list[Any]) -> list[str]:
        found = closures.reachable(held)
        arrays = [a for a in found if isinstance(a, jax.Array | np.ndarray)]
        numeric = [a for a in arrays if isinstance(a, jax.Array) or a.dtype.kind in "biufc"]
        numbers = [n for n in found if isinstance(n, int | float | np.floating | np.integer)]
        return sorted([*map(str, numbers), *map(self._digest, numeric)])

    def _marks_of_format_1(self, header: dict[str, Any]) -> dict[str, Any] | None:
        """Ours, less those that its digests contradict; None if its step no longer exists."""
        digests, job = header["digests"], self.runner.job
        if digests["step_fn"] == _format_1_digest([np.bytes_(b"step")]):
            return None
        saved: dict[str, Any] = self.marks | {"versions": None, "numbers": []}
        leaves = jax.tree.leaves(job.energy, _is_function)
        data = [leaf for leaf in leaves if isinstance(leaf, (*TRACED, int))]
        for name, values in ("data", data), ("step_fn", [np.bytes_(saved["step_fn"].encode())]):
            if digests[name] != _format_1_digest(values):
                saved[name] = None
        # Only a hash of its max_iters was kept, so try the likely ones.
        stopped_at = re.findall(r"in (\d+) iterations", str(header["failures"]))
        for limit in map(float, [saved["max_iters"], *stopped_at, 1000]):
            if digests["solver"] == _format_1_digest(jax.tree.leaves([self.solver.tol, limit])):
                return saved | {"max_iters": limit}
        return saved | {"max_iters": np.inf}


def _is_function(node: Any) -> bool:
    return isinstance(node, functions.Function)


def _on_host(prefix: str, tree: Any) -> Arrays:
    leaves = named(prefix, tree).items()
    return {name: hosts.to_host(leaf) for name, leaf in leaves if not BOOKKEEPING.search(name)}


def _close(saved: Any, present: Any, rtol: float, atol: float) -> bool:
    if saved is None or present is None:
        return False
    saved = hosts.to_host(saved)
    if (saved.shape, saved.dtype) != (present.shape, present.dtype):
        return False
    return np.allclose(saved.astype(float), present.astype(float), rtol, atol, equal_nan=True)


def _nested(saved: list[str], present: list[str]) -> bool:
    """Whether no number was replaced by another. A library may hold more of its own, or fewer."""
    before, now = collections.Counter(saved), collections.Counter(present)
    return before <= now or now <= before


def _versions(*meshes: Any) -> str:
    """All that a traced program depends on, but for the user's functions."""
    libraries = [importlib.metadata.version(name) for name in ("jax", "optax", "equinox")]
    devices = [jax.default_backend(), jax.device_count(), [m and m.shape_tuple for m in meshes]]
    return f"{_source_digest()} {libraries} {devices}"


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _sha256(b"".join(file.read_bytes() for file in files))[:16]


def _format_1_digest(leaves: list[Any]) -> str:
    arrays = map(hosts.to_host, leaves)
    return _sha256(b"".join(f"{a.dtype}{a.shape}".encode() + a.tobytes() for a in arrays))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
