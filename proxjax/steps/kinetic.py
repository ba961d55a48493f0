"""Underdamped mean-field Langevin dynamics."""

import jax.numpy as jnp

from proxjax import mobility
from proxjax._internal import rounding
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
    It starts at 0, unless given to `init`. A mobility is an inverse inertia, which multiplies
    the force and the noise's variance. The weights are left alone.
    """
    risk, _, gradient = variation(state, energy, hyper)
    h, domain = hyper.step_size, state.domain
    friction = 1.0 if hyper.friction is None else hyper.friction
    state, force = precondition(state, gradient)

    # An old checkpoint does not say what it owes, and is taken to have had this step size.
    kick = h / 2 + jnp.where(state.pending_kick < 0, h / 2, state.pending_kick)
    velocity = mobility.scaled(state, state.extra.get("velocity", like=state.particles), 0)
    velocity = domain.tangent(state.particles, velocity) - kick * force
    lost = rounding.lost(state.particles, h / 2 * velocity)
    particles, velocity = domain.travel(state.particles, velocity, h / 2)
    spread = hyper.noise_scale * safe_sqrt(-jnp.expm1(-2 * friction * h) / hyper.beta)
    noise = domain.tangent(particles, mobility.scaled(state, step_noise(state), 0.5))
    velocity = jnp.exp(-friction * h) * velocity + spread * noise
    lost += rounding.lost(particles, h / 2 * velocity)
    particles, velocity = domain.travel(particles, velocity, h / 2)
    rest = domain.tangent(particles, rounding.dithered(particles, lost, state.step))
    particles = mobility.keep_frozen(state, state.particles, domain.travel(particles, rest, 1)[0])
    state = advance(state, particles=particles, pending_kick=h / 2, extra={"velocity": velocity})
    return state, StepInfo(risk)
