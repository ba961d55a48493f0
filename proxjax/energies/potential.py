"""The energy of a gradient flow: confinement, and interaction in pairs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.xla import matvec
from proxjax.energies.base import Summable, Variation
from proxjax.energies.field import Field
from proxjax.energies.pairs import mean_field


class Potential(Summable):
    """The energy ∫V dρ + ½∬W dρ dρ, whose flow is a Fokker–Planck or McKean–Vlasov equation.

    Args:
        V: a function of one particle.
        interaction: W, a function of two. Where it is singular at θ = θ', particles at one point
            exert no force on each other, and a particle none on itself.
    """

    _V: Function
    _interaction: Function | None

    def __init__(
        self,
        V: Callable[[Array], Array],
        interaction: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        self._V = hold("V", V, "one particle")
        given = interaction is not None
        self._interaction = hold("interaction", interaction, "two particles") if given else None

    @property
    def V(self) -> Callable[[Array], Array]:
        return self._V.value

    @property
    def interaction(self) -> Callable[[Array, Array], Array] | None:
        return None if self._interaction is None else self._interaction.value

    @per_device
    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        own, pairs = self._parts(particles, weights, particles, None)
        if pairs is None:
            return Variation(matvec(weights, own.potential), *own)
        value = matvec(weights, own.potential + pairs.potential / 2)
        return Variation(value, *jax.tree.map(jnp.add, own, pairs))

    @per_device
    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, points: Array, movers: Any
    ) -> Field:
        """For `proxjax.field`."""
        own, pairs = self._parts(particles, weights, points, movers)
        return own if pairs is None else jax.tree.map(jnp.add, own, pairs)

    def _parts(
        self, particles: Array, weights: Array, points: Array, movers: Any
    ) -> tuple[Field, Field | None]:
        """The fields of V and of W."""
        confinement = jax.value_and_grad(functools.partial(_scalar, "V", self.V))
        own = Field(*jax.vmap(confinement)(points))
        if (W := self.interaction) is None:
            return own, None

        def symmetric(a: Array, b: Array) -> Array:  # the only part of W that the energy sees
            return (_scalar("interaction", W, a, b) + _scalar("interaction", W, b, a)) / 2

        clouds = jnp.asarray(particles), weights, jnp.asarray(points)
        return own, mean_field(symmetric, *clouds, movers)


def _scalar(name: str, function: Callable[..., Array], *particles: Array) -> Array:
    value = jnp.asarray(function(*particles), particles[0].dtype)
    if value.size != 1:
        raise ValueError(f"{name} must return one number, got shape {value.shape}")
    return value.reshape(())
