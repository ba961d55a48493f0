"""One step: find the potential, move the particles, reweigh them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax.numpy as jnp
from jaxtyping import Array

from proxjax.energy import Energy, Variation
from proxjax.hyper import Hyper, Solver, for_step
from proxjax.langevin import euler_maruyama
from proxjax.prox import ProxInfo, can_skip, prox_update, valid
from proxjax.prox.distances import squared_norms
from proxjax.state import State, StepInfo, energy_key, noise_key
from proxjax.tracing import compiled, when

Update = Callable[..., tuple[Array, ProxInfo]]


def step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """One step of ProxLearn: Euler–Maruyama on the particles, then the proximal update."""
    return take_step(state, energy, hyper, solver, update=prox_update)


def langevin_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """`step` with the weights left alone: plain mean-field Langevin dynamics."""
    return take_step(state, energy, hyper, solver, update=None)


@compiled
def take_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None, *, update: Update | None
) -> tuple[State, StepInfo]:
    if not isinstance(state, State):
        raise TypeError(f"state must come from init, got a {type(state).__name__}")
    if state.particles.ndim != 2:
        raise ValueError(f"state must be one cloud, got {state.particles.shape}; use sweep")
    variation = energy(state.particles, state.weights, energy_key(state))
    return advance(state, variation, hyper, solver, update)


def advance(
    state: State, variation: Variation, hyper: Hyper, solver: Solver | None, update: Update | None
) -> tuple[State, StepInfo]:
    """The rest of a step, once the energy has given its value, ψ and g."""
    old, hyper = state.particles, for_step(hyper, state.particles.dtype)
    risk, potential, gradient = (jnp.asarray(part, old.dtype) for part in variation)
    chex.assert_shape(
        [risk, potential, gradient],
        [(), old.shape[:1], old.shape],
        custom_message="energy must return (value, potential, gradient)",
        include_default_message=True,
        exception_type=ValueError,
    )
    potential += hyper.weight_decay * squared_norms(old) / 2
    drift, optimizer_state = _transform(state, gradient + hyper.weight_decay * old)
    new = euler_maruyama(noise_key(state), old, drift, hyper)
    moved, solved, skipped = _reweigh(state, new, potential, hyper, solver, update)
    strides = squared_norms(new - old)  # finite if `new` is, and the skip has them already
    converged = solved.converged & valid(moved.weights, hyper, risk, potential, strides)
    return (
        dataclasses.replace(moved, step=state.step + 1, _optimizer_state=optimizer_state),
        StepInfo(risk, solved.iterations, converged, skipped),
    )


def _transform(state: State, gradient: Array) -> tuple[Any, Any]:
    if state._optimizer is None:
        return gradient, None
    return state._optimizer.update(gradient, state._optimizer_state, state.particles)


def _reweigh(
    state: State,
    new: Array,
    potential: Array,
    hyper: Hyper,
    solver: Solver | None,
    update: Update | None,
) -> tuple[State, ProxInfo, Array]:
    idle = ProxInfo(jnp.zeros((), jnp.int32), jnp.array(True))
    if update is None:
        return dataclasses.replace(state, particles=new), idle, jnp.array(True)
    problem = (state.weights, state.particles, new, potential, hyper)

    def solve() -> tuple[Array, ProxInfo]:
        weights, info = update(*problem, solver)
        return weights * (state._mass / weights.sum()), info  # or rounding would drift the mass

    skip, anchor = can_skip(state._anchor, state.step, *problem)
    weights, info = when(~skip, solve, (state.weights, idle))
    return dataclasses.replace(state, particles=new, weights=weights, _anchor=anchor), info, skip
