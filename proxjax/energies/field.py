"""A cloud's field, ψ and ∇ψ at points that are not its own, for an energy that is any function.

Such a function may tell particles apart by their index, as two species do. Nothing declares that,
so it is tested for, wherever the answer would depend on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from proxjax._internal.program import inputs_used, trace
from proxjax._internal.xla import select

AGREEMENT = 0.01  # of the largest value; two orders of summation differ by far less

Evaluated = Callable[[Array, Array, PRNGKeyArray], Any]


class Field(NamedTuple):
    """The `potential` ψ and its `gradient` ∇ψ, at some points."""

    potential: Float[Array, " M"]
    gradient: Float[Array, "M p"]

    @classmethod
    def of(cls, sums: Float[Array, "M 1+p"]) -> "Field":
        """From one table of both."""
        return cls(sums[:, 0], sums[:, 1:])


class Dependence(NamedTuple):
    """Whether ψ depends on the weights, as under an interaction; and on the key."""

    interacting: bool
    random: bool


def dependence(energy: Evaluated, particles: Array, weights: Array, key: Array) -> Dependence:
    program = trace(lambda *both: energy(particles, *both)[1:], weights, key)
    return Dependence(*inputs_used(program)[-2:])


def tells_apart(energy: Evaluated, particles: Array, weights: Array, key: Array) -> Bool[Array, ""]:
    """Whether the particles would feel something else if they were numbered otherwise."""
    shifted = energy(jnp.roll(particles, 1, axis=0), jnp.roll(weights, 1), key)[1:]
    return _differ(energy(particles, weights, key)[1:], [jnp.roll(a, -1, axis=0) for a in shifted])


def field_of_function(
    energy: Evaluated,
    particles: Float[Array, "N p"],
    weights: Float[Array, " N"],
    key: PRNGKeyArray,
    points: Float[Array, "M p"],
    movers: Int[Array, " M"] | None,
) -> Field:
    """From the points as more particles, of weight 0. It is NaN if they disturb the others."""
    if movers is not None and not dependence(energy, particles, weights, key).interacting:
        _, potential, gradient = energy(particles.at[movers].set(points), weights, key)
        return Field(potential[movers], gradient[movers])
    own = energy(particles, weights, key)[1:]
    # An odd number, so that an energy that goes by even and odd indices shows too.
    added = points if len(points) % 2 else jnp.concatenate([points, points[:1]])
    cloud = jnp.concatenate([added, particles]), jnp.pad(weights, (len(added), 0))
    try:
        joined = energy(*cloud, key)[1:]
    except (TypeError, ValueError) as error:
        raise ValueError(
            "energy must take any number of particles and treat them all alike, for its field to "
            f"be known at other points; with {len(cloud[0])} it said: {error}"
        ) from error
    # ψ is defined up to a constant, which a Sinkhorn solver chooses anew for each cloud.
    joined = joined[0] + weights @ (own[0] - joined[0][len(added) :]) / weights.sum(), joined[1]
    field = Field(*(a[: len(points)] for a in joined))
    disturbed = _differ(own, [a[len(added) :] for a in joined])
    return select(disturbed, Field(*(jnp.nan * a for a in field)), field)


def _differ(first: Any, second: Any) -> Bool[Array, ""]:
    pairs = zip(first, second, strict=True)
    return jnp.stack([jnp.abs(a - b).max() > AGREEMENT * jnp.abs(a).max() for a, b in pairs]).any()
