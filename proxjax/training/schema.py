"""The names under which a checkpoint holds a state and a history, and `load`.

The names are written out here, so that renaming a field cannot change the format.
"""

import os
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from proxjax.domains import Box, Domain, Sphere
from proxjax.state import Anchor, Extra, State
from proxjax.training import archive, migrations
from proxjax.training.archive import Arrays, CheckpointError
from proxjax.trajectory.history import History
from proxjax.trajectory.windows import Windows

FORMAT = 5


def layout(node: Any) -> Any:
    """A state or a history as nested dicts, whose paths are the file's names."""
    if isinstance(node, History):
        return {
            "step": node.step,
            "risk": node.risk,
            "iterations": node.iterations,
            "converged": node.converged,
            "skipped": node.skipped,
            "record": node.record,
            "extra": node.extra,
        }
    if isinstance(node, State):
        box: Any = node.domain
        walls = box.has_edges and {"low": box.low, "high": box.high, "periodic": box.periodic}
        return {
            "particles": node.particles,
            "weights": node.weights,
            "step": node.step,
            "mass": node.mass,
            "free_mass": node.free_mass,
            "seed": node.seed,
            "extra": node.extra.entries,
            "domain": walls or jax.tree.leaves(node.domain),
            "mobility": node.mobility,
            "optimizer": node.optimizer_state,
            "optimizer_arrays": jax.tree.leaves(node.optimizer),
            "resolved": node.resolved,
            "anchor": {"particles": node.anchor.particles, "gap": node.anchor.gap},
            "pending_kick": node.pending_kick,
            "other_neuron": node.other_neuron,
        }
    return node.checkpoint_layout(layout) if hasattr(node, "checkpoint_layout") else node


def named(prefix: str, tree: PyTree) -> Arrays:
    """The leaves, by their names in the file."""
    return {
        f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}".rstrip("/"): leaf
        for path, leaf in jax.tree.leaves_with_path(layout(tree))
    }


def restore(arrays: Arrays, prefix: str, like: PyTree) -> PyTree:
    structure: Any = jax.tree.structure(like)
    places = named(prefix, structure.unflatten(range(structure.num_leaves)))
    if odd := places.keys() ^ {name for name in arrays if name.startswith(f"{prefix}/")}:
        raise CheckpointError(f"the saved {prefix} has another structure, at {min(odd)}")
    return structure.unflatten(arrays[name] for name in sorted(places, key=places.__getitem__))


def domain_name(state: Any) -> str | None:
    """Its class, and then the numbers of any columns that it is confined to: "Sphere 1 2"."""
    if not isinstance(state, State):
        return None
    columns = getattr(state.domain, "columns", None) or ()
    return " ".join([type(state.domain).__name__, *map(str, columns)])


def windows_in(header: dict[str, Any]) -> Windows:
    return Windows(header["every"], tuple(header.get("at", ())))


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays, under today's names."""
    header, arrays = archive.read(path)
    if header["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {header['format']}, not {FORMAT}; upgrade proxjax"
        )
    return migrations.upgrade(header, arrays)


def load(path: str | os.PathLike, like: Any = None) -> tuple[Any, History]:
    """The state and history that `train` saved. A record comes back as arrays by name.

    Args:
        like: a state of the same kind, needed for an optimiser or a deep network.
    """
    header, arrays = read(Path(path).expanduser())

    def by_name(prefix: str) -> Any:
        inner = [
            name.removeprefix(f"{prefix}/") for name in arrays if name.startswith(f"{prefix}/")
        ]
        return 0 if prefix in arrays else dict.fromkeys(inner, 0) or None

    if like is None:
        like = _plain_state(header.get("domain") or "Domain", "state/mobility" in arrays)
    if isinstance(like, State):
        names = {name.partition("/")[0] for name in by_name("state/extra") or ()}
        found = {name: by_name(f"state/extra/{name}") for name in names}
        like = like.replace(extra=found | like.extra.entries)
    history: Any = History(*[0] * 5, by_name("history/record"), by_name("history/extra"))  # type: ignore
    try:
        state = restore(arrays, "state", like)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}; pass the run's first state as `like`") from None
    return jax.device_put(state), windows_in(header).shown(restore(arrays, "history", history))


def _plain_state(domain: str, has_mobility: bool) -> State:
    any_leaf: Any = 0
    kind, *columns = domain.split()
    domains = {"Box": Box(0, 1), "Sphere": Sphere(list(map(int, columns)) or None)}
    return State(
        **dict.fromkeys(["particles", "weights", "step", "mass", "seed"], any_leaf),
        **dict.fromkeys(["free_mass", "resolved", "pending_kick", "other_neuron"], any_leaf),
        extra=Extra({}),
        domain=domains.get(kind, Domain()),
        mobility=any_leaf if has_mobility else None,
        optimizer=None,
        optimizer_state=None,
        anchor=Anchor(any_leaf, any_leaf),
    )
