"""Read the checkpoints of earlier releases: format 1, of 0.1.0, and format 2, of 0.2.0."""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proxjax._internal import hosts
from proxjax._internal.functions import TRACED, Function
from proxjax.training.archive import Arrays
from proxjax.training.failures import GAVE_UP
from proxjax.trajectory.scan import Job

FORMAT_1_NAMES = {
    r"^probe/0/": "probe/state/",
    r"^probe/1/": "probe/history/",
    r"/_arrays/(\d+)/state/": r"/layers/\1/",
    r"/_arrays/": "/layers/",
    r"/_optimizer_state\b": "/optimizer",
    r"/_key$": "/seed",
    r"/_mass$": "/mass",
    r"/_anchor/": "/anchor/",
}
STEP_CHANGED = (
    "it was made by `step` of release 0.1.0, whose weights were wrong. To go on from its state, "
    "take `state, _ = proxjax.load(path)`, and train that with another checkpoint"
)
NO_PROGRAM: dict[str, Any] = {"versions": None, "numbers": [], "arrays": []}
OLD_GAVE_UP = re.compile(r"the proximal solver did not converge in (\d+) iterations")


def upgrade(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays as they are written today, but for format 1's marks of a run."""
    if header["format"] <= 2:  # which kept only a failure's message
        header["failures"] = [
            (lane, GAVE_UP if OLD_GAVE_UP.match(message) else "", message)
            for lane, message in header["failures"]
        ]
    if header["format"] == 2:
        header["run"] |= NO_PROGRAM
    return header, _renamed(arrays) if header["format"] == 1 else arrays


def _renamed(old: Arrays) -> Arrays:
    arrays = {}
    for name, array in old.items():
        for pattern, replacement in FORMAT_1_NAMES.items():
            name = name if "/record/" in name else re.sub(pattern, replacement, name)
        # It kept bfloat16 without its name.
        arrays[name] = array.view(jnp.bfloat16) if array.dtype == np.dtype("V2") else array
        if name.startswith("state/") and name.endswith("/mass"):
            for flag in "resolved", "other_neuron":
                arrays[name.removesuffix("mass") + flag] = np.zeros(array.shape, bool)
    return arrays


def marks_of_format_1(header: dict[str, Any], present: dict[str, Any], job: Job) -> dict[str, Any]:
    """The marks of the present run, less those that the file's digests contradict."""
    digests, saved = header["digests"], present | NO_PROGRAM
    if digests["step_fn"] == _digest([np.bytes_(b"step")]):
        return {"obsolete": STEP_CHANGED}
    leaves = jax.tree.leaves(job.energy, lambda node: isinstance(node, Function))
    data = [leaf for leaf in leaves if isinstance(leaf, (*TRACED, int))]
    for name, values in ("data", data), ("step_fn", [np.bytes_(saved["step_fn"].encode())]):
        if digests[name] != _digest(values):
            saved[name] = None
    # Only a hash of its max_iters was kept, so try the likely ones.
    for limit in map(float, [saved["max_iters"], *OLD_GAVE_UP.findall(str(header)), 1000]):
        if digests["solver"] == _digest(jax.tree.leaves([job.solver and job.solver.tol, limit])):
            return saved | {"max_iters": limit}
    return saved | {"max_iters": np.inf}


def _digest(leaves: list[Any]) -> str:
    parts = (f"{a.dtype}{a.shape}".encode() + a.tobytes() for a in map(hosts.to_host, leaves))
    return hashlib.sha256(b"".join(parts)).hexdigest()
