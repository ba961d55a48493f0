"""Between points and the nodes of a lattice, by B-splines: deposit, blur and interpolate."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from proxjax._internal import blocks
from proxjax._internal.meshes import vary
from proxjax._internal.xla import unfused


class Stencil(NamedTuple):
    """In each coordinate: the first of a point's S nodes, and its spline's value at them all."""

    first: Int[Array, "p N"]
    values: Float[Array, "p S N"]


def quadratic(positions: Float[Array, "p N"], side: int) -> Stencil:
    """For positions in units of the spacing, from the first node. Those outside are moved in."""
    first, f = _cell(positions - 0.5, side - 2)
    return Stencil(first, jnp.stack([(1 - f) ** 2 / 2, 0.5 + f * (1 - f), f * f / 2], axis=1))


def cubic(positions: Float[Array, "p N"], side: int) -> tuple[Stencil, Float[Array, "p S N"]]:
    """Likewise, and with the derivatives of the values."""
    first, f = _cell(positions - 1, side - 3)

    def both() -> Array:
        g = 1 - f
        values = g**3 / 6, 2 / 3 + f * f * (f / 2 - 1), 2 / 3 + g * g * (g / 2 - 1), f**3 / 6
        slopes = -g * g / 2, f * (1.5 * f - 2), g * (2 - 1.5 * g), f * f / 2
        return jnp.stack([*values, *slopes], axis=1)

    splines = unfused(both)
    return Stencil(first, splines[:, :4]), splines[:, 4:]


def deposit(stencil: Stencil, weights: Float[Array, " N"], side: int) -> Array:
    """The weights, shared out among the nodes."""
    axes = tuple(range(len(stencil.first)))
    shares = weights
    for values in stencil.values:
        shares = shares[..., None, :] * jnp.expand_dims(values, range(shares.ndim - 1))
    # A CPU scatters whole windows two to three times as fast as their entries.
    windows = lax.ScatterDimensionNumbers(axes, (), axes)
    blank, corners = vary((jnp.zeros((side,) * len(axes), shares.dtype), stencil.first.T), shares)
    return lax.scatter_add(blank, corners, shares, windows, mode="promise_in_bounds")


def deposit_all(positions: Float[Array, "p N"], weights: Float[Array, " N"], side: int) -> Array:
    """`deposit` by cubic splines, in bounded memory."""

    def block(rows: Array, weights: Array) -> Array:
        return deposit(cubic(rows.T, side)[0], weights, side)

    return blocks.sum_rows(block, positions.T, weights, width(len(positions)))


def width(columns: int) -> int:
    """About how many numbers a cubic spline needs for each point."""
    return 4**columns + 8 * columns


def around(stencil: Stencil, table: Array) -> Float[Array, "*S N"]:
    """The table's entries at each point's nodes."""
    columns, width, _ = stencil.values.shape
    corner = functools.reduce(lambda flat, first: flat * len(table) + first, stencil.first)
    shifts = np.ravel_multi_index(tuple(np.indices((width,) * columns)), table.shape)
    nodes = jnp.asarray(shifts.reshape(-1, 1), jnp.int32) + corner[None]
    entries = unfused(lambda: table.reshape(-1).at[nodes].get(mode="promise_in_bounds"))
    return entries.reshape(*shifts.shape, -1)


def interpolate(entries: Array, values: Array, slopes: Array | None = None) -> list[Array]:
    """The sum of the entries times their splines; then, with `slopes`, each derivative of it."""

    def along(part: Array, splines: Array) -> Array:
        spread = jnp.expand_dims(splines, range(1, part.ndim - 1))
        return functools.reduce(jnp.add, map(jnp.multiply, part, spread))

    parts = [entries]
    for k, splines in enumerate(values):
        derivative = [] if slopes is None else [along(parts[0], slopes[k])]
        parts = [along(part, splines) for part in parts] + derivative
    return parts


def blur(table: Array, taps: Array | np.ndarray, axis: int = 0) -> Array:
    """Convolved along an axis with symmetric taps, as if it were 0 beyond its ends."""
    overhang = [(len(taps) // 2,) * 2 if k == axis else (0, 0) for k in range(table.ndim)]
    padded, length = unfused(lambda: jnp.pad(table, overhang)), table.shape[axis]
    terms = (
        tap * lax.slice_in_dim(padded, shift, shift + length, axis=axis)
        for shift, tap in enumerate(jnp.asarray(taps, table.dtype))
    )
    return functools.reduce(jnp.add, terms)


def _cell(positions: Array, cells: int) -> tuple[Array, Array]:
    """Each position's cell, and its place within it."""
    inside = positions.clip(0, cells)
    # As integers too, since NaN passes through a float's clip, and indices are not checked.
    first = jnp.floor(inside).astype(jnp.int32).clip(0, cells - 1)
    return first, inside - first.astype(inside.dtype)
