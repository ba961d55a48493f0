"""Judge a lattice's forces by the sum over pairs, at a few probes.

That sum is a Monte Carlo estimate of the mean field, with a standard error of its own.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from proxjax._internal import blocks
from proxjax._internal.xla import matvec, unfused
from proxjax.domains import Domain
from proxjax.energies.profile import Profile
from proxjax.energies.radial_pairs import Group, table

MAX_ERRORS = 4  # standard errors, that the lattice may miss at any probe
# What it may miss in all, as a share of the pairs' forces' lengths. A kink needs more room, since
# the lattice leaves out the noise of the pairs near it; and for a pole that noise has no bound.
SMOOTH_SHARE, KINKED_SHARE = 0.01, 0.1
CORE = 1 / 8  # of a cell; unsoftened, the nearest pairs' noise could hide any error


def is_wrong(
    profile: Profile,
    domain: Domain,
    spacing: Float[Array, ""],
    side: int,
    sources: Group,
    probes: Group,
    gradient: Float[Array, "M p"],
    slack: Float[Array, " M"],
) -> Bool[Array, ""]:
    """For the lattice's `gradient` at the probes, each of which may also miss by its `slack`."""

    def softened(squares: Array, own: Array) -> Array:
        return profile.pulls(jnp.maximum(squares, (CORE * spacing) ** 2), own)

    def block(rows: Group, weights: Array) -> tuple[Array, Array, Array]:
        pulls, columns = table(softened, domain, probes, rows), unfused(lambda: rows.points.T)
        terms = [
            pulls * domain.difference(probes.points[:, k, None], column[None], k)
            for k, column in enumerate(columns)
        ]
        squares = functools.reduce(jnp.add, (term * term for term in terms))
        total = jnp.stack([matvec(term, weights) for term in terms], axis=1)
        return total, matvec(jnp.sqrt(squares), jnp.abs(weights)), matvec(squares, weights**2)

    exact, lengths, variance = blocks.sum_rows(block, sources, sources.weights, 4 * len(slack))
    missed = jnp.maximum(jnp.linalg.norm(gradient - exact, axis=1) - slack, 0)
    allowed = jnp.where(profile.has_kink(spacing, side), KINKED_SHARE, SMOOTH_SHARE) * lengths.sum()
    unresolved = (missed.sum() > allowed) & ~profile.has_pole(spacing)
    return unresolved | (missed > MAX_ERRORS * jnp.sqrt(variance)).any()
