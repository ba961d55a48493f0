"""What a Python function can read: its closure, its globals, and the attributes of those."""

import dis
import enum
import functools
import inspect
import types
from collections.abc import Hashable, Iterable, Sized
from typing import Any

import jax
import numpy as np

# Their code reads no state that a user changes, so only their closures are followed.
LIBRARIES = frozenset(
    {"abc", "_abc", "builtins", "chex", "collections", "_collections", "dataclasses", "equinox"}
    | {"functools", "itertools", "jax", "jaxlib", "jaxtyping", "math", "numpy", "operator"}
    | {"_operator", "optax", "proxjax", "scipy", "types", "typing"}
)
DYNAMIC_NAMES = frozenset({"__import__", "eval", "exec", "globals", "input", "open"})
GENERATED_METHODS = frozenset(
    {"__delattr__", "__eq__", "__hash__", "__replace__", "__repr__", "__setattr__"}
    | {"__annotate__", "__annotate_func__"}
)
MAX_OBJECTS = 2000
MAX_ARRAY_BYTES = 2**18  # a larger NumPy array takes too long to compare at every call
SCALARS = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, enum.Enum)
UNKNOWN = object()  # stands for state that cannot be followed


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Every object that the roots can read, in a fixed order. It may include UNKNOWN."""
    found, seen = list(roots), set()
    for value in found:  # which grows
        if len(found) > MAX_OBJECTS:
            return [*found, UNKNOWN]
        if not isinstance(value, SCALARS) and id(value) not in seen:
            seen.add(id(value))
            found.extend(_children(value))
    return found


def snapshot(found: list[Any]) -> Hashable | None:
    """Equal for two results of `reachable` only if nothing has changed. None if it cannot tell.

    It holds identities, so `found` must be kept alive beside it.
    """
    marks: list[Any] = []
    places: dict[int, int] = {}
    for place, value in enumerate(found):
        if isinstance(value, SCALARS):
            marks.append((type(value), value))
        elif isinstance(value, np.ndarray):
            if value.nbytes > MAX_ARRAY_BYTES or value.dtype == object:
                return None
            marks.append((value.shape, value.dtype, value.tobytes()))
        elif value is UNKNOWN or isinstance(value, jax.core.Tracer):
            return None
        elif isinstance(value, tuple | list | dict | set | jax.tree_util.PyTreeDef):
            # Known by their contents, which follow their first mention.
            size = len(value) if isinstance(value, Sized) else None
            marks.append((places.setdefault(id(value), place), size))
        else:
            marks.append(id(value))
    return tuple(marks)


def in_library(value: Any) -> bool:
    """Whether a function, class or module belongs to one of LIBRARIES."""
    if isinstance(value, types.FunctionType):  # `functools.wraps` would forge its __module__
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(name).partition(".")[0] in LIBRARIES


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return _read_by(value)
    if isinstance(value, type):
        return () if in_library(value) else _class_attributes(value)
    if isinstance(value, types.ModuleType):
        return () if in_library(value) else (UNKNOWN,)
    if value is UNKNOWN or isinstance(value, jax.Array | np.ndarray):
        return ()
    if isinstance(value, jax.stages.Wrapped):  # jitted: JAX has fixed what it reads
        return ()
    if isinstance(value, jax.tree_util.PyTreeDef):
        node = value.node_data()
        return (*node, *value.children()) if node else ()
    if isinstance(value, tuple | list | set | frozenset):
        return (type(value), *value, *getattr(value, "__dict__", {}).values())
    if isinstance(value, dict):
        return (type(value), *value, *value.values(), *getattr(value, "__dict__", {}).values())
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords, *value.keywords.values())
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinFunctionType):
        return (value.__self__,)
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, np.ufunc | jax.numpy.ufunc | jax.ShapeDtypeStruct | inspect.Signature):
        return ()
    if hasattr(value, "__dict__"):
        return (type(value), *_attributes(value))
    return (UNKNOWN,)


def _attributes(value: Any) -> list[Any]:
    """Less the names, annotations and so on that `functools.wraps` copies."""
    return [item for name, item in vars(value).items() if not name.startswith("__")]


def _read_by(function: types.FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            values.append(None)
    if not in_library(function):
        names, constants = _read_by_code(function.__code__)
        values += [function.__globals__.get(name) for name in names]
        values += [*constants, *_attributes(function)]
    return values


@functools.lru_cache(maxsize=1024)
def _read_by_code(code: types.CodeType) -> tuple[list[str], list[Any]]:
    """The globals that it and its inner functions load, and the numbers written in them."""
    names, constants = [], []
    for instruction in dis.get_instructions(code):
        kind, value = instruction.opname, instruction.argval
        if kind == "IMPORT_NAME" or (kind == "LOAD_GLOBAL" and value in DYNAMIC_NAMES):
            constants.append(UNKNOWN)
        elif kind == "LOAD_GLOBAL":
            names.append(value)
        elif isinstance(value, types.CodeType):
            inner = _read_by_code(value)
            names, constants = names + inner[0], constants + inner[1]
        elif kind in ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"):
            constants.append(value)
    return names, constants


def _class_attributes(cls: type) -> list[Any]:
    heap_type = cls.__flags__ & (1 << 9)
    if vars(cls).get("__slots__") or not heap_type:
        return [UNKNOWN]  # its instances hold more than their __dict__
    fields = getattr(cls, "_fields", ())
    return [*cls.__bases__] + [
        value
        for name, value in vars(cls).items()
        if name not in (*GENERATED_METHODS, *fields, "_abc_impl")
        and (isinstance(value, types.FunctionType) or not name.startswith("__"))
    ]
