"""Any Equinox module as a neuron."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal import checks, limits


@dataclasses.dataclass(frozen=True)
class ModuleNeuron:
    """An Equinox module as a neuron, its parameters being the particle. See `module_cloud`."""

    tree: Any
    leaves: tuple[Any, ...]  # a ShapeDtypeStruct stands for each parameter

    def __call__(self, theta: Float[Array, " p"], x: Any) -> Array:
        return self.module(theta)(x)

    def module(self, theta: Float[Array, " p"]) -> Any:
        """The module that a particle stands for."""
        size = sum(leaf.size for leaf in self.leaves if isinstance(leaf, jax.ShapeDtypeStruct))
        if len(theta) != size:
            raise ValueError(f"particles must have {size} columns, got {len(theta)}")
        leaves, start = [], 0
        for leaf in self.leaves:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                leaf, start = (
                    theta[start : start + leaf.size].reshape(leaf.shape),
                    start + leaf.size,
                )
            leaves.append(leaf.array if isinstance(leaf, _Buffer) else leaf)
        return self.tree.unflatten(leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class _Buffer:
    """An array that is no parameter, such as a mask, made hashable."""

    array: Any


def module_cloud(
    make: Callable[[PRNGKeyArray], Any], key: PRNGKeyArray, num_particles: int
) -> tuple[Float[Array, "N p"], ModuleNeuron]:
    """Particles and their neuron, from a function that builds an Equinox module from a key.

    >>> make = lambda key: eqx.nn.MLP(3, "scalar", 4, 1, key=key)
    >>> particles, neuron = module_cloud(make, jax.random.key(0), 50)
    >>> particles.shape
    (50, 21)
    """
    size = checks.count("num_particles", num_particles)
    each = limits.size_in_bytes(eqx.filter_eval_shape(make, key))
    limits.require_memory({"num_particles is too large": 2 * size * each})
    keys = jax.random.split(key, size)
    leaves, tree = jax.tree.flatten(eqx.filter_vmap(make)(keys))
    columns, template = [], []
    for leaf in leaves:
        if eqx.is_inexact_array(leaf):
            columns.append(leaf.reshape(len(keys), -1))
            leaf = jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)
        elif eqx.is_array(leaf):
            if (leaf != leaf[:1]).any():
                raise ValueError("make must give the same integer and boolean arrays for every key")
            leaf = _Buffer(leaf[0])
        template.append(leaf)
    if not columns:
        raise ValueError("make must give a module that has floating-point parameters")
    return jnp.concatenate(columns, axis=1), ModuleNeuron(tree, tuple(template))
