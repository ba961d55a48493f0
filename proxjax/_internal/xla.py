"""Every workaround for XLA, each with its reason, and each only on the backend that needs it.

A branch costs a CPU almost nothing. On a GPU it waits for the host, as does each trip of a loop
of unknown length, so there both sides are computed where that is cheap.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from proxjax._internal.meshes import vary, zeros
from proxjax._internal.program import trace

T = TypeVar("T")

MAX_CHEAP = 4096  # particles whose pairs should take an accelerator less time than a branch


def by_backend(*, cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """Chosen when the program is lowered, so that one made for another device is right too."""
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def on_cpu() -> bool:
    """For the choices that set shapes, which cannot wait until then."""
    return jax.default_backend() == "cpu"


@jax.custom_batching.custom_vmap
def any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The identity; under `vmap`, one unbatched flag that says whether any lane's is set."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_lane(jnp.any(flags)), False


def select(flag: Bool[Array, "*lanes"], chosen: T, otherwise: T) -> T:
    """`jnp.where` over pytrees, with the flag on their leading axes."""

    def one(a: Any, b: Any) -> Array:
        return jnp.where(jnp.expand_dims(flag, range(jnp.ndim(flag), jnp.ndim(a))), a, b)

    return jax.tree.map(one, chosen, otherwise)


def when(flag: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `flag`, else `otherwise`.

    A batched `lax.cond` runs both branches. This one computes only if some lane needs it.
    """
    chosen = trace(lambda: select(flag, compute(), otherwise))
    return lax.cond(any_lane(flag), chosen, lambda: jax.tree.map(vary, otherwise, chosen.outputs))


def when_cheap(flag: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`when`, for work that takes an accelerator less time than the wait to skip it."""
    compute = trace(compute)
    return by_backend(
        cpu=lambda: when(flag, compute, otherwise),
        accelerator=lambda: select(flag, compute(), otherwise),
    )


def when_for(particles: int) -> Callable[..., Any]:
    """The one of those two that suits a pass over a cloud of this size."""
    return when_cheap if particles <= MAX_CHEAP else when


def unfused(compute: Callable[[], T]) -> T:
    """`compute()`, stored before it is used.

    XLA on a CPU does not vectorise a fused loop that pads or transposes, which can make it five
    times slower. It fuses across an optimisation barrier, but not across a branch.
    """
    program = trace(compute)

    def stored() -> T:
        always = lax.optimization_barrier(True)
        return lax.cond(always, program, lambda: jax.tree.map(zeros, program.outputs))

    return by_backend(cpu=stored, accelerator=program)


def hidden(value: T) -> T:
    """The value, kept from XLA's optimisers: they neither fold it nor hoist what depends on it."""
    # Inside `jax.shard_map`, one barrier in jax 0.10 would make all its operands vary alike.
    if len({jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(value)}) > 1:
        return jax.tree.map(lax.optimization_barrier, value)
    return lax.optimization_barrier(value)


def largest(scores: Float[Array, "*rows N"], count: int) -> Array:
    """The indices of each row's highest scores, or of all if there are no more than `count`."""
    # A CPU sorts the whole array unless it is in float32, or if it merges a later slice in.
    scores = lax.stop_gradient(scores).astype(jnp.float32)
    return hidden(lax.top_k(scores, min(count, scores.shape[-1]))[1])


@jax.jit
def matvec(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, where one of them is a vector.

    A CPU never rounds its operands, and asking it not to makes this ten times slower in jax 0.12.
    """
    if jax.__version_info__ < (0, 11):
        return jnp.matmul(a, b, precision="highest")
    return by_backend(
        cpu=functools.partial(jnp.matmul, a, b, precision="default"),
        accelerator=functools.partial(jnp.matmul, a, b, precision="highest"),
    )


def squared_norms(a: Float[Array, "N p"]) -> Float[Array, " N"]:
    """A CPU's reductions take several times as long as its matrix-vector products."""
    return matvec(a * a, jnp.ones(a.shape[1], a.dtype))
