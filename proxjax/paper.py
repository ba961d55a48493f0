"""Algorithms 1 and 2 as the authors run them. Everything particular to them is in this file."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from proxjax.energy import Risk, Variation
from proxjax.hyper import Hyper, Solver
from proxjax.mixture import combine, correlate, factors, mix
from proxjax.prox import ProxInfo, prox_update
from proxjax.state import State, StepInfo
from proxjax.steps import take_step


def paper_step(
    state: State, energy: Risk, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """The authors' step, for reproducing their results. It differs from `step` in three places:

    - ψ = v + Uρ, not v + 2Uρ;
    - g = ∇ Σ_i (v + Uρ)_i, through both arguments of U;
    - the cost is transposed, C_ij = |θ'_i - θ_j|².
    """
    if not isinstance(energy, Risk) or energy.data.loss is not optax.squared_error:
        raise ValueError("energy must be a Risk with the default squared loss, for paper_step")
    variation = jax.tree_util.Partial(_variation, energy)
    return take_step(state, variation, hyper, solver, update=_transposed_update)


def _variation(risk: Risk, particles: Array, weights: Array, key: PRNGKeyArray) -> Variation:
    def block(x: PyTree, y: Array, shares: Array) -> Variation:
        fixed = factors(risk.neuron, particles, x)
        prediction, total = combine(fixed, weights), combine(fixed, jnp.ones_like(weights))
        left, right = (jnp.einsum("j,j...->j...", shares, a) for a in (prediction - 2 * y, total))

        def summed_potential(theta: Array) -> tuple[Array, Array]:
            """Its gradient is that of 1ᵀ(v + Uρ) = <Pᵀ1, Pᵀρ - 2y>/n, by the product rule."""
            parts = factors(risk.neuron, theta, x)
            potential = correlate(parts, left)
            return jnp.sum(potential + weights * correlate(parts, right)), potential

        gradient, potential = jax.grad(summed_potential, has_aux=True)(particles)
        return risk.data.risk(prediction, y, shares), potential, gradient

    network = functools.partial(mix, risk.neuron, particles, weights)
    return risk.data.total(block, key, network, particles.dtype)


def _transposed_update(
    weights: Array, old: Array, new: Array, potential: Array, hyper: Hyper, solver: Solver | None
) -> tuple[Array, ProxInfo]:
    return prox_update(weights, new, old, potential, hyper, solver)
