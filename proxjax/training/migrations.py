"""Read the checkpoints of earlier releases: formats 1, 2 and 3, of 0.1.0, 0.2.0 and 0.3.0."""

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
from proxjax.trajectory.scan import Dynamics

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
GO_ON = (
    "To go on from its state, take `state, _ = proxjax.load(path)`, and train that with another "
    "checkpoint"
)
STEP_CHANGED = f"it was made by `step` of release 0.1.0, whose weights were wrong. {GO_ON}"
# By the name of the step, what is known of a run from before release 0.4.0.
BEFORE_FORMAT_4 = {
    "birth_death_step": {
        "obsolete": "it was made by the old `birth_death_step`, which is now two steps: that one "
        f"samples, and `conic_step` trains networks. {GO_ON}"
    },
    "step": {"caveat": f"; or its weights moved, by a rule that release 0.4.0 changed. {GO_ON}"},
}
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
    if header["format"] in (2, 3):
        header["run"] |= BEFORE_FORMAT_4.get(header["run"]["step_fn"], {})
    arrays = _renamed(arrays) if header["format"] == 1 else arrays
    return header, _with_new_fields(arrays) if header["format"] <= 3 else arrays


def _with_new_fields(old: Arrays) -> Arrays:
    """Each cloud's mass was fixed. A kinetic run owed a kick of unknown length, marked as -1."""
    arrays = dict(old)
    for name, mass in old.items():
        if found := re.fullmatch(r"((state|start)/(?:layers/\d+/)?)mass", name):
            cloud, part = found.groups()
            arrays[f"{cloud}free_mass"] = np.zeros(mass.shape, bool)
            if part == "state":
                kinetic = f"{cloud}extra/velocity" in old
                arrays[f"{cloud}pending_kick"] = np.full_like(mass, -kinetic)
    return arrays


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


def marks_of_format_1(
    header: dict[str, Any], present: dict[str, Any], dynamics: Dynamics
) -> dict[str, Any]:
    """The marks of the present run, less those that the file's digests contradict."""
    digests, saved = header["digests"], present | NO_PROGRAM
    if digests["step_fn"] == _digest([np.bytes_(b"step")]):
        return {"obsolete": STEP_CHANGED}
    leaves = jax.tree.leaves(dynamics.energy, lambda node: isinstance(node, Function))
    data = [leaf for leaf in leaves if isinstance(leaf, (*TRACED, int))]
    for name, values in ("data", data), ("step_fn", [np.bytes_(saved["step_fn"].encode())]):
        if digests[name] != _digest(values):
            saved[name] = None
    # Only a hash of its max_iters was kept, so try the likely ones.
    for limit in map(float, [saved["max_iters"], *OLD_GAVE_UP.findall(str(header)), 1000]):
        if digests["solver"] == _digest(
            jax.tree.leaves([dynamics.solver and dynamics.solver.tol, limit])
        ):
            return saved | {"max_iters": limit}
    return saved | {"max_iters": np.inf}


def _digest(leaves: list[Any]) -> str:
    parts = (f"{a.dtype}{a.shape}".encode() + a.tobytes() for a in map(hosts.to_host, leaves))
    return hashlib.sha256(b"".join(parts)).hexdigest()
