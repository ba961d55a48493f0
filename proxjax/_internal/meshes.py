"""Follow the sharding of the inputs, on each kind of mesh axis: automatic, explicit and manual."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from proxjax._internal import functions
from proxjax._internal.program import trace

T = TypeVar("T")


def mesh_of(tree: Any) -> Any:
    """The abstract mesh that the arrays lie on, or None."""
    meshes = (jax.typeof(array).sharding.mesh for array in functions.partition(tree)[0])
    return next((mesh for mesh in meshes if not mesh.empty), None)


def on_auto_axes(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Let XLA partition the work, so that no operation here has to name its sharding."""
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    whole = NamedSharding(mesh, PartitionSpec())
    inputs = [jax.typeof(array) for array in functions.partition(args[0])[0]]
    layouts = {a.shape: NamedSharding(mesh, a.sharding.spec) for a in reversed(inputs)}
    arrays, skeleton = functions.partition(args, functions.TRACED)
    with jax.sharding.use_abstract_mesh(mesh):
        flat = jax.jit(lambda *arrays: function(*functions.combine(arrays, skeleton)), inline=True)
        shapes = jax.eval_shape(jax.sharding.auto_axes(flat, out_sharding=whole), *arrays)
        # A state comes back laid out as it went in.
        outputs = jax.tree.map(lambda leaf: layouts.get(leaf.shape, whole), shapes)
        return jax.sharding.auto_axes(flat, out_sharding=outputs)(*arrays)


def vary(tree: T, like: Any) -> T:
    """The tree, typed as differing between devices wherever a leaf of `like` does.

    Inside `jax.shard_map` a loop must start with the types that it ends with, and two branches
    must agree on theirs. Anywhere else this does nothing.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(like)))

    def cast(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def vary_for(function: Callable[[T], Any], tree: T) -> T:
    """The tree, varying as `function(tree)` does.

    Inside `jax.shard_map`, JAX sums a gradient over the devices if they share its argument. Each
    would then feel the others' data, so what is differentiated must be typed as its own.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return vary(tree, trace(function, tree).outputs) if manual else tree


def alike(*trees: Any) -> tuple[Any, ...]:
    """Each varying wherever any does, for a user's function that may differentiate in them."""
    return vary(trees, trees)


def per_device(energy: Callable[..., T]) -> Callable[..., T]:
    """`vary_for`, on an energy's arguments and on its own arrays."""

    @functools.wraps(energy)
    def own(*args: Any, **named: Any) -> T:
        args, named = vary_for(lambda both: energy(*both[0], **both[1]), (args, named))
        return energy(*args, **named)

    return own


def zeros(like: Any, shape: tuple[int, ...] | None = None) -> jax.Array:
    """`jnp.zeros_like` for an array or its `ShapeDtypeStruct`, which varies as that does."""
    return vary(jnp.zeros(like.shape if shape is None else shape, like.dtype), like)


def _varying_axes(value: Any) -> frozenset:
    return jax.typeof(value).manual_axis_type.varying
