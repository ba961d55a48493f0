"""Work through a long table in blocks of rows, so that memory stays bounded."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from proxjax._internal.meshes import mesh_of, zeros
from proxjax._internal.program import largest_array, trace
from proxjax._internal.xla import on_cpu

T = TypeVar("T")

CACHE_ENTRIES = 2**21  # a block's largest array stays in a CPU's cache
MEMORY_ENTRIES = 2**24  # ...and within this anywhere
EFFICIENT_ROWS = 256  # thinner blocks starve the matrix products


def length(rows: PyTree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def block_rows(rows: int, width: int) -> int:
    """Rows in a block, when each row needs `width` numbers of scratch."""
    most = max(MEMORY_ENTRIES // width, 1)
    if on_cpu():
        most = min(most, max(CACHE_ENTRIES // width, EFFICIENT_ROWS))
    return math.ceil(rows / math.ceil(rows / most))


def row_width(function: Callable[[PyTree], Any], rows: PyTree) -> int:
    """About how many numbers a function of many rows holds at once for each."""
    many = 2**16  # so many that arrays which do not grow with the rows round to nothing
    block = jax.tree.map(lambda a: jax.ShapeDtypeStruct((many, *a.shape[1:]), a.dtype), rows)
    return max(largest_array(trace(function, block)) // many, 1)


def sum_rows(
    function: Callable[[Any, Array], T],
    rows: PyTree,
    weights: Float[Array, " rows"],
    width: int,
    log: bool = False,
) -> T:
    """Add up `function(block, weights)`, to which a row of weight 0 must add nothing.

    With `log`, the terms and the result are logarithms.
    """
    add, zero = (jnp.logaddexp, -jnp.inf) if log else (jnp.add, 0)

    def shard(rows: PyTree, weights: Array) -> T:
        size = block_rows(len(weights), width)
        if size == len(weights):
            return function(rows, weights)

        def one_block(first: Array) -> T:
            (block, own), start = _block((rows, weights), first, size)
            return function(block, jnp.where(start + jnp.arange(size) >= first, own, 0))

        firsts = jnp.arange(0, len(weights), size)
        program = trace(one_block, firsts[0])  # once, for the shapes and for the loop
        term = jax.checkpoint(program.__call__)
        start = jax.tree.map(lambda a: zeros(a) + zero, program.outputs)
        return lax.scan(lambda sums, i: (jax.tree.map(add, sums, term(i)), None), start, firsts)[0]

    total = jax.nn.logsumexp if log else jnp.sum
    return _by_shard(shard, (rows, weights), lambda parts: total(parts, axis=0))


def map_rows(function: Callable[[Any], Array], rows: PyTree, width: int) -> Array:
    """Concatenate `function(block)`, which gives one result a row."""
    return _map(function, rows, lambda total: block_rows(total, width))


def map_blocks(function: Callable[[Any], Array], rows: PyTree, most: int) -> Array:
    """`map_rows`, in blocks of this many rows."""
    return _map(function, rows, lambda total: min(total, most))


def _map(function: Callable[[Any], Array], rows: PyTree, size_for: Callable[[int], int]) -> Array:
    def shard(rows: PyTree) -> Array:
        total = length(rows)
        size = size_for(total)
        if size == total:
            return function(rows)

        program = trace(function, _block(rows, jnp.int32(0), size)[0])

        def fill(results: Array, first: Array) -> tuple[Array, None]:
            block, start = _block(rows, first, size)
            part = jax.checkpoint(program.__call__)(block)
            return lax.dynamic_update_slice_in_dim(results, part, start, 0), None

        blank = zeros(program.outputs, (total, *program.outputs.shape[1:]))
        return lax.scan(fill, blank, jnp.arange(0, total, size, jnp.int32))[0]

    return _by_shard(shard, (rows,), _flatten)


def _block(rows: PyTree, first: Array, size: int) -> tuple[PyTree, Array]:
    # The last block overlaps the one before, which spares a padded copy of the table.
    start = jnp.minimum(first, length(rows) - size)
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size), rows), start


def _flatten(parts: Array) -> Array:
    return parts.reshape(-1, *parts.shape[2:])


def _by_shard(function: Callable[..., T], args: tuple, join: Callable[[Array], Array]) -> T:
    """Give each device its own loop: a slice across a sharded axis would gather the table."""
    mesh = mesh_of(args)
    devices = 1 if mesh is None else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    shards = math.gcd(devices, length(args))
    if shards == 1:
        return function(*args)
    split = jax.tree.map(lambda a: a.reshape(shards, -1, *a.shape[1:]), args)
    return jax.tree.map(join, jax.vmap(function)(*split))
