"""The energy of a gradient flow: confinement, and interaction in pairs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal import blocks, limits
from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.xla import matvec, unfused
from proxjax.energies.base import Summable, Variation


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
        confinement = jax.value_and_grad(functools.partial(_scalar, "V", self.V))
        potential, gradient = jax.vmap(confinement)(particles)
        if (interaction := self.interaction) is None:
            return Variation(matvec(weights, potential), potential, gradient)
        field, force = _mean_field(interaction, jnp.asarray(particles), weights)
        value = matvec(weights, potential + field / 2)
        return Variation(value, potential + field, gradient + force)


def _scalar(name: str, function: Callable[..., Array], *particles: Array) -> Array:
    value = jnp.asarray(function(*particles), particles[0].dtype)
    if value.size != 1:
        raise ValueError(f"{name} must return one number, got shape {value.shape}")
    return value.reshape(())


def _mean_field(W: Callable[..., Array], particles: Array, weights: Array) -> tuple[Array, Array]:
    """Σ_j ρ_j W(θ_i, θ_j), and its gradient."""
    limits.require_pairs(len(particles), "an interaction")

    def symmetric(a: Array, b: Array) -> Array:  # the only part of W that the energy sees
        return (_scalar("interaction", W, a, b) + _scalar("interaction", W, b, a)) / 2

    columns = unfused(lambda: particles.T)  # the long axis last, or a CPU will not vectorise

    def at(theta: Array, smooth: Array, own_value: Array) -> Array:
        # A singular pair is replaced, and not only masked: its derivative would still be NaN.
        gaps = ((columns[k] - theta[k]) ** 2 for k in range(len(theta)))
        singular = ~smooth & (functools.reduce(jnp.add, gaps) == 0)
        partners = jnp.where(singular[None], _beside(theta)[:, None], columns)
        pairs = jax.vmap(jax.value_and_grad(symmetric), (None, 1), (0, 1))
        values, gradients = pairs(theta, partners)
        terms = jnp.where(singular, own_value, values), jnp.where(singular[None], 0, gradients)
        return jnp.matmul(jnp.concatenate([terms[0][None], terms[1]]), weights, precision="highest")

    diagonal = jax.vmap(functools.partial(_on_diagonal, symmetric))(lax.stop_gradient(particles))
    rows = (particles, *diagonal)
    sums = blocks.map_rows(lambda block: jax.vmap(at)(*block), rows, particles.size)
    return sums[:, 0], sums[:, 1:]


def _on_diagonal(W: Callable[..., Array], theta: Array) -> tuple[Array, Array]:
    """Whether W has two derivatives at (θ, θ); and its value there, or 0 if that is infinite."""
    slope = jax.value_and_grad(lambda a: W(a, theta))
    (value, gradient), (_, curvature) = jax.jvp(slope, (theta,), (jnp.ones_like(theta),))
    finite = jnp.isfinite(value)
    smooth = finite & jnp.isfinite(gradient + curvature).all()
    return smooth, jnp.where(finite, W(theta, jnp.where(finite, theta, _beside(theta))), 0)


def _beside(theta: Array) -> Array:
    """Another point, at no round distance."""
    return theta + 0.0371 + 1e-3 * jnp.abs(theta)
