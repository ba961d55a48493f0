"""Any differentiable function of the cloud, as an energy."""

import functools
import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.program import inputs_used, trace
from proxjax.energies.base import Summable, Variation, scalar


class Functional(Summable):
    """The energy F(θ, ρ). Its potential is ψ = ∂F/∂ρ, and ∇ψ = (∂F/∂θ)/ρ, both by `jax.grad`.

    F may tell particles apart by index, so `step` leaves the weights alone under it.

    Args:
        F: a function of (particles, weights) that returns one number. It must count each particle
            by its weight. If it has a third parameter, named `key` or with no default, that is
            given a new key at each step.
    """

    _F: Function

    def __init__(self, F: Callable[..., Array]) -> None:
        self._F = hold("F", F, "(particles, weights)")

    @property
    def F(self) -> Callable[..., Array]:
        return self._F.value

    @per_device
    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        # A weightless particle still feels a force, which shows once it has any weight at all.
        least = math.sqrt(jnp.finfo(weights.dtype).tiny)
        weights = jnp.where(weights < least, weights + least, weights)
        F = trace(functools.partial(scalar, "F", _with_key(self.F, key)), particles, weights)
        if inputs_used(F)[-2:] == [True, False]:
            raise ValueError(
                "F must count each particle by its weight, as in weights @ f(particles); "
                "it does not use the weights"
            )
        value, (forces, potential) = jax.value_and_grad(F, (0, 1))(particles, weights)
        return Variation(value, potential, forces / weights[:, None])


def _with_key(F: Callable[..., Array], key: PRNGKeyArray) -> Callable[..., Array]:
    for parameter in list(inspect.signature(F).parameters.values())[2:]:
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and (parameter.name == "key" or parameter.default is parameter.empty):
            return functools.partial(F, **{parameter.name: key})
    return F
