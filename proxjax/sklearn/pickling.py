"""Pickle JAX's functions and optax's transformations, which plain pickle cannot."""

import pickle
import pkgutil
from typing import Any

import cloudpickle
import jax


class Stored:
    """Stands for a value in a pickle, and comes back as the value itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # By name where there is one, since code does not carry over to another Python.
        for module in jax.nn, jax.numpy:
            for name, candidate in vars(module).items():
                if candidate is self.value:
                    return pkgutil.resolve_name, (f"{module.__name__}:{name}",)
        return pickle.loads, (cloudpickle.dumps(self.value),)


def storable(state: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """The state with those entries wrapped. Two that were one object stay so."""
    values = {name: state[name] for name in names if not isinstance(state.get(name), str | None)}
    wrapped = {id(value): Stored(value) for value in values.values()}
    return state | {name: wrapped[id(value)] for name, value in values.items()}
