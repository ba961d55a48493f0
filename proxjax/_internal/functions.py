"""Hold any function in a pytree: its arrays are leaves, and the rest of it is static."""

from typing import Any

import jax
import numpy as np

ARRAYS = (jax.Array, np.ndarray, np.generic)
TRACED = (*ARRAYS, float)  # what is not static in the arguments of a compiled function


class Static:
    """A value as pytree metadata. One that has no hash, as it holds arrays, equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or type(self.value) is not type(other.value):
            return False
        if self.value is other.value:
            return True
        try:
            return hash(self.value) == hash(other.value) and bool(self.value == other.value)
        except (TypeError, ValueError):
            return False

    def __repr__(self) -> str:
        return repr(self.value)


def partition(tree: Any, traced: tuple[type, ...] = ARRAYS) -> tuple[list[Any], tuple]:
    """The leaves of these types, and a hashable skeleton that holds the rest."""
    leaves, structure = jax.tree.flatten(tree)
    rest = tuple([None if isinstance(leaf, traced) else Static(leaf) for leaf in leaves])
    arrays = [leaf for leaf, static in zip(leaves, rest, strict=True) if static is None]
    return arrays, (structure, rest)


def combine(arrays: Any, skeleton: tuple) -> Any:
    (structure, rest), remaining = skeleton, iter(arrays)
    return structure.unflatten([next(remaining) if s is None else s.value for s in rest])


@jax.tree_util.register_pytree_node_class
class Function:
    """A closure, a module or an optimiser, as a pytree whose leaves are all arrays."""

    def __init__(self, arrays: Any, skeleton: tuple) -> None:
        self.arrays, self.skeleton = arrays, skeleton

    @classmethod
    def of(cls, value: Any) -> "Function":
        return cls(*partition(value))

    @property
    def value(self) -> Any:
        return combine(self.arrays, self.skeleton)

    def __repr__(self) -> str:
        return repr(self.value)

    def tree_flatten(self) -> tuple[Any, tuple]:
        return self.arrays, self.skeleton

    @classmethod
    def tree_unflatten(cls, skeleton: tuple, arrays: Any) -> "Function":
        return cls(arrays, skeleton)


def find(kind: type, tree: Any) -> list[Any]:
    """The nodes of this type in a pytree, and in those that its functions are."""
    found = []
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind | Function)):
        if isinstance(node, kind):
            found.append(node)
        elif isinstance(node, Function):
            found += find(kind, node.value)
    return found


def hold(name: str, function: Any, arguments: str) -> Function:
    """`Function.of`, for an argument that must be callable."""
    if not callable(function):
        raise TypeError(f"{name} must be a function of {arguments}, got {function!r}")
    return Function.of(function)
