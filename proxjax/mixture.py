"""The network f = Σ ρ_i Φ(θ_i, ·) on a block of rows, and its first variation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float, PyTree

from proxjax.neurons import BatchedNeuron, Factors, Neuron
from proxjax.tracing import matvec


def factors(neuron: Neuron, particles: Float[Array, "N p"], x: PyTree) -> Factors:
    """Φ for every particle and row."""
    if isinstance(neuron, BatchedNeuron):
        return neuron.factors(particles, x)
    split = _split(neuron, particles[0], jax.tree.map(lambda a: a[0], x))
    parts = jax.vmap(jax.vmap(split, (None, 0), (None, -1)), (0, None))(particles, x)
    return Factors(*(part.astype(particles.dtype) for part in parts))


def _split(neuron: Neuron, theta: Array, row: PyTree) -> Callable[..., Any]:
    """The neuron as a pair (a(θ), h(θ, x)) if it ends in such a product, or else as (1, Φ)."""
    program = jax.make_jaxpr(neuron)(theta, row)
    jaxpr = program.jaxpr
    if len(jaxpr.outvars) != 1:
        raise ValueError(f"neuron must return one array, got {len(jaxpr.outvars)}")
    from_row = set(jaxpr.invars[1:])
    for equation in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in from_row for v in equation.invars):
            from_row.update(equation.outvars)
    last = jaxpr.eqns[-1] if jaxpr.eqns else None
    if last and last.primitive is jax.lax.mul_p and last.outvars == jaxpr.outvars:
        for scale, hidden in (last.invars, last.invars[::-1]):
            if isinstance(scale, core.Var) and scale not in from_row and not hidden.aval.shape:
                cut = program.replace(
                    jaxpr=jaxpr.replace(eqns=jaxpr.eqns[:-1], outvars=[scale, hidden])
                )
                return lambda *args: tuple(core.jaxpr_as_fun(cut)(*jax.tree.leaves(args)))
    return lambda theta, row: (jnp.ones(()), jnp.asarray(neuron(theta, row)))


def features(neuron: Neuron, particles: Float[Array, "N p"], x: PyTree) -> Float[Array, "N n *K"]:
    scale, hidden = factors(neuron, particles, x)
    return jnp.einsum("i...,i...j->ij...", scale, hidden)


def combine(parts: Factors, weights: Float[Array, " N"]) -> Float[Array, "n *K"]:
    weighted = jnp.einsum("i...,i->i...", parts.scale, weights)
    if weighted.ndim == 1 and parts.hidden.ndim == 2:
        return matvec(weighted, parts.hidden)
    return jnp.einsum("i...,i...j->j...", weighted, parts.hidden)


def mix(
    neuron: Neuron, particles: Float[Array, "N p"], weights: Float[Array, " N"], x: PyTree
) -> Float[Array, "n *K"]:
    """f on the rows of x."""
    return combine(factors(neuron, particles, x), weights)


def correlate(parts: Factors, values: Float[Array, "n *K"]) -> Float[Array, " N"]:
    """<Φ(θ_i, ·), values>: the transpose of `combine`. jax 0.12's is five times slower."""
    scale, hidden = parts
    if values.ndim == 1:
        return scale * matvec(hidden, values)
    if hidden.ndim == 2:
        return jnp.einsum("i...,i...->i", scale, jnp.tensordot(hidden, values, 1))
    return scale * jnp.tensordot(hidden, jnp.moveaxis(values, 0, -1), values.ndim)


def first_variation(
    neuron: Neuron, particles: Float[Array, "N p"], x: PyTree, residual: Float[Array, "n *K"]
) -> tuple[Float[Array, " N"], Float[Array, "N p"]]:
    """ψ_i = <Φ(θ_i, ·), residual> and its gradient, where the residual is ∂loss/∂f.

    XLA shares the forward pass with the `mix` that gave the residual.
    """

    def summed(theta: Array) -> tuple[Array, Array]:
        potential = correlate(factors(neuron, theta, x), residual)
        return potential.sum(), potential

    gradient, potential = jax.grad(summed, has_aux=True)(particles)
    return potential, gradient


def scratch(network: Callable[[PyTree], Array], x: PyTree) -> int:
    """About how many numbers a function of many rows holds at once for each."""
    rows = 2**16  # so many that arrays which do not grow with the rows round to nothing
    block = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)
    return max(_largest(jax.make_jaxpr(network)(block).jaxpr) // rows, 1)


def _largest(jaxpr: Any) -> int:
    sizes = [math.prod(v.aval.shape) for equation in jaxpr.eqns for v in equation.outvars]
    return max([0, *sizes, *map(_largest, core.subjaxprs(jaxpr))])
