"""An interaction that depends on distance alone."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal import checks, limits
from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.xla import matvec
from proxjax.domains import Domain
from proxjax.energies import bulk, pairs, radial_pairs
from proxjax.energies.base import OnLattice, Variation, current_domain, scalar, unless_coarse
from proxjax.energies.field import Field
from proxjax.energies.profile import Profile, profile_of
from proxjax.energies.radial_lattice import on_lattice
from proxjax.energies.radial_pairs import Group

LEAST_LATTICE = 8
COPIES = 6  # of the padded lattice, that a convolution holds at once


class Radial(OnLattice):
    """The energy ½∬k(‖u - v‖) dρ dρ. By default every pair is summed exactly.

    The distance is that of the state's domain: the short way round a torus, or a sphere's chord.

    Args:
        k: a function of one distance. Particles at one point exert no force on each other, and if
            k is infinite at 0 they add no energy.
        lattice: if given, the field is found on a lattice with this many nodes a side, in time
            linear in N. It is for one to three dimensions. Where it proves too coarse, the energy's
            value is NaN, and so a step's `converged` is false.
        batch_size: if given, each particle meets this many partners, drawn anew at each step.
    """

    _k: Function
    lattice: int | None = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)

    def __init__(
        self,
        k: Callable[[Array], Array],
        *,
        lattice: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        if lattice is not None and batch_size is not None:
            raise ValueError(
                f"give lattice or batch_size, not both; got {lattice} and {batch_size}"
            )
        self._k = hold("k", k, "one distance")
        self.lattice = None if lattice is None else checks.count("lattice", lattice, LEAST_LATTICE)
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)

    @property
    def k(self) -> Callable[[Array], Array]:
        return self._k.value

    @property
    def has_lattice(self) -> bool:
        return self.lattice is not None

    def numbers_held(self, columns: int) -> int:
        return COPIES * (2 * (self.lattice or 0)) ** columns

    @per_device
    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        cloud = radial_pairs.group(jnp.asarray(particles), jnp.asarray(weights))
        field, fine = self._field(cloud, cloud, key)
        return Variation(unless_coarse(fine, matvec(cloud.weights, field.potential) / 2), *field)

    @per_device
    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, points: Array, movers: Any
    ) -> Field:
        """For `proxjax.field`."""
        labels = jnp.full(len(points), -1) if movers is None else movers
        targets = Group(points, jnp.zeros_like(points[:, 0]), labels.astype(jnp.int32))
        field, fine = self._field(radial_pairs.group(particles, weights), targets, key)
        # A sampler has just checked this cloud's own field.
        return field if movers is not None else unless_coarse(fine, field)

    def _field(self, cloud: Group, targets: Group, key: PRNGKeyArray) -> tuple[Field, Any]:
        """And whether the lattice, if there is one, was fine enough."""
        (size, columns), domain = cloud.points.shape, current_domain()
        profile = profile_of(functools.partial(scalar, "k", self.k), cloud.points.dtype)
        if self.lattice is not None:
            bulk.require_few_columns("a lattice", columns, "; use batch_size instead")
            held = self.numbers_held(columns) * cloud.points.dtype.itemsize
            limits.require_memory({"lattice is too large": held})
            return on_lattice(profile, domain, self.lattice, cloud, targets)
        if self.batch_size is not None and self.batch_size < size:
            W = functools.partial(_between, profile, domain)
            diagonal = pairs.Diagonal(
                jnp.array(False), profile.at_zero, jnp.ones_like(profile.at_zero)
            )
            clouds = cloud.points, cloud.weights, targets.points
            return pairs.of_a_batch(W, diagonal, *clouds, key, self.batch_size), True
        if targets is cloud:
            return radial_pairs.among(profile, domain, cloud), True
        return radial_pairs.at_points(profile, domain, cloud, targets), True


def _between(profile: Profile, domain: Domain, u: Array, v: Array) -> Array:
    gap = domain.difference(u, v, slice(None))
    return profile.values(jnp.sum(gap * gap))
