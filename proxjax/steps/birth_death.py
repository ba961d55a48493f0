"""Weights that speed up learning: growth and decay, and then the move.

Growth is a Fisher–Rao proximal step, argmin F(ρ') + KL(ρ' | ρ)/η, which changes the path and keeps
the optimum (Rotskoff and others 2019; Lu, Lu and Nolen 2019). It is taken implicitly, on the
energy's linearisation in ρ, since an explicit one diverges on stiff problems.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from proxjax._internal.meshes import vary, vary_for
from proxjax.energies.base import Energy
from proxjax.hyper import Hyper, Solver
from proxjax.prox.transition import kernel_estimate
from proxjax.state import State, StepInfo
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, move, variation

GROWTH_STEP = 10  # η, in units of h
ITERATIONS = 3  # of conjugate gradients
MAX_GROWTH = 0.5  # of a weight, in one step
MOMENTUM = 0.9  # of the growth, on a stiff energy
STIFF = 10  # times the entropy's curvature
LEAST_NEIGHBOURS = 2  # for a density to be trusted at all; twice as many, for fully
DIFFUSION_LEAD = 3
MAX_PACE, PACE_GROWTH = 30, 1.5
DYING, LEAST_WEIGHT = 0.02, 1e-6  # of the mean weight
GROUP = 128  # particles, among which one a step may be replaced


class Memory(NamedTuple):
    """What one step leaves for the next. Paces are logarithms, so that all start at 0."""

    growth: Float[Array, " N"]
    gradient: Float[Array, "N p"]
    own_pace: Float[Array, " N"]
    common_pace: Float[Array, ""]


@compile_step
def birth_death_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """Grow the particles of low potential, move them, and replace the dying by the heaviest.

    On a flow it carries mass across barriers, between places where the cloud is dense. On a stiff
    energy, as a cold network's is, it is an optimiser and no sampler: the law comes out colder than
    β. In neither case is time `step_size` × `step`.
    """
    blank = Memory(state.weights, state.particles, state.weights, state.mass)._asdict()
    memory = Memory(**state.extra.get("birth_death", like=blank))

    def at(weights: Array) -> tuple[Array, Array]:
        risk, potential, _ = variation(state.replace(weights=weights), energy, hyper)
        return potential, risk

    weights = vary_for(at, vary(state.weights, (state, hyper)))
    potential, curvature, risk = jax.linearize(at, weights, has_aux=True)
    growth, stiff = _growth(state, potential, curvature, memory, hyper)
    weights = jnp.maximum(state.weights * (1 + growth), LEAST_WEIGHT * state.weights.mean())
    state = state.replace(weights=weights * (state.mass / weights.sum()))

    gradient = variation(state, energy, hyper).gradient
    memory, pace = _paces(state, gradient, memory._replace(growth=jnp.where(stiff, growth, 0)))
    paced = stiff & (state.optimizer is None)  # an optimiser sets its own
    state, _ = move(state, gradient, hyper, pace=jnp.where(paced, pace, 1))
    state = _replace_the_dying(state.replace(extra={"birth_death": memory._asdict()}))
    return advance(state), StepInfo(risk, ITERATIONS, skipped=False)


def _growth(
    state: State, potential: Array, curvature: Callable[[Array], Array], last: Memory, hyper: Hyper
) -> tuple[Float[Array, " N"], Bool[Array, ""]]:
    """Each weight's relative change; and whether the energy's curvature outweighs the entropy's."""
    law = state.weights / state.mass
    damping, temperature = 1 / (GROWTH_STEP * hyper.step_size), 1 / hyper.beta
    nearby, neighbours = kernel_estimate(state.domain, state.particles, law, hyper.noise_variance)
    resolved = jnp.clip(neighbours / LEAST_NEIGHBOURS - 1, 0, 1)
    density = nearby + (1 - resolved) * law
    entropy = temperature * jnp.log(jnp.maximum(density, LEAST_WEIGHT / len(law)))

    def centred(values: Array) -> Array:  # so that the mass is kept
        return values - law @ values

    residual = direction = centred(damping * MOMENTUM * last.growth - potential - entropy)
    growth, stiffness = jnp.zeros_like(law), []
    for _ in range(ITERATIONS):
        bent, length = centred(curvature(state.weights * direction)), law @ direction**2
        stiffness.append(_ratio(law @ (direction * bent), length))
        bent = jnp.where(stiffness[-1] > 0, bent, 0) + (damping + temperature) * direction
        before = law @ residual**2
        stride = _ratio(before, law @ (direction * bent))
        growth, residual = growth + stride * direction, residual - stride * bent
        direction = residual + _ratio(law @ residual**2, before) * direction
    # Where entropy matters, growth without a density to hold it back would cool the law.
    stiff, taking_part = stiffness[0] > STIFF * temperature, resolved * law
    trusted = resolved * (growth - _ratio(taking_part @ growth, taking_part.sum()))
    # Nor may it outrun the diffusion within a well, or that estimate's errors would shape the law.
    force = law @ jnp.mean(last.gradient**2, axis=1)
    trusted *= _ratio(force, force + DIFFUSION_LEAD * GROWTH_STEP * temperature**2)
    return jnp.where(stiff, growth, trusted).clip(-MAX_GROWTH, MAX_GROWTH), stiff


