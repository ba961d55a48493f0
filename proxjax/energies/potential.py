"""The energy of a gradient flow: confinement, and interaction in pairs."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal import checks
from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.xla import matvec
from proxjax.energies import pairs
from proxjax.energies.base import Summable, Variation, scalar
from proxjax.energies.field import Field


class Potential(Summable):
    """The energy ∫V dρ + ½∬W dρ dρ, whose flow is a Fokker–Planck or McKean–Vlasov equation.

    Args:
        V: a function of one particle.
        interaction: W, a function of two. Where it is singular at θ = θ', particles at one point
            exert no force on each other, and a particle none on itself.
        batch_size: if given, each particle meets this many partners, drawn anew at each step.
    """

    _V: Function
    _interaction: Function | None
    batch_size: int | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        V: Callable[[Array], Array],
        interaction: Callable[[Array, Array], Array] | None = None,
        *,
        batch_size: int | None = None,
    ) -> None:
        self._V = hold("V", V, "one particle")
        given = interaction is not None
        self._interaction = hold("interaction", interaction, "two particles") if given else None
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)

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
        own, shared = self._parts(particles, weights, key, particles, None)
        if shared is None:
            return Variation(matvec(weights, own.potential), *own)
        value = matvec(weights, own.potential + shared.potential / 2)
        return Variation(value, *jax.tree.map(jnp.add, own, shared))

    @per_device
    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, points: Array, movers: Any
    ) -> Field:
        """For `proxjax.field`."""
        own, shared = self._parts(particles, weights, key, points, movers)
        return own if shared is None else jax.tree.map(jnp.add, own, shared)

    def _parts(
        self, particles: Array, weights: Array, key: PRNGKeyArray, points: Array, movers: Any
    ) -> tuple[Field, Field | None]:
        """The fields of V and of W."""
        confinement = jax.value_and_grad(functools.partial(scalar, "V", self.V))
        own = Field(*jax.vmap(confinement)(points))
        if (W := self.interaction) is None:
            return own, None

        def symmetric(a: Array, b: Array) -> Array:  # the only part of W that the energy sees
            return (scalar("interaction", W, a, b) + scalar("interaction", W, b, a)) / 2

        clouds = jnp.asarray(particles), jnp.asarray(weights), jnp.asarray(points)
        if self.batch_size is None or self.batch_size >= len(particles):
            return own, pairs.of_all(symmetric, *clouds, movers)
        diagonal = pairs.diagonals(symmetric, clouds[2])
        return own, pairs.of_a_batch(symmetric, diagonal, *clouds, key, self.batch_size)
