"""Turn what users hold into arrays, and refuse bad values wherever they can be seen."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from proxjax._internal.hosts import is_key, is_local

MAX_ROUNDING = 0.01  # of a column's range, that a narrower dtype may lose
RAW_KEYS: dict[Any, str] = {(2,): "threefry2x32", (4,): "rbg"}  # generators, by their keys' shapes


def visible(value: Any) -> np.ndarray | None:
    """The value on the host, or None if it is traced or spread over several processes."""
    if isinstance(value, jax.core.Tracer) or not is_local(value):
        return None
    return np.asarray(value)


def require(name: str, value: Any, test: Callable[[np.ndarray], Any], wanted: str) -> None:
    """Raise unless every visible entry of `value` passes `test`."""
    seen = visible(value)
    if seen is None or (passed := np.asarray(test(seen))).all():
        return
    index = tuple(int(i) for i in np.argwhere(~passed)[0])
    where = f" at index {list(index)}" if index else ""
    raise ValueError(f"{name} must be {wanted}, got {seen[index]}{where}")


def finite(name: str, value: Any) -> None:
    require(name, value, np.isfinite, f"finite in {value.dtype}")


def positive(name: str, value: Any) -> None:
    require(name, value, lambda v: np.isfinite(v) & (v > 0), "positive and finite")


def non_negative(name: str, value: Any) -> None:
    require(name, value, lambda v: np.isfinite(v) & (v >= 0), "non-negative and finite")


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number that sets a shape or a loop's length. 1e4 will do."""
    try:
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        whole = operator.index(whole)
    except TypeError:
        raise ValueError(f"{name} must be a concrete whole number, got {value!r}") from None
    if not least <= whole < 2**31:
        raise ValueError(f"{name} must be at least {least} and under 2**31, got {value}")
    return whole


def numbers(name: str, value: Any) -> Any:
    """A NumPy or JAX array of real numbers, from an array, nested lists or a DataFrame."""
    if isinstance(value, jax.Array):
        array: Any = value
    elif isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        array = jnp.asarray(value)
    else:
        parts = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(part, np.ma.MaskedArray) and part.mask.any() for part in parts):
            raise ValueError(f"{name} has masked entries; drop those rows, or fill them in")
        try:
            array = np.asarray(value)
            if array.dtype == object and value is not None:  # a DataFrame of mixed types
                array = array.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise ValueError(
            f"{name} must hold real numbers, got dtype {array.dtype}; encode labels as numbers"
        )
    return array


def floats(name: str, value: Any) -> Any:
    """`numbers` in float32, or in float64 where JAX has it on and the input is not narrower."""
    array = numbers(name, value)
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    dtype = np.dtype(np.float32) if narrow else jax.dtypes.canonicalize_dtype(float)
    with np.errstate(over="ignore"):  # `finite` names what overflowed
        return array if array.dtype == dtype else array.astype(dtype)


def cloud(name: str, value: Any) -> Any:
    array = floats(name, value)
    if array.ndim != 2 or array.size == 0:
        raise ValueError(
            f"{name} must be a non-empty array of shape (particles, parameters), "
            f"got shape {array.shape}"
        )
    return array


def points(value: Any, columns: int) -> Any:
    """Finite points for a cloud of so many columns. With one column, a flat list will do."""
    array = floats("points", value)
    if array.ndim == 1 and columns == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != columns or not len(array):
        raise ValueError(f"points must have shape (M, {columns}), got {array.shape}")
    finite("points", array)
    return array


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = floats(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def weights(name: str, value: Any, length: int) -> Any:
    """Non-negative weights, not all zero."""
    array = shaped(name, value, (length,))
    non_negative(name, array)
    if (seen := visible(array)) is not None and not seen.any():
        raise ValueError(f"{name} must not all be zero")
    return array


def table(name: str, value: Any, keep_integers: bool = False) -> PyTree[Array]:
    """Finite arrays with the same number of rows.

    A list is an array; tuples and dicts are pytrees, whose integers may be indices and are kept.
    """
    leaves, tree = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, list))
    keep_integers = keep_integers or not jax.tree_util.treedef_is_leaf(tree)
    arrays = []
    for leaf in leaves:
        array = numbers(name, leaf)
        if array.ndim == 0 or array.size == 0:
            raise ValueError(f"{name} must be non-empty, rows first, got shape {array.shape}")
        if keep_integers and jnp.issubdtype(array.dtype, jnp.integer):
            require(name, array, lambda v: v == v.astype(np.int32), "within int32, or floats")
        else:
            given, array = array, floats(name, array)
            finite(name, array)
            if problem := lost_digits(name, given, array.dtype):
                raise ValueError(problem)
        arrays.append(array if isinstance(array, jax.Array) else jax.device_put(array.copy()))
    if len(lengths := {len(array) for array in arrays}) != 1:
        raise ValueError(f"{name} must hold arrays of one length, got {sorted(lengths)} rows")
    return jax.tree.unflatten(tree, arrays)


def lost_digits(name: str, array: Any, dtype: Any) -> str | None:
    """An error message, if rounding to `dtype` would blur the rows of some column together."""
    if array.dtype == dtype or array.dtype.itemsize < 4 or (seen := visible(array)) is None:
        return None
    columns = seen.reshape(len(seen), -1)
    low, high = columns.min(axis=0).astype(float), columns.max(axis=0).astype(float)
    span, size = high - low, np.maximum(-low, high)
    varies = span > 1e-13 * size  # by more than its own rounding
    for column in np.flatnonzero(varies & (np.finfo(dtype).eps * size > MAX_ROUNDING * span)):
        values = columns[:, column].astype(float)
        if np.abs(values.astype(dtype) - values).max() > MAX_ROUNDING * span[column]:
            return (
                f"{name} loses its digits in {np.dtype(dtype)}: column {column} lies near "
                f"{low[column]:.3g} and spans only {span[column]:.3g}; subtract its mean"
            )
    return None


def key(value: Any) -> PRNGKeyArray:
    """One typed key, from a key of either style."""
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    if dtype == jnp.uint32 and shape in RAW_KEYS:
        is_default = shape == jax.random.PRNGKey(0).shape
        return jax.random.wrap_key_data(value, impl=None if is_default else RAW_KEYS[shape])
    if shape != () or not is_key(value):
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), got {value!r}")
    return value


def cast(tree: PyTree, dtype: Any) -> PyTree:
    """The tree with its floating leaves in `dtype`."""
    return jax.tree.map(
        lambda a: jnp.asarray(a, dtype) if jnp.issubdtype(jnp.result_type(a), jnp.floating) else a,
        tree,
    )
