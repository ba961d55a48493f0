"""Algorithms 1 and 2 as the authors run them. Everything particular to them is in this file."""

import functools

import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from proxjax._internal.functions import find
from proxjax._internal.meshes import per_device
from proxjax._internal.xla import when
from proxjax.energies.base import Changing, Energy, Variation, summands, treats_alike
from proxjax.energies.potential import Potential
from proxjax.energies.risk import Risk
from proxjax.hyper import Hyper, Solver
from proxjax.networks.mixture import correlate, linearise, mix, weighted_sum
from proxjax.prox.update import ProxInfo, prox_update
from proxjax.randomness import step_key
from proxjax.state import State, StepInfo, require_state
from proxjax.steps.anchor import can_skip
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, keep_mass, move, variation


@compile_step
def paper_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """The authors' step, for reproducing their results. Its weights are not masses.

    It counts each particle as a unit of volume, so a weight tends to the density at its particle.
    On a `Potential` it is Caluya and Halder's recursion. On a `Risk` it also has

    - ψ = v + Uρ, not v + 2Uρ;
    - g = ∇ Σ_i (v + Uρ)_i, through both arguments of U;
    - the cost is transposed, C_ij = |θ'_i - θ_j|².
    """
    require_state(state)
    if isinstance(energy, Changing):
        energy = energy.now(step_key(state, "changing"))[0]
    squared = isinstance(energy, Risk) and energy.data.loss is optax.squared_error
    flow = isinstance(energy, Potential) or (
        treats_alike(energy) and not find(Risk, summands(energy))
    )
    if not (squared or flow):
        raise ValueError(
            "energy must be a Potential or a Risk with squared loss, for paper_step; "
            "Radial and Internal may stand for a Potential, or be added to one"
        )
    if not state.domain.is_free or state.mobility is not None:
        raise ValueError("state must have no domain or mobility for paper_step; step takes any")
    own = functools.partial(_variation, energy) if isinstance(energy, Risk) else energy
    risk, potential, gradient = variation(state, own, hyper)
    moved, _ = move(state, gradient, hyper)
    old, new = state.particles, moved.particles

    def solve() -> tuple[Array, Array, ProxInfo]:
        clouds = (new, old) if squared else (old, new)
        weights, info = prox_update(state.weights, *clouds, potential, hyper, solver)
        kept = keep_mass(state, weights)
        return kept.weights, kept.mass, info

    skip, anchor = can_skip(state.anchor, state.step, state.weights, old, new, potential, hyper)
    unsolved = state.weights, state.mass, ProxInfo(jnp.int32(0), jnp.array(True))
    weights, mass, info = when(~skip, solve, unsolved)
    return advance(moved, weights=weights, mass=mass, anchor=anchor), StepInfo(risk, *info, skip)


@per_device
def _variation(risk: Risk, particles: Array, weights: Array, key: PRNGKeyArray) -> Variation:
    def block(x: PyTree, y: Array, row_weights: Array) -> Variation:
        parts, gradient_of = linearise(risk.neuron, particles, x)
        prediction, total = (
            weighted_sum(parts, weights),
            weighted_sum(parts, jnp.ones_like(weights)),
        )
        left, right = (
            jnp.einsum("j,j...->j...", row_weights, a) for a in (prediction - 2 * y, total)
        )
        # That of 1ᵀ(v + Uρ) = <Pᵀ1, Pᵀρ - 2y>/n, by the product rule.
        gradient = gradient_of(
            lambda own: jnp.sum(correlate(own, left) + weights * correlate(own, right))
        )
        return Variation(
            risk.data.risk(prediction, y, row_weights), correlate(parts, left), gradient
        )

    network = functools.partial(mix, risk.neuron, particles, weights)
    return risk.data.total(block, key, network, particles.dtype)
