"""The two ways in which public functions are compiled.

A `jitted` function follows JAX's rules, and knows a plain function by its identity. One that is
traced `afresh` reads at every call the values that its functions have then. Inside either kind
both are plain functions, so that JAX's cache never stands between a run and its own functions.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from proxjax._internal import executables, meshes
from proxjax._internal.functions import TRACED, Function, combine, partition
from proxjax._internal.program import is_eager, trace

Params = ParamSpec("Params")
T = TypeVar("T")

_inside = contextvars.ContextVar("inside", default=False)
_kept: contextvars.ContextVar[dict | None] = contextvars.ContextVar("kept", default=None)
_nothing = jax.jit(lambda: None)


class jitted(Generic[Params, T]):
    """`jax.jit`, for arguments that may be functions. All but their arrays and floats is static."""

    def __init__(self, function: Callable[Params, T]) -> None:
        @functools.wraps(function, updated=())
        def traced(*args: Any, **named: Any) -> T:
            args, named = _each(_release, args, named)
            return _inline(functools.partial(function, **named), args)

        functools.update_wrapper(self, function, updated=())
        self._traced, self._jit = traced, jax.jit(traced)

    def __call__(self, *args: Params.args, **named: Params.kwargs) -> T:
        return self._apply(self._traced if _inside.get() else self._jit, args, named)

    def trace(self, *args: Any, **named: Any) -> jax.stages.Traced:
        return self._apply(self._jit.trace, args, named)

    def lower(self, *args: Any, **named: Any) -> jax.stages.Lowered:
        return self.trace(*args, **named).lower()

    def eval_shape(self, *args: Any, **named: Any) -> Any:
        return self._apply(self._jit.eval_shape, args, named)

    def clear_cache(self) -> None:
        self._jit.clear_cache()  # type: ignore[attr-defined]

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    @staticmethod
    def _apply(function: Callable[..., Any], args: tuple, named: dict[str, Any]) -> Any:
        args, named = _each(_pack, args, named)
        return function(*args, **named)


@jax.tree_util.register_pytree_node_class
class _Packed(Function):
    """An argument that `jax.jit` would not take as it is."""


def _pack(value: Any) -> Any:
    kinds = (*TRACED, jax.ShapeDtypeStruct)
    plain = all(isinstance(leaf, kinds) for leaf in jax.tree.leaves(value))
    return value if plain else _Packed(*partition(value, kinds))


def _release(value: Any) -> Any:
    return value.value if isinstance(value, _Packed) else value


def _each(change: Callable[[Any], Any], args: tuple, named: dict[str, Any]) -> tuple[tuple, dict]:
    return tuple(map(change, args)), {name: change(value) for name, value in named.items()}


def afresh(function: Callable[..., T]) -> Callable[..., T]:
    """The function, traced at every call, and compiled only if that gives a new program."""

    @functools.wraps(function)
    def call(*args: Any) -> T:
        if _inside.get() or jax.config.jax_disable_jit:
            return _inline(function, args)
        return prepare(function, *args)(*args)

    return call


class Call:
    """A function as it was when this was made, to be called on any arrays of the same types."""

    def __init__(self, function: Callable[..., Any], args: tuple) -> None:
        self._function = function
        self._executable: executables.Executable | None = None
        if jax.config.jax_disable_jit:  # the user's functions must then meet no tracer
            self.outputs = _inline(function, args)
            return
        arrays, skeleton = partition(args, TRACED)
        self.program = trace(lambda *arrays: _inline(function, combine(arrays, skeleton)), *arrays)
        self.outputs = self.program.outputs

    def __call__(self, *args: Any) -> Any:
        if jax.config.jax_disable_jit:
            return _inline(self._function, args)
        arrays = partition(args, TRACED)[0]
        if not is_eager():  # a shared program has another call's derivative and batching rules
            return jax.tree.map(jnp.asarray, self.program(*arrays))
        try:
            results = self.executable(*args).run(*self.program.constants, *arrays)
        except FloatingPointError:  # from `jax.debug_nans`: meet it again where it arises
            with jax.disable_jit():
                self(*args)
            raise
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

    def executable(self, *args: Any) -> executables.Executable:
        if self._executable is None:
            arrays, name = partition(args, TRACED)[0], self._function.__name__.lstrip("_")
            self._executable = executables.find(self.program, arrays, name)
        return self._executable


def prepare(function: Callable[..., Any], *args: Any) -> Call:
    """Trace it now, unless this is within `unchanging` and it was traced there before."""
    if (kept := _kept.get()) is None or not is_eager():
        return Call(function, args)
    arrays, skeleton = partition(args, TRACED)
    # JAX gives the same empty trace for as long as its settings and caches stay as they are.
    key = function, skeleton, tuple(map(jax.typeof, arrays)), _nothing.trace().jaxpr
    if (call := kept.get(key)) is None:
        if len(kept) >= executables.MAX_KEPT:
            kept.clear()
        call = kept[key] = Call(function, args)
    return call


@contextlib.contextmanager
def unchanging(kept: dict) -> Iterator[None]:
    """For a caller that knows its functions not to change while it holds `kept`.

    Each kind of call is then traced once, and stored there.
    """
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)


def _inline(function: Callable[..., T], args: tuple) -> T:
    if jax.config.jax_disable_jit or jax.config.jax_debug_nans:  # JAX may pass them unconverted
        arrays, skeleton = partition(args, TRACED)
        args = combine(map(jnp.asarray, arrays), skeleton)
    token = _inside.set(True)
    try:
        # Unless told otherwise, GPUs and TPUs round float32 products to TF32 or bfloat16.
        with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
            return meshes.on_auto_axes(function, args)
    finally:
        _inside.reset(token)
