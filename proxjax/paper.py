"""Algorithms 1 and 2 as the authors run them. Everything particular to them is in this file."""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from proxjax.energy import Risk, Variation
from proxjax.hyper import Hyper, Solver
from proxjax.mixture import combine, factors, mix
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
        def summed_potential(weights_left: Array, theta: Array) -> tuple[Array, Array]:
            """ωᵀ(v + Uρ) = <Pᵀω, f - 2y>/n, whose gradients at ω = 1 are ψ and g."""
            parts = factors(risk.neuron, theta, x)
            prediction = combine(parts, weights)
            value = risk.data.risk(prediction, y, shares)
            terms = combine(parts, weights_left) * (prediction - 2 * y)
            return jnp.tensordot(shares, terms, 1).sum(), value

        differentiate = jax.grad(summed_potential, (0, 1), has_aux=True)
        (potential, gradient), value = differentiate(jnp.ones_like(weights), particles)
        return value, potential, gradient

    network = functools.partial(mix, risk.neuron, particles, weights)
    return risk.data.total(block, key, network, particles.dtype)


def _transposed_update(
    weights: Array, old: Array, new: Array, potential: Array, hyper: Hyper, solver: Solver | None
) -> tuple[Array, ProxInfo]:
    return prox_update(weights, new, old, potential, hyper, solver)
