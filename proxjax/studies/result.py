"""What a study returns, and how runs of different sizes are held together."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proxjax.trajectory.history import History

if TYPE_CHECKING:
    import pandas as pd


class Study(NamedTuple):
    """Each array of `state` and `history` starts with the `axes`, which map names to values.

    Where the runs' states differ in size, `state` is a NumPy array of objects with one for each
    run, and so is a record. `select` stacks them again once one size is left.
    """

    axes: dict[str, np.ndarray]
    state: Any
    history: History

    def select(self, **values: float) -> "Study":
        """The runs with these values, without those axes."""
        places: dict[str, Any] = dict.fromkeys(self.axes, slice(None))
        for name, value in values.items():
            axis = self.axes.get(name, np.zeros(0))
            distances = np.abs(np.where(axis == value, 0, axis) - np.where(axis == value, 0, value))
            if not np.isclose(axis, value, rtol=1e-6, atol=0).any():
                known = {name: axis.tolist() for name, axis in self.axes.items()}
                raise ValueError(f"{name}={value} is on none of the axes, {known}")
            places[name] = distances.argmin()
        index = tuple(places.values())
        kept = {name: axis for name, axis in self.axes.items() if name not in values}
        parts = [jax.tree.map(lambda a: a[index], part) for part in (self.state, *self.history)]
        return assembled(kept, parts)

    def to_frame(self) -> "pd.DataFrame":
        """A tidy table, with a row for each entry of each run's history.

        Its columns are the axes, the history's fields, and the entries of `record` and `extra`.
        An entry that is more than one number is held as an array in each row.
        """
        import pandas as pd  # slow to import

        tables = []
        # A run that failed stays at its last step, but its rows should line up with the others'.
        steps = self.history.step
        due = steps.reshape(-1, steps.shape[-1]).max(axis=0)
        aligned: Any = np.where(self.history.converged, steps, due)
        history = self.history._replace(step=aligned)
        parts = [cells(part, steps.shape[:-1]) for part in history]
        for index in np.ndindex(parts[0].shape):
            run = History(*(part[index] for part in parts))
            axes = zip(self.axes.items(), index, strict=True)
            table = {name: np.full(len(run.step), axis[i]) for (name, axis), i in axes}
            for field, part in run._asdict().items():
                for path, leaf in jax.tree.leaves_with_path(part):
                    name = jax.tree_util.keystr(path, simple=True, separator="/") or field
                    if name in table or name[0].isdigit():
                        name = f"{field}/{name}"
                    table[name] = leaf if leaf.ndim == 1 else _objects(list(leaf))
            tables.append(table)
        return pd.DataFrame({name: np.concatenate([t[name] for t in tables]) for name in tables[0]})


Study.__module__ = "proxjax.studies"


def cells(part: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A pytree whose arrays start with this shape, as an array of objects with one for each run."""
    if _is_ragged(part):
        return part
    leaves, structure = jax.tree.flatten(part)
    leaves = jax.device_get(leaves)
    runs = [
        jax.tree.unflatten(structure, [a[index] for a in leaves]) for index in np.ndindex(shape)
    ]
    return _objects(runs).reshape(shape)


def assembled(axes: dict[str, np.ndarray], parts: list[Any]) -> Study:
    """From the state and the history's fields, each of which is stacked if it can be."""
    state, *fields = map(_stacked, parts)
    return Study(axes, state if _is_ragged(state) else _on_device(state), History(*fields))


def _stacked(part: Any) -> Any:
    if not _is_ragged(part):
        return part
    forms = [(jax.tree.structure(run), _shapes(run)) for run in part.flat]
    if any(form != forms[0] for form in forms):
        return part
    return jax.tree.map(functools.partial(_stack, part.shape), *part.flat)


def _stack(shape: tuple[int, ...], *leaves: Any) -> Any:
    xp: Any = jnp if isinstance(leaves[0], jax.Array) else np  # NumPy cannot hold a key
    return xp.stack(leaves).reshape(*shape, *leaves[0].shape)


def _on_device(state: Any) -> Any:
    return jax.tree.map(jnp.asarray, state)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _is_ragged(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == object


def _objects(items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
