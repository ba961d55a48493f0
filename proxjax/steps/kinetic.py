"""Underdamped mean-field Langevin dynamics."""

import jax.numpy as jnp

from proxjax.energies.base import Energy
from proxjax.hyper import Hyper, Solver
from proxjax.randomness import step_noise
from proxjax.state import State, StepInfo
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, precondition, safe_sqrt, variation


@compile_step
def kinetic_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """One step of dθ = v dt, dv = -∇ψ dt - γv dt + sqrt(2γ/β) dW, with γ = `hyper.friction`.

    This is Leimkuhler and Matthews's BAOAB, of second order, with one gradient a step. The two
    half kicks that meet between steps are taken as one, so `state.extra["velocity"]` is half a
    kick behind the particles. There its stationary law on a quadratic energy is exactly N(0, 1/β).
    It starts at 0, unless given to `init`. The weights are left alone.
    """
    h, domain = hyper.step_size, state.domain
    friction = 1.0 if hyper.friction is None else hyper.friction
    risk, _, gradient = variation(state, energy, hyper)
    state, force = precondition(state, gradient)

    kick = jnp.where(state.step == 0, h / 2, h)  # the first has no earlier half to join
    velocity = state.extra.get("velocity", like=state.particles)
    velocity = domain.tangent(state.particles, velocity) - kick * force
    particles, velocity = domain.travel(state.particles, velocity, h / 2)
    spread = hyper.noise_scale * safe_sqrt(-jnp.expm1(-2 * friction * h) / hyper.beta)
    noise = domain.tangent(particles, step_noise(state))
    velocity = jnp.exp(-friction * h) * velocity + spread * noise
    particles, velocity = domain.travel(particles, velocity, h / 2)
    return advance(state, particles=particles, extra={"velocity": velocity}), StepInfo(risk)
