"""How the public functions are compiled, and a branch that survives `vmap`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool

Params = ParamSpec("Params")
T = TypeVar("T")


def compiled(function: Callable[Params, T]) -> Callable[Params, T]:
    """`jax.jit` with static keyword arguments, for any kind of mesh, at full precision.

    Positional arguments are traced; plain functions among them are allowed.
    """

    @functools.partial(jax.jit, static_argnums=0)
    @functools.wraps(function)
    def traced(static: tuple[tuple[str, Any], ...], *args: Any) -> T:
        # GPUs and TPUs would otherwise round float32 products to TF32 or bfloat16.
        with jax.default_matmul_precision("highest"):
            return _on_auto_axes(functools.partial(function, **dict(static)), args)

    @functools.wraps(function)
    def call(*args: Params.args, **static: Params.kwargs) -> T:
        return traced(tuple(static.items()), *map(as_pytree, args))

    return call


def as_pytree(value: Any) -> Any:
    """A plain function as a pytree with no leaves; anything else as it is."""
    bare = callable(value) and jax.tree_util.all_leaves([value])
    return jax.tree_util.Partial(value) if bare else value


def mesh_of(tree: Any) -> Any:
    """The abstract mesh that the arrays lie on, or None."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _on_auto_axes(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Let XLA partition the work, so that no operation here has to name its sharding."""
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    whole = NamedSharding(mesh, PartitionSpec())
    inputs = [jax.typeof(leaf) for leaf in jax.tree.leaves(args[0])]
    layouts = {a.shape: NamedSharding(mesh, a.sharding.spec) for a in reversed(inputs)}
    with jax.sharding.use_abstract_mesh(mesh):
        function = jax.jit(function)
        shapes = jax.eval_shape(jax.sharding.auto_axes(function, out_sharding=whole), *args)
        # A state comes back laid out as it went in.
        outputs = jax.tree.map(lambda leaf: layouts.get(leaf.shape, whole), shapes)
        return jax.sharding.auto_axes(function, out_sharding=outputs)(*args)


@jax.custom_batching.custom_vmap
def any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The identity; under `vmap`, one unbatched flag that says whether any lane's is set."""
    return flag


@any_lane.def_vmap
def _any_lane_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_lane(jnp.any(flags)), False


def when(flag: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `flag`, else `otherwise`.

    A batched `lax.cond` runs both branches. This one computes only if some lane needs it.
    """

    def select() -> T:
        return jax.tree.map(lambda a, b: jnp.where(flag, a, b), compute(), otherwise)

    return lax.cond(any_lane(flag), select, lambda: otherwise)


def unfused(compute: Callable[[], Array]) -> Array:
    """`compute()`, stored before it is used.

    XLA on a CPU does not vectorise a fused loop that pads or transposes, which can make it five
    times slower. It fuses across an optimisation barrier, but not across a branch.
    """
    compute = jax.jit(compute)
    blank = jax.eval_shape(compute)
    return lax.cond(lax.optimization_barrier(True), compute, lambda: jnp.zeros_like(blank))


@jax.jit
def matvec(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, where one of them is a vector.

    A CPU never rounds its operands, and asking it not to makes this six times slower in jax 0.12.
    """
    return lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(jnp.matmul, precision="default"),
        default=functools.partial(jnp.matmul, precision="highest"),
    )
