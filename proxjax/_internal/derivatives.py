"""Differentiate one function by way of another."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def differentiated_as(
    substitute: Callable[..., T], function: Callable[..., T], same_value: bool
) -> Callable[..., T]:
    """`function`, with the derivative of `substitute`. Neither may close over a tracer.

    If they have the `same_value`, a differentiated call computes only the substitute.
    """
    wrapped = jax.custom_jvp(lambda *args: function(*args))

    def rule(primals: tuple, tangents: tuple) -> tuple[T, T]:
        leaves, structure = jax.tree.flatten(primals)
        # Only what is perturbed: a zero tangent would still meet every infinite derivative.
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, SymbolicZero)
        }

        def of_moving(values: dict[int, Any]) -> T:
            arguments = [values.get(i, leaf) for i, leaf in enumerate(leaves)]
            return substitute(*jax.tree.unflatten(structure, arguments))

        value, tangent = jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
        return (value if same_value else function(*primals)), tangent

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
