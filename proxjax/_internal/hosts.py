"""Read arrays on the host, whatever their dtype, and wherever their shards lie."""

import hashlib
import math
from typing import Any

import jax
import numpy as np

HASHED_AT_ONCE = 2**18  # numbers


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_local(array: Any) -> bool:
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def to_host(array: Any) -> np.ndarray:
    """The whole array, even if other processes hold parts of it. A key gives its words."""
    array = jax.random.key_data(array) if is_key(array) else array
    return np.asarray(array if is_local(array) else _multihost().process_allgather(array, True))


def first_process(value: float) -> float:
    """Process 0's value, in every process. It also makes them wait for each other."""
    return float(_multihost().broadcast_one_to_all(np.float32(value)))


def digest(array: Any) -> str:
    """A hash of the contents that does not depend on their sharding, and moves no shard."""
    array = jax.random.key_data(array) if is_key(array) else array
    if isinstance(array, jax.Array):
        shards = [(s.index, s.data) for s in array.addressable_shards if s.replica_id == 0]
    else:
        array = np.asarray(array)
        shards = [((slice(None),) * array.ndim, array)]
    total: Any = np.zeros(1, np.uint64)
    for index, data in shards:
        total += _positional_sum(np.asarray(data), [part.start or 0 for part in index], array.shape)
    if not is_local(array):
        totals = np.array(_multihost().process_allgather(total.view(np.uint32)))
        total = totals.view(np.uint64).sum(axis=0)
    return hashlib.sha256(f"{array.dtype}{array.shape}{total[0]}".encode()).hexdigest()[:32]


def _positional_sum(block: np.ndarray, corner: list[int], shape: tuple[int, ...]) -> np.ndarray:
    """The sum, modulo 2**64, of a hash of each number together with its place in the whole."""
    total = np.zeros(1, np.uint64)
    if block.ndim == 0:
        block, corner, shape = block[None], [0], (1,)
    if block.dtype.kind == "c":
        return (
            total
            + _positional_sum(block.real, corner, shape) * np.uint64(3)
            + _positional_sum(block.imag, corner, shape)
        )
    rows = max(HASHED_AT_ONCE // max(math.prod(block.shape[1:]), 1), 1)
    for first in range(0, len(block), rows):
        part = np.ascontiguousarray(block[first : first + rows])
        starts = [corner[0] + first, *corner[1:]]
        axes = np.ix_(*(start + np.arange(n) for start, n in zip(starts, part.shape, strict=True)))
        places = np.ravel_multi_index(axes, shape).astype(np.uint64)
        total += _mix(_mix(places) ^ part.view(f"u{part.itemsize}")).sum()
    return total


def _mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, by Vigna."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _multihost() -> Any:
    from jax.experimental import multihost_utils  # slow to import, and rarely needed

    return multihost_utils
