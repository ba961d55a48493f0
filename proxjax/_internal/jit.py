"""How the public functions are compiled.

`jax.jit` knows a function by its identity, so it misses a changed global and recompiles an equal
lambda. Here a call is traced again unless all that its functions can read is as it was, and the
compilation is keyed on the traced program.
"""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax
from jax.extend import backend, core
from jax.sharding import NamedSharding, PartitionSpec

from proxjax._internal import closures, functions
from proxjax._internal.program import Code, Program, trace

Params = ParamSpec("Params")
T = TypeVar("T")

TRACED = (*functions.ARRAYS, float)
MAX_MEMOS = 256
_tracing = contextvars.ContextVar("tracing", default=False)


class Compiled(Generic[Params, T]):
    """`jax.jit` for arguments that hold functions, on any kind of mesh, at full precision.

    Arrays and floats in positional arguments are traced. Everything else is static.
    """

    def __init__(self, function: Callable[Params, T]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    def __call__(self, *args: Params.args, **static: Params.kwargs) -> T:
        if _tracing.get():  # the outer program is about to be compiled
            return self._inline(args, static)
        arrays, skeleton = functions.partition(args, TRACED)
        return self._freeze(arrays, skeleton, static).run(arrays)

    def freeze(self, *args: Params.args, **static: Params.kwargs) -> "Frozen":
        """The call with its functions as they are now, to be repeated on other arrays."""
        return self._freeze(*functions.partition(args, TRACED), static)

    def _inline(self, args: tuple, static: dict[str, Any]) -> T:
        # GPUs and TPUs would otherwise round float32 products to TF32 or bfloat16.
        with jax.default_matmul_precision("highest"):
            return _on_auto_axes(functools.partial(self.function, **static), args)

    def _freeze(self, arrays: list[Any], skeleton: tuple, static: dict[str, Any]) -> "Frozen":
        options = tuple([(name, functions.Static(value)) for name, value in static.items()])
        types = tuple(map(jax.typeof, arrays))
        kind = (self, skeleton, options, types, _settings())
        memo = _memos.get(kind)
        if memo and memo.marks == closures.snapshot(closures.reachable(memo.roots)):
            return memo.frozen

        def flat(*arrays: Any) -> T:
            return self._inline(functions.combine(arrays, skeleton), static)

        token = _tracing.set(True)
        try:
            frozen = Frozen(trace(flat, *arrays, name=self.function.__name__.lstrip("_")))
        finally:
            _tracing.reset(token)
        roots = list(_changeable([skeleton, options]))
        found = closures.reachable(roots)  # only now, as tracing may have filled a cache
        if (marks := closures.snapshot(found)) is not None and not frozen.program.holds_tracers():
            _memos.put(kind, _Memo(frozen, roots, found, marks))
        return frozen


compiled = Compiled


class Frozen:
    """One traced call of a compiled function."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._structure: Any = jax.tree.structure(program.outputs)

    def __call__(self, *args: Any) -> Any:
        return self.run(functions.partition(args, TRACED)[0])

    def run(self, arrays: list[Any]) -> Any:
        executable = _executable(self.program.code, _settings())
        return self._structure.unflatten(executable(*self.program.constants, *arrays))


class _Memo(NamedTuple):
    """The last trace of one kind of call, and what to look at to know that it still holds."""

    frozen: Frozen
    roots: list[Any]
    found: list[Any]  # kept alive, as `marks` holds their identities
    marks: Any


class _Memos:
    """The latest few."""

    def __init__(self) -> None:
        self._entries: dict[tuple, _Memo] = {}
        self._lock = threading.Lock()
        self.get, self.cache_clear = self._entries.get, self._entries.clear

    def put(self, kind: tuple, memo: _Memo) -> None:
        with self._lock:
            self._entries[kind] = memo
            if len(self._entries) > MAX_MEMOS:
                del self._entries[next(iter(self._entries))]


def _changeable(value: Any) -> Any:
    """The parts of some pytree metadata that could read another value at the next call."""
    if isinstance(value, functions.Static):
        yield from _changeable(value.value)
    elif isinstance(value, jax.tree_util.PyTreeDef):
        yield from _changeable([value.node_data(), value.children()])
    elif type(value) in (tuple, list):
        for item in value:
            yield from _changeable(item)
    elif not isinstance(value, closures.SCALARS) and not _is_fixed(value):
        yield value


def _is_fixed(value: Any) -> bool:
    found = closures.reachable([value])
    return all(
        isinstance(item, closures.SCALARS) or callable(item) and _is_library_code(item)
        for item in found
    )


def _is_library_code(value: Any) -> bool:
    return hasattr(value, "__module__") and closures.in_library(value)


_memos = _Memos()
backend.register_backend_cache(_memos, "proxjax's traces")  # for `jax.clear_caches`


@functools.lru_cache(maxsize=256)
def _executable(code: Code, settings: tuple) -> Callable[..., list[Any]]:
    """`settings` only keys the cache: the equations carry them, but their digest does not."""

    def evaluate(*arrays: Any) -> list[Any]:
        return code.evaluate(*arrays)

    evaluate.__name__ = evaluate.__qualname__ = code.name
    return jax.jit(evaluate)


def _settings() -> tuple:
    """Those of JAX's settings that change a trace."""
    config: Any = jax.config
    return (
        config.jax_enable_x64,
        config.jax_numpy_dtype_promotion,
        config.jax_numpy_rank_promotion,
        config.jax_default_prng_impl,
        config.jax_threefry_partitionable,
        jax.sharding.get_abstract_mesh(),
    )


def is_eager() -> bool:
    """Whether this call is outside every `jit`, `vmap` and `grad`."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return here == core.get_opaque_trace_state()


def mesh_of(tree: Any) -> Any:
    """The abstract mesh that the arrays lie on, or None."""
    meshes = (jax.typeof(array).sharding.mesh for array in functions.partition(tree)[0])
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _on_auto_axes(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Let XLA partition the work, so that no operation here has to name its sharding."""
    mesh = mesh_of(args)
    if mesh is None or not mesh.explicit_axes:
        return function(*args)
    whole = NamedSharding(mesh, PartitionSpec())
    inputs = [jax.typeof(array) for array in functions.partition(args[0])[0]]
    layouts = {a.shape: NamedSharding(mesh, a.sharding.spec) for a in reversed(inputs)}
    arrays, skeleton = functions.partition(args, TRACED)
    with jax.sharding.use_abstract_mesh(mesh):
        flat = jax.jit(lambda *arrays: function(*functions.combine(arrays, skeleton)))
        shapes = jax.eval_shape(jax.sharding.auto_axes(flat, out_sharding=whole), *arrays)
        # A state comes back laid out as it went in.
        outputs = jax.tree.map(lambda leaf: layouts.get(leaf.shape, whole), shapes)
        return jax.sharding.auto_axes(flat, out_sharding=outputs)(*arrays)
