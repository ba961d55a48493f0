"""Apply an optax transformation, differentiably, and tell which way it points."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from proxjax._internal.derivatives import differentiated_as
from proxjax._internal.functions import Function
from proxjax._internal.meshes import vary
from proxjax._internal.program import Program, trace

LEAST_GRADIENT = 1e-15  # its square is still a normal float32
MAX_WARM_UP = 256  # steps of zeros that a schedule or an accumulator may start with


class _Traced(eqx.Module):
    """An optimiser whose closure held tracers. They are now leaves, and can leave their trace."""

    update: Program


def start(optimizer: Any, parameters: PyTree) -> tuple[Function, Any]:
    """The optimiser as a pytree, and its first state. Call it while tracing."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax transformation, got {optimizer!r}")
    state = optimizer.init(parameters)
    try:
        program = trace(optimizer.update, parameters, state, parameters)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "optimizer must work from (gradient, state, parameters) alone, with no extra "
            f"arguments such as the loss's value; it said: {error}"
        ) from error
    traced = any(isinstance(constant, jax.core.Tracer) for constant in program.constants)
    return Function.of(_Traced(program) if traced else optimizer), state


def update(optimizer: Function, gradient: PyTree, state: Any, parameters: PyTree) -> Any:
    """`optimizer.update`, with its derivative taken beside a gradient of 0, and not at it.

    There the square root in Adam and its kin has none, which would turn every gradient through a
    run into NaN once a unit is dead.
    """

    def nudged(program: Program, gradient: PyTree, *rest: Any) -> Any:
        def nudge(g: Array) -> Array:
            return jnp.where(jnp.abs(g) < LEAST_GRADIENT, g + 2 * LEAST_GRADIENT, g)

        return program(jax.tree.map(nudge, gradient), *rest)

    program = trace(optimizer.value.update, gradient, state, parameters)
    if program.holds_refs():  # which a custom derivative cannot
        return program(gradient, state, parameters)
    apply = differentiated_as(nudged, Program.__call__, same_value=False)
    return apply(program, gradient, state, parameters)


def direction(optimizer: Any, parameters: PyTree) -> Array:
    """Its first answer to a positive gradient: negative if it descends, as `optax.adam` does."""
    ones = jax.tree.map(jnp.ones_like, parameters)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, states = carry
        # Against the answer to a negative one, so that added noise and decay cancel.
        (up, rising), (down, falling) = (
            optimizer.update(jax.tree.map(functools.partial(jnp.multiply, sign), ones), state, ones)
            for sign, state in zip((1, -1), states, strict=True)
        )
        sums = jax.tree.map(lambda a, b: jnp.sum(a - b, dtype=jnp.float32), up, down)
        return count + 1, sum(jax.tree.leaves(sums), jnp.float32(0)), (rising, falling)

    def silent(carry: tuple[Any, ...]) -> Array:
        return (carry[0] < MAX_WARM_UP) & (carry[1] == 0)

    first = (optimizer.init(ones),) * 2
    carry = (jnp.int32(0), jnp.float32(0), first)
    return lax.while_loop(silent, step, vary(carry, trace(step, carry).outputs))[1]
