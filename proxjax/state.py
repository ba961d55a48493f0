"""What one step hands to the next, and what it reports."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, UInt32

from proxjax._internal import checks, limits, optimizers
from proxjax._internal.functions import Function
from proxjax._internal.jit import afresh, jitted
from proxjax.domains import Domain

S = TypeVar("S")

# Far from 0: fold_in(key, 0) is split(key)[0], which the user may have drawn the particles from.
SEED_STREAM = 0x70726F78


class Anchor(NamedTuple):
    """An earlier cloud, and a lower bound on the distance between any two of its particles."""

    particles: Float[Array, "N p"]
    gap: Float[Array, ""]


class Extra(eqx.Module):
    """What steps keep between calls, by name: `state.extra["velocity"]`."""

    entries: dict[str, PyTree]
    # A run fills in missing entries before its first step, so `in` would mislead.
    __iter__ = None

    def __getitem__(self, name: str) -> PyTree:
        if name not in self.entries:
            raise KeyError(
                f"state.extra has no {name!r}; give it to init as `extra`, "
                "or read it with state.extra.get(name, like=...)"
            )
        return self.entries[name]

    def get(self, name: str, *, like: PyTree) -> PyTree:
        """The entry; or zeros shaped as `like`, if no step has stored it yet."""
        return self.entries[name] if name in self.entries else jax.tree.map(jnp.zeros_like, like)


class State(eqx.Module):
    """A weighted cloud. Build it with `init`.

    Attributes:
        particles, weights: θ, and the masses ρ.
        step: how many steps have been taken.
        mass: the sum of the weights.
        free_mass: whether `conic_step` may change that sum.
        extra: what steps keep between calls, such as velocities.
        domain: where the particles live.
        mobility: how fast each coordinate moves, or None for 1 in all.
        optimizer, optimizer_state: the transformation of the drift, if there is one.
        seed: the source of `step_key` and `step_noise`.
        resolved: whether the last `reweigh` found the cloud dense enough to move weight.
        anchor: lets `paper_step` prove that a solve can be skipped.
        pending_kick: the time for which `kinetic_step` still owes the velocities a force.
        other_neuron: whether it was trained with a neuron other than `tanh_neuron`.
    """

    particles: Float[Array, "N p"]
    weights: Float[Array, " N"]
    step: Int[Array, ""]
    mass: Float[Array, ""]
    free_mass: Bool[Array, ""]
    extra: Extra
    domain: Domain
    optimizer: Function | None
    optimizer_state: Any
    seed: UInt32[Array, " 4"]
    resolved: Bool[Array, ""]
    anchor: Anchor
    pending_kick: Float[Array, ""]
    other_neuron: Bool[Array, ""]
    mobility: Float[Array, " p"] | None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({"mobility": None} | fields)  # which a pickle from before 0.6.0 lacks

    def replace(self, **changes: Any) -> "State":
        """A copy with these fields changed. A dict for `extra` is merged into the old entries.

        `mass` follows new weights, unless it is given too.
        """
        if "weights" in changes and "mass" not in changes:
            changes["mass"] = jnp.asarray(changes["weights"]).sum(axis=-1)
        if changes.get("mobility") is not None:
            changes["mobility"] = jnp.asarray(changes["mobility"], self.particles.dtype)
        if isinstance(changes.get("extra"), Mapping):
            changes["extra"] = Extra({**self.extra.entries, **changes["extra"]})
        return dataclasses.replace(self, **changes)


class StepInfo(NamedTuple):
    """What a step reports.

    Attributes:
        risk: the energy before the step, without the penalty.
        iterations: of the proximal solver; 0 if it was skipped.
        converged: false if the solver gave up, or anything is not finite or out of range.
        skipped: whether the weights were left as they were.
        extra: arrays by name, from a step of one's own.
    """

    risk: Float[Array, ""]
    iterations: Any = 0
    converged: Any = True
    skipped: Any = True
    extra: dict[str, Array] | None = None


def init(
    key: PRNGKeyArray,
    particles: Float[ArrayLike, "N p"],
    weights: Float[ArrayLike, " N"] | None = None,
    mass: ArrayLike = 1.0,
    *,
    optimizer: optax.GradientTransformation | None = None,
    domain: Domain | None = None,
    extra: Mapping[str, PyTree] | None = None,
    free_mass: bool = False,
    mobility: Float[ArrayLike, " p"] | None = None,
) -> State:
    """The state at step 0.

    Args:
        key: the source of all the run's randomness.
        particles: one row of parameters a neuron. Their dtype is the run's.
        weights: their masses; uniform by default, and scaled to sum to `mass`.
        mass: the total weight, which every step keeps.
        optimizer: a transformation T of the drift, θ' = θ - h T(g) + noise, such as
            `optax.scale_by_adam()`. It holds neither a learning rate nor a minus sign.
        domain: a `Box`, `Periodic` or `Sphere`; by default all of space.
        extra: first values for `state.extra`, such as {"velocity": v}.
        free_mass: let `conic_step` learn the total weight, starting from `mass`.
        mobility: a factor m ≥ 0 on the time step of each coordinate, which leaves the Gibbs law
            as it is. One of 0 never changes, and no step passes mass between its values.
    """
    cloud = checks.cloud("particles", particles)
    checks.finite("particles", cloud)
    if weights is not None:
        weights = checks.weights("weights", weights, len(cloud))
    mass = checks.shaped("mass", mass, ())
    checks.positive("mass", mass)
    if not isinstance(domain := Domain() if domain is None else domain, Domain):
        raise TypeError(f"domain must be a Box, Periodic or Sphere, got {domain!r}")
    domain = domain.fitted(cloud)
    entries = jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, jax.Array) else checks.numbers("extra", leaf),
        dict(extra or {}),
        is_leaf=lambda node: isinstance(node, list),
    )
    arguments = (
        checks.key(key),
        weights,
        mass,
        Function.of(optimizer),
        domain,
        entries,
        checks.shaped("free_mass", free_mass, ()) != 0,
        None if mobility is None else _checked_mobility(mobility, domain, cloud.shape[1]),
    )
    state, direction = (_init_plainly if optimizer is None else _init_afresh)(cloud, *arguments)
    if (seen := checks.visible(direction)) is not None and seen < 0:
        raise ValueError(
            "optimizer must keep the gradient's sign, since the step applies -step_size: use "
            "optax.scale_by_adam() for optax.adam(lr), and optax.ema(m) for optax.sgd(lr, m)"
        )
    return state


def _checked_mobility(value: Any, domain: Domain, columns: int) -> Any:
    mobility = checks.floats("mobility", value)
    mobility = checks.shaped("mobility", mobility, (columns,)) if mobility.ndim else mobility
    checks.non_negative("mobility", mobility)
    on = domain.on_sphere(columns)
    if mobility.ndim:
        wanted = "the same in all the coordinates of a sphere"
        checks.require("mobility", mobility, lambda v: ~on | (v == v[on.argmax()]), wanted)
    return mobility


def _init(
    particles: Array,
    key: Array,
    weights: Any,
    mass: Any,
    optimizer: Any,
    domain: Domain,
    extra: Any,
    free_mass: Array,
    mobility: Any,
) -> tuple[State, Array]:
    given, particles, dtype = particles, domain.project(particles), particles.dtype
    if mobility is not None:
        on = domain.on_sphere(particles.shape[1])
        mobility = jnp.broadcast_to(mobility.astype(dtype), on.shape)
        # Where `init` cannot see that it differs over a sphere, steps fail.
        mobility = jnp.where(on & (mobility != mobility[on.argmax()]), jnp.nan, mobility)
        labels = (mobility == 0) & ~on  # which a period must not wrap onto each other
        particles = jnp.where(labels[None], given, particles)
    weights = jnp.ones(len(particles), dtype) if weights is None else weights.astype(dtype)
    weights, mass = weights / weights.max(), mass.astype(dtype)  # the sum cannot overflow
    held, optimizer_state, direction = None, None, jnp.ones(())
    if (optimizer := optimizer.value) is not None:
        held, optimizer_state = optimizers.start(optimizer, particles)
        direction = optimizers.direction(optimizer, particles)
        mass = jnp.where(direction < 0, jnp.nan, mass)  # where `init` cannot see it, steps fail
    state = State(
        particles=particles,
        weights=mass * weights / weights.sum(),
        step=jnp.zeros((), jnp.int32),
        mass=mass,
        free_mass=free_mass,
        extra=Extra(checks.cast(extra, dtype)),
        domain=domain,
        optimizer=held,
        optimizer_state=optimizer_state,
        seed=jax.random.bits(jax.random.fold_in(key, SEED_STREAM), (4,), jnp.uint32),
        resolved=jnp.array(False),
        anchor=Anchor(particles, jnp.zeros((), dtype)),
        pending_kick=jnp.zeros((), dtype),
        other_neuron=jnp.array(False),
        mobility=mobility,
    )
    return state, direction


_init_plainly, _init_afresh = jitted(_init), afresh(_init)


def without_optimizer(state: State) -> State:
    """For a jitted reading, which would compile again for each new optimiser."""
    return state.replace(optimizer=None, optimizer_state=None) if state.optimizer else state


def is_cloud(node: Any) -> bool:
    return isinstance(node, State)


def clouds_in(tree: Any) -> list[State]:
    """The state itself, or those of a deep network."""
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_cloud) if is_cloud(leaf)]


def map_clouds(change: Callable[[State], State], tree: S) -> S:
    """The state, or a deep network, with each cloud changed."""
    return jax.tree.map(
        lambda node: change(node) if is_cloud(node) else node, tree, is_leaf=is_cloud
    )


def require_state(state: Any) -> None:
    if not isinstance(state, State):
        advice = ""
        if hasattr(state, "clouds"):
            advice = "; a deep network takes step_fn=deep.step, and deep.predict"
        elif getattr(state, "dtype", None) == "object":
            advice = "; from a study over sizes, select one size first"
        raise TypeError(f"state must come from init, got a {type(state).__name__}{advice}")


def over_lanes(function: Callable[[S], Any], state: S) -> Any:
    """`function` of one state, or of each in a batch."""
    if state.step.ndim == 0:  # type: ignore[attr-defined]
        return function(state)
    results = jax.lax.map(lambda lane: over_lanes(function, lane), state)
    remedy = "state has too many lanes for so many rows or points; take some at a time"
    limits.require_memory({remedy: limits.size_in_bytes(results)})
    return results
