"""An optimiser for the weights and the particles together: conic descent (Chizat 2022).

Growth is a Fisher–Rao proximal step, argmin F(ρ') + KL(ρ' | ρ)/η. It is taken implicitly, on the
energy's linearisation in ρ, since an explicit one diverges on stiff problems. The constants here
set how fast the energy falls.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from proxjax import mobility
from proxjax._internal.meshes import vary, vary_for
from proxjax._internal.xla import squared_norms
from proxjax.energies.base import Energy, evaluate, treats_alike
from proxjax.energies.field import tells_apart
from proxjax.hyper import Hyper, Solver
from proxjax.randomness import energy_key, normal, step_key, step_noise
from proxjax.state import State, StepInfo, require_state
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, keep_mass, move, safe_sqrt, variation

GROWTH_STEP = 10  # η, in units of h
ITERATIONS = 3  # of conjugate gradients
MAX_GROWTH = 0.5  # of a weight, in one step
MOMENTUM = 0.9  # of the growth
MAX_PACE, PACE_GROWTH = 30, 1.5  # of a particle's time step, while its gradient is steady
RECOVERY = 0.02  # of the common time step in each step, after the cloud's gradient has reversed
DYING = 0.02  # of the mean weight
NUDGE = 0.01  # of the first move, at random
GROUP = 128  # particles, among which one a step may be replaced

Species = Int[Array, " N"] | None  # each particle's, or None if all are of one


class Memory(NamedTuple):
    """What one step leaves for the next. Paces are logarithms, so that all start at 0."""

    growth: Float[Array, " N"]
    gradient: Float[Array, "N p"]
    own_pace: Float[Array, " N"]
    common_pace: Float[Array, ""]


@compile_step
def conic_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """Grow the particles of low potential, move them, and split the heaviest to replace the dying.

    It minimises the energy, and is no sampler: β only sets the noise, and its steps are not time.
    With `init(..., free_mass=True)` it learns the total mass too. Under an energy that tells
    particles apart by index, no mass may pass between them, so it leaves the weights alone. Nor
    does any pass between the species that coordinates of mobility 0 tell apart.
    """
    require_state(state)
    species = None if state.mobility is None else mobility.species(state)
    blank = Memory(state.weights, state.particles, state.weights, state.mass)._asdict()
    memory = Memory(**state.extra.get("conic", like=blank))
    cloud = state.particles, state.weights, energy_key(state)
    fixed = jnp.array(False)
    if not treats_alike(energy):
        fixed = tells_apart(functools.partial(evaluate, energy), *cloud)

    def at(weights: Array) -> tuple[Array, Array]:
        risk, potential, _ = variation(state.replace(weights=weights), energy, hyper)
        return potential, risk

    weights = vary_for(at, vary(state.weights, (state, hyper)))
    potential, curvature, risk = jax.linearize(at, weights, has_aux=True)
    growth = _growth(state, species, potential, curvature, memory.growth, hyper)
    growth = jnp.where(fixed, 0, growth)
    state = _grown(state, species, growth)

    gradient = variation(state, energy, hyper).gradient
    strides = safe_sqrt(squared_norms(hyper.step_size * mobility.scaled(state, gradient, 1)))
    # Particles that start at one point must part too, even without noise.
    nudge = jnp.where(memory.gradient.any(), 0, NUDGE) * gradient * step_noise(state)
    memory = memory._replace(growth=growth)
    memory, pace = _paces(state, mobility.scaled(state, gradient, 0.5), memory)
    paced = state.optimizer is None  # an optimiser sets its own
    moved, _ = move(state, gradient + nudge, hyper, pace=pace if paced else None)
    moved = moved.replace(extra={"conic": memory._asdict()})
    state = _split_the_heaviest(moved, species, strides, fixed)
    return advance(state), StepInfo(risk, jnp.where(fixed, 0, ITERATIONS), skipped=fixed)


def _mean_in(species: Species, values: Array, weights: Array) -> Array:
    """The weighted mean over each particle's species; or over all, as one number."""
    if species is None:
        return weights @ values / weights.sum()
    both = jnp.stack([weights * values, weights], axis=1)
    total, mass = jax.ops.segment_sum(both, species, len(species))[species].T
    return total / jnp.where(mass > 0, mass, 1)


def _growth(
    state: State,
    species: Species,
    potential: Array,
    curvature: Callable[[Array], Array],
    last: Array,
    hyper: Hyper,
) -> Float[Array, " N"]:
    """Each weight's relative change, by conjugate gradients."""
    law, damping = state.weights / state.weights.sum(), 1 / (GROWTH_STEP * hyper.step_size)

    def centred(values: Array) -> Array:  # so that the mass is kept
        return values - jnp.where(state.free_mass, 0, _mean_in(species, values, law))

    residual = direction = centred(damping * MOMENTUM * last - potential)
    growth = jnp.zeros_like(law)
    for _ in range(ITERATIONS):
        bent = centred(curvature(state.weights * direction))
        bent = jnp.where(law @ (direction * bent) > 0, bent, 0) + damping * direction
        before = law @ residual**2
        stride = _ratio(before, law @ (direction * bent))
        growth, residual = growth + stride * direction, residual - stride * bent
        direction = residual + _ratio(law @ residual**2, before) * direction
    return growth.clip(-MAX_GROWTH, MAX_GROWTH)