def _paces(state: State, gradient: Array, memory: Memory) -> tuple[Memory, Float[Array, " N"]]:
    """How fast each particle's clock runs.

    At 1/Nρ each moves the network as much as under Langevin dynamics, so a heavy one cannot
    destabilise it, and a light one is free to explore. One whose gradient changes fast is held
    back, and all are if the cloud's gradient reverses.
    """
    law, before = state.weights / state.mass, jnp.sum(memory.gradient**2, axis=1)
    change = _ratio(jnp.sum((gradient - memory.gradient) ** 2, axis=1), before)
    slower = jnp.log(jnp.maximum(change, 4)) / 2
    own = memory.own_pace + jnp.where(change < 1, jnp.log(PACE_GROWTH), -slower)
    own = own.clip(0, jnp.log(MAX_PACE))
    kept = _ratio(law @ jnp.sum(gradient * memory.gradient, axis=1), law @ before)
    overshoot = jnp.log((1 - jnp.minimum(kept, 0)) / 1.4)
    common = jnp.minimum(memory.common_pace + jnp.where(kept < -0.5, -overshoot, 0.02), 0)
    pace = jnp.exp(common) * jnp.minimum(1 / (len(law) * law), jnp.exp(own))
    return Memory(memory.growth, gradient, own, common), pace


def _replace_the_dying(state: State) -> State:
    """In each group, a dying particle becomes a copy of the heaviest, and they share their mass."""
    weights, size = state.weights, len(state.weights)
    groups = -(-size // GROUP)
    members = jnp.arange(-(-size // groups) * groups).reshape(-1, groups)
    members = jnp.where(members < size, members, members - groups)  # fill the last row
    light, heavy = (
        jnp.take_along_axis(members, pick(weights[members], axis=0)[None], axis=0)[0]
        for pick in (jnp.argmin, jnp.argmax)
    )
    heavy = jnp.where(weights[light] < DYING * state.mass / size, heavy, light)

    def copied(leaf: Any) -> Any:
        return leaf.at[light].set(leaf[heavy]) if leaf.shape[:1] == (size,) else leaf

    parts = {name: getattr(state, name) for name in ("particles", "optimizer_state", "extra")}
    shared = (weights[light] + weights[heavy]) / 2
    weights = weights.at[light].set(shared).at[heavy].set(shared)
    return state.replace(weights=weights, **jax.tree.map(copied, parts))


def _ratio(a: Array, b: Array) -> Array:
    """a / b, or 0 where b is."""
    usable = b > 1e-18  # its square, in the derivative, is still a normal float32
    return jnp.where(usable, a / jnp.where(usable, b, 1), 0)
