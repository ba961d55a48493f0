"""Keep a move that is smaller than a coordinate's last digit from being rounded away."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

FEW_DIGITS = 1024  # a longer shift loses under a two-thousandth of itself, and is left as it is
GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio, whose multiples spread most evenly


def lost(points: Array, shift: Array) -> Array:
    """What rounding leaves out of `points + shift`."""
    points, shift = lax.stop_gradient((points, shift))
    return shift - ((points + shift) - points)


def dithered(points: Array, shift: Array, count: Array) -> Array:
    """The shift, with up to half of the points' last digit added or taken away.

    Over successive values of `count`, their sum then rounds up in just the right share of cases.
    """
    points, info = lax.stop_gradient(points), jnp.finfo(points.dtype)
    bits = lax.bitcast_convert_type(points, np.dtype(f"uint{info.bits}"))
    exponent = np.array((2**info.nexp - 1) << info.nmant, bits.dtype)
    digit = float(info.eps) * lax.bitcast_convert_type(bits & exponent, points.dtype)
    phase = (count.astype(jnp.uint32) * GOLDEN).astype(points.dtype) / 2.0**32 - 0.5
    return shift + jnp.where((shift != 0) & (jnp.abs(shift) < FEW_DIGITS * digit), phase * digit, 0)
