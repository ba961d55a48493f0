"""Tell whether a checkpoint belongs to this run."""

import functools
import hashlib
import importlib.metadata
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from proxjax._internal import functions, hosts
from proxjax._internal.functions import TRACED
from proxjax._internal.jit import Call
from proxjax._internal.meshes import mesh_of
from proxjax._internal.program import embedded_arrays, users_numbers
from proxjax.hyper import Solver, ranges
from proxjax.training import migrations
from proxjax.training.archive import Arrays
from proxjax.training.schema import domain_name, named
from proxjax.trajectory.history import History
from proxjax.trajectory.journal import Journal, take
from proxjax.trajectory.lanes import in_lane, setting_at
from proxjax.trajectory.runner import Runner
from proxjax.trajectory.scan import Dynamics
from proxjax.trajectory.windows import Windows

PROBE_STEPS = 2
SAMPLES = 64
FUNCTIONS_DIFFER = "its neuron, loss, batch size, schedule, optimizer, record or step_fn differs"
# What follows from the rest of a run, and so does not identify it.
BOOKKEEPING = re.compile(r"/(anchor/\w+|resolved|pending_kick|other_neuron)$")
NOT_CODE = re.compile(r'"{3}.*?"{3}|#[^\n]*|\s', re.DOTALL)


class Identity:
    """What makes a run the one that it is.

    Its lowered program and the hashes of its arrays settle that exactly. Other versions of the
    libraries give another program; then its functions must use the same numbers in the same order,
    and its first steps must agree. The start is kept whole, as they may round it otherwise.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, dynamics, start = runner, runner.dynamics, runner.start
        self.solver: Solver = dynamics.solver or Solver()
        uncompiled = jax.config.jax_disable_jit
        with jax.disable_jit(False):
            compiled = Runner(start, dynamics, runner.size, runner.mesh) if uncompiled else runner
            program, digest = compiled.call(compiled.start).program, compiled.digest()
            # Derivative rules add numbers that change with JAX, so take the energy without them.
            energy = Call(_risk, (start, dynamics)).program
        if program.holds_refs():
            raise ValueError(
                "checkpoint cannot save a jax.Ref that the run's functions use; keep what changes "
                "in state.extra, and close over plain arrays"
            )
        state, entries = runner.take(Journal(start, Windows(PROBE_STEPS)), PROBE_STEPS)
        self.entry: History = take(entries, 0)
        self.first = _on_host("start", start)
        outcome = _on_host("probe/state", state) | _on_host("probe/history", self.entry)
        self.probe = {
            name: leaf.ravel()[:: leaf.size // SAMPLES + 1]
            for name, leaf in outcome.items()
            if leaf.dtype.kind == "f"
        }
        numbers = [*users_numbers(program, derivatives=False), *users_numbers(energy, True)]
        step_fn, schedule = (
            dynamics.step_fn.value,
            dynamics.hyper if callable(dynamics.hyper) else None,
        )
        held = [
            dynamics.step_fn,
            dynamics.record,
            schedule,
            functions.find(functions.Function, start),
        ]
        arrays = [
            *functions.partition(held, TRACED)[0],
            *program.constants,
            *embedded_arrays(program),
        ]
        self.marks: dict[str, Any] = {
            "versions": _versions(mesh_of((start, dynamics)), runner.mesh),
            "data": _sha256(
                "".join(map(hosts.digest, functions.partition(dynamics.energy, TRACED)[0]))
            ),
            "domain": domain_name(start),
            "step_fn": getattr(getattr(step_fn, "plain", step_fn), "__name__", ""),
            "tol": None if self.solver.tol is None else np.ravel(self.solver.tol).tolist(),
            "max_iters": float(np.max(self.solver.max_iters)),
            "program": digest,
            "arrays": [hosts.digest(array) for array in arrays],
            "numbers": [str(np.asarray(number)) for number in numbers],
        }

    def arrays(self, done: int) -> Arrays:
        """What a checkpoint keeps, beside `marks`."""
        return self.first | self.probe | self._settings(done)

    def marks_in(self, header: dict[str, Any]) -> dict[str, Any]:
        if header["format"] > 1:
            return header["run"]
        return migrations.marks_of_format_1(header, self.marks, self.runner.dynamics)

    def mismatch(self, saved: dict[str, Any], done: int, arrays: Arrays) -> str | None:
        """Why a checkpoint with these marks and arrays is another run's, if it is."""
        if "obsolete" in saved:
            return saved["obsolete"]
        settings = self._settings(done)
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
            same = all(_nested(saved[name], self.marks[name]) for name in ("numbers", "arrays"))
        if same and self._same_probe(arrays):
            return None
        return FUNCTIONS_DIFFER + saved.get("caveat", "")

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
        hyper = self.runner.dynamics.hyper
        if callable(hyper):
            first = hosts.to_host(self.runner.start.step).min()
            hyper = setting_at(hyper, np.linspace(first, first + done - 1, SAMPLES, dtype=np.int32))
        return _on_host("hyper", {name: v for name, v, _ in ranges(hyper)} | {"extra": hyper.extra})


def _risk(state: Any, dynamics: Dynamics) -> Any:
    state, dynamics = in_lane(state, dynamics, 0)
    return dynamics.take_step(state)[1].risk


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
    """Whether one list is the other with items left out, so that none was replaced or moved.

    Another version of a library may add some of its own, or drop some.
    """
    shorter, longer = sorted((saved, present), key=len)
    remaining = iter(longer)
    return all(item in remaining for item in shorter)


def _versions(*meshes: Any) -> str:
    """All that a traced program depends on, but for the user's functions."""
    libraries = [importlib.metadata.version(name) for name in ("jax", "optax", "equinox")]
    devices = [jax.default_backend(), jax.device_count(), [m and m.shape_tuple for m in meshes]]
    return f"{_source_digest()} {libraries} {devices}"


@functools.cache
def _source_digest() -> str:
    """A hash of our code, without its comments, docstrings and spacing."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _sha256("".join(NOT_CODE.sub("", f.read_text(encoding="utf-8")) for f in files))[:16]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
