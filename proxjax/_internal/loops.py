"""One loop, in windows of steps, written for each use: a CPU, an accelerator and a derivative.

`step(carry)` gives the next carry, and `close(carry)` ends a window, as (carry, entry).
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from proxjax._internal.derivatives import differentiated_as
from proxjax._internal.meshes import zeros
from proxjax._internal.program import Program
from proxjax._internal.xla import by_backend, hidden, select

FLAT_SCAN = 128  # a longer scan is nested, so that its gradient stores about 2√length states


def windows(step: Program, close: Program, carry: Any, count: int, every: int) -> tuple[Any, Any]:
    """`count` steps, and an entry for each `every` and for a remainder, on any backend."""
    entries = math.ceil(count / every)
    series = [(count // every, every)] + [(1, count % every)] * (count % every > 0)

    def lowered(step: Program, close: Program, carry: Any) -> tuple[Any, Any]:
        lengths = (jnp.int32(count), jnp.int32(every))
        return by_backend(
            cpu=lambda: counted_windows(step, close, carry, *lengths, entries),
            accelerator=lambda: _fixed_windows(step, close, carry, series),
        )

    def reversible(step: Program, close: Program, carry: Any) -> tuple[Any, Any]:
        return _rematerialised_windows(step, close, carry, count, every)

    if count == 0:
        return carry, _blank(close, 0)
    if step.holds_refs() or close.holds_refs():  # JAX transforms those only in plain scans
        return _fixed_windows(step, close, carry, series)
    return differentiated_as(reversible, lowered, same_value=True)(step, close, carry)


def uneven_windows(step: Program, close: Program, carry: Any, lengths: np.ndarray) -> Any:
    """A window of each length. On an accelerator, each of their steps waits for the host."""

    def lowered(step: Program, close: Program, carry: Any) -> tuple[Any, Any]:
        def window(carry: Any, due: Array) -> tuple[Any, Any]:
            return close(lax.fori_loop(0, due, lambda _, carry: step(carry), carry))

        return lax.scan(window, carry, hidden(jnp.asarray(lengths, jnp.int32)))

    def reversible(step: Program, close: Program, carry: Any) -> tuple[Any, Any]:
        # A derivative needs loops of one length. So long windows are cut into stretches of the
        # mean length, and the last stretch of each closes it.
        most = math.ceil(lengths.mean())
        dues = [min(most, length - k) for length in lengths for k in range(0, length, most)]
        lasts = np.cumsum(-(-lengths // most)) - 1
        closing = np.isin(range(len(dues)), lasts)

        def stretch(carry: Any, index: Array) -> tuple[Any, Any]:
            due = jnp.where(index < len(dues), jnp.asarray(dues, jnp.int32)[index], 0)
            carry = _some_steps(step, carry, due, most)
            closed, entry = close(carry)
            return select(jnp.asarray(closing)[index], closed, carry), entry

        carry, entries = _nested_scan(stretch, carry, len(dues))
        return carry, jax.tree.map(lambda column: column[lasts], entries)

    if step.holds_refs() or close.holds_refs():
        return _fixed_windows(step, close, carry, [(1, int(length)) for length in lengths])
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


def _fixed_windows(step: Program, close: Program, carry: Any, series: list[tuple[int, int]]) -> Any:
    """With known lengths and no branch, so that an accelerator never waits for the host.

    Each item of `series` is a number of windows and their length, and compiles the step again.
    """

    def stretch(carry: Any, entries: int, length: int) -> tuple[Any, Any]:
        def window(carry: Any, _: None) -> tuple[Any, Any]:
            return close(
                lax.scan(lambda c, _: (hidden(step(hidden(c))), None), carry, length=length)[0]
            )

        return lax.scan(window, carry, length=entries)

    histories = []
    for entries, length in series:
        carry, history = stretch(carry, entries, length)
        histories.append(history)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *histories)


def _rematerialised_windows(
    step: Program, close: Program, carry: Any, count: int, every: int
) -> Any:
    def window(carry: Any, index: Array) -> tuple[Any, Any]:
        return close(_some_steps(step, carry, jnp.minimum(every, count - index * every), every))

    return _nested_scan(window, carry, math.ceil(count / every))


def _some_steps(step: Program, carry: Any, due: Array, most: int) -> Any:
    def next_step(carry: Any, k: Array) -> tuple[Any, None]:
        return lax.cond(k < due, lambda carry: step(carry), lambda same: same, carry), None

    return _nested_scan(next_step, carry, most)[0]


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
