"""One loop, in windows of steps, written for each use: a CPU, an accelerator and a derivative.

`step(carry)` gives the next carry, and `close(carry)` ends a window, as (carry, entry).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from proxjax._internal.derivatives import differentiated_as
from proxjax._internal.meshes import zeros
from proxjax._internal.program import Program
from proxjax._internal.xla import by_backend, hidden

FLAT_SCAN = 128  # a longer scan is nested, so that its gradient stores about 2√length states


def windows(step: Program, close: Program, carry: Any, count: int, every: int) -> tuple[Any, Any]:
    """`count` steps, and an entry for each `every` and for a remainder, on any backend."""
    entries = math.ceil(count / every)

    def lowered(step: Program, close: Program, carry: Any) -> tuple[Any, Any]:
        lengths = (jnp.int32(count), jnp.int32(every))
        return by_backend(
            cpu=lambda: counted_windows(step, close, carry, *lengths, entries),
            accelerator=lambda: _fixed_windows(step, close, carry, count, every),
        )

    def reversible(step: Program, close: Program, carry: Any) -> tuple[Any, Any]:
        return _rematerialised_windows(step, close, carry, count, every)

    if count == 0:
        return carry, _blank(close, 0)
    if step.holds_refs() or close.holds_refs():  # JAX transforms those only in plain scans
        return _fixed_windows(step, close, carry, count, every)
    return differentiated_as(reversible, lowered, same_value=True)(step, close, carry)


def counted_windows(
    step: Program, close: Program, carry: Any, count: Array, every: Array, room: int
) -> tuple[Any, Any]:
    """With traced lengths, so that one compilation serves for all. Entries past the end are 0."""
    # XLA must not see them, or it would fuse a lone step with its surroundings and round
    # differently: a run in pieces would no longer equal the whole.
    count, every = hidden((count, every))

    def window(index: Array, so_far: tuple[Any, Any]) -> tuple[Any, Any]:
        due = jnp.minimum(every, count - index * every)
        carry, entry = close(lax.fori_loop(0, due, lambda _, carry: step(carry), so_far[0]))

        def write(column: Array, value: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                column, value, index, 0, allow_negative_indices=False
            )

        return carry, jax.tree.map(write, so_far[1], entry)

    return lax.fori_loop(0, (count - 1) // every + 1, window, (carry, _blank(close, room)))


def _fixed_windows(step: Program, close: Program, carry: Any, count: int, every: int) -> Any:
    """With known lengths and no branch, so that an accelerator never waits for the host."""

    def stretch(carry: Any, entries: int, length: int) -> tuple[Any, Any]:
        def window(carry: Any, _: None) -> tuple[Any, Any]:
            return close(
                lax.scan(lambda c, _: (hidden(step(hidden(c))), None), carry, length=length)[0]
            )

        return lax.scan(window, carry, length=entries)

    carry, whole = stretch(carry, count // every, every)
    if count % every == 0:
        return carry, whole
    carry, rest = stretch(carry, 1, count % every)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), whole, rest)


def _rematerialised_windows(
    step: Program, close: Program, carry: Any, count: int, every: int
) -> Any:
    def window(carry: Any, index: Array) -> tuple[Any, Any]:
        due = jnp.minimum(every, count - index * every)

        def next_step(carry: Any, k: Array) -> tuple[Any, None]:
            return lax.cond(k < due, lambda carry: step(carry), lambda same: same, carry), None

        return close(_nested_scan(next_step, carry, every)[0])

    return _nested_scan(window, carry, math.ceil(count / every))


def _nested_scan(body: Callable[[Any, Array], Any], carry: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan` over range(length), rematerialised. `body` must ignore indices past the end."""
    body = jax.checkpoint(body, prevent_cse=False)
    if length <= FLAT_SCAN:
        return lax.scan(body, carry, jnp.arange(length, dtype=jnp.int32))
    inner = math.isqrt(length)

    def stretch(carry: Any, first: Array) -> tuple[Any, Any]:
        return lax.scan(body, carry, first + jnp.arange(inner, dtype=jnp.int32))

    firsts = jnp.arange(0, length, inner, dtype=jnp.int32)
    carry, outputs = lax.scan(jax.checkpoint(stretch, prevent_cse=False), carry, firsts)
    return carry, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:length], outputs)


def _blank(close: Program, room: int) -> Any:
    return jax.tree.map(lambda a: zeros(a, (room, *a.shape)), close.outputs[1])