def _grown(state: State, species: Species, growth: Float[Array, " N"]) -> State:
    # A free mass may tend to 0, and must not get there.
    least = math.sqrt(jnp.finfo(growth.dtype).tiny)
    weights = jnp.where(state.weights > least, state.weights * (1 + growth), state.weights)
    kept = keep_mass(state, weights if species is None else _rescaled(state, species, weights))
    return state.replace(
        weights=jnp.where(state.free_mass, weights, kept.weights),
        mass=jnp.where(state.free_mass, weights.sum(), kept.mass),
    )


def _rescaled(state: State, species: Species, weights: Array) -> Array:
    """The weights, with each species' mass as it is in the state."""
    gain = _mean_in(species, _ratio(weights - state.weights, state.weights), state.weights)
    return weights - weights * gain / (1 + gain)


def _paces(state: State, gradient: Array, memory: Memory) -> tuple[Memory, Float[Array, " N"]]:
    """How fast each particle's clock runs.

    At 1/Nρ each moves the network as much as under Langevin dynamics, so a heavy one cannot
    destabilise it, and a light one is free to explore. One whose gradient changes by more than its
    own length is held back, and all are if the cloud's gradient reverses.
    """
    law, before = state.weights / state.mass, squared_norms(memory.gradient)
    change = _ratio(squared_norms(gradient - memory.gradient), before)
    slower = jnp.log(jnp.maximum(change, 4)) / 2  # by at least half
    own = memory.own_pace + jnp.where(change < 1, math.log(PACE_GROWTH), -slower)
    own = own.clip(0, math.log(MAX_PACE))
    # Along a parabola the gradient keeps 1 - hλ of itself, and at half of it reversed, hλ is 1.5.
    kept = _ratio(law @ jnp.sum(gradient * memory.gradient, axis=1), law @ before)
    overshoot = jnp.log((1 - jnp.minimum(kept, 0)) / 1.5)
    common = jnp.minimum(memory.common_pace + jnp.where(overshoot > 0, -overshoot, RECOVERY), 0)
    pace = jnp.exp(common) / jnp.maximum(len(law) * law, jnp.exp(-own))
    return Memory(memory.growth, gradient, own, common), pace


def _split_the_heaviest(
    state: State, species: Species, strides: Float[Array, " N"], fixed: Bool[Array, ""]
) -> State:
    """In each group, a dying particle becomes a copy of the heaviest, and they share their mass."""
    weights, size = state.weights, len(state.weights)
    groups = -(-size // GROUP)
    members = jnp.arange(-(-size // groups) * groups).reshape(-1, groups)
    members = jnp.where(members < size, members, members - groups)  # fill the last row

    def greatest(scores: Array) -> Array:
        return jnp.take_along_axis(members, jnp.argmax(scores, axis=0)[None], axis=0)[0]

    mean = _mean_in(species, weights, jnp.ones_like(weights))
    relative = jnp.where(mean > 0, weights / mean, 1)
    light = greatest(-relative[members])
    alike = True if species is None else species[members] == species[light][None]
    heavy = greatest(jnp.where(alike, weights[members], -1))
    dying = (relative[light] < DYING) & (heavy != light) & ~fixed
    heavy = jnp.where(dying, heavy, light)

    def copied(leaf: Any) -> Any:
        return leaf.at[light].set(leaf[heavy]) if leaf.shape[:1] == (size,) else leaf

    # Without noise, copies at one point would never part. So they step aside in opposite
    # directions, which leaves the energy as it is to first order: by the parent's stride, or by
    # enough to outlast rounding.
    parents = state.particles[heavy]
    digits = 100 * float(jnp.finfo(parents.dtype).eps) * jnp.abs(parents)
    aside = normal(step_key(state, "split"), parents) / math.sqrt(parents.shape[1])
    lengths = jnp.maximum(strides[heavy, None], digits)
    aside = state.domain.tangent(parents, mobility.scaled(state, aside * lengths, 0))
    particles = state.particles
    for index, sign in (light, 1), (heavy, -1):
        ends = mobility.keep_frozen(state, parents, state.domain.travel(parents, aside, sign)[0])
        particles = particles.at[index].set(jnp.where(dying[:, None], ends, parents))

    shared = (weights[light] + weights[heavy]) / 2
    weights = weights.at[light].set(shared).at[heavy].set(shared)
    kept = jax.tree.map(copied, {"optimizer_state": state.optimizer_state, "extra": state.extra})
    return state.replace(particles=particles, weights=weights, mass=state.mass, **kept)


def _ratio(a: Array, b: Array) -> Array:
    """a / b, or 0 where b is."""
    usable = b > 1e-18  # its square, in the derivative, is still a normal float32
    return jnp.where(usable, a / jnp.where(usable, b, 1), 0)
