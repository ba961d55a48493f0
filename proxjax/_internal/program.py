"""A traced function as a value: its equations, and the arrays that it closed over.

This is the only file that reads JAX's intermediate language, or uses `jax.extend`.
"""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters.partial_eval import dce_jaxpr

LINEAR_IN = {"mul": (0, 1), "div": (0,), "neg": (0,)}  # by the places of their operands
OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
JAX_FOLDER = f"{Path(jax.__file__).parent}{os.sep}"


@jax.tree_util.register_pytree_node_class
class Program:
    """What `trace` returns. Call it as the function, on arguments of the same shapes."""

    def __init__(self, constants: Any, jaxpr: Any, outputs: Any) -> None:
        self.constants, self.jaxpr = constants, jaxpr  # which takes them as its first arguments
        self.outputs = outputs  # the shapes of the result

    def __call__(self, *args: Any) -> Any:
        results = evaluator(self)(*self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

    def holds_refs(self) -> bool:
        return any(isinstance(constant, jax.Ref) for constant in self.constants)

    def tree_flatten(self) -> tuple[Any, tuple]:
        shapes, structure = jax.tree.flatten(self.outputs)
        return self.constants, (self.jaxpr, tuple(shapes), structure)

    @classmethod
    def tree_unflatten(cls, static: tuple, constants: Any) -> "Program":
        jaxpr, shapes, structure = static
        return cls(constants, jaxpr, structure.unflatten(shapes))


def trace(function: Callable[..., Any], *args: Any) -> Program:
    """Trace it afresh, with the values that it reads now."""
    leaves, given = jax.tree.flatten(args)
    returned = []

    # JAX caches traces by the function's identity, so give it one that it has not seen. It also
    # keeps the tree structures that it meets, and a state's holds the user's optimiser or layers.
    def flat(*leaves: Any) -> list[Any]:
        results, structure = jax.tree.flatten(function(*jax.tree.unflatten(given, leaves)))
        returned.append(structure)
        return results

    with jax.disable_jit(False):
        closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*leaves)
    # Up to jax 0.10 a jaxpr with constants is a wrapper; later the two are one class.
    jaxpr = closed if isinstance(closed, core.Jaxpr) else closed.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    # Copied, as the owner may write to a NumPy array later.
    on_device = jax.Array | jax.Ref | jax.core.Tracer
    constants = [c if isinstance(c, on_device) else np.array(c) for c in closed.consts]
    return Program(constants, jaxpr, jax.tree.unflatten(returned.pop(), shapes))


def evaluator(program: Program) -> Callable[..., list[Any]]:
    """A function of the constants and the arguments, which does not keep the constants alive."""
    jaxpr = program.jaxpr
    return lambda *arrays: jax.core.eval_jaxpr(jaxpr, (), *arrays)


current_trace = core.get_opaque_trace_state


def is_eager() -> bool:
    """Whether this call is outside every `jit`, `vmap`, `grad` and `shard_map`."""
    here = current_trace()
    with jax.core.eval_context():
        return here == current_trace()


def largest_array(program: Program) -> int:
    """How many numbers the largest intermediate result holds."""
    results = (v for jaxpr in _within(program.jaxpr) for e in jaxpr.eqns for v in e.outvars)
    return max((math.prod(getattr(v.aval, "shape", ())) for v in results), default=0)


def count_primitive(program: Program, name: str) -> int:
    """How many of its equations are of this kind."""
    return sum(e.primitive.name == name for jaxpr in _within(program.jaxpr) for e in jaxpr.eqns)


def inputs_used(program: Program) -> list[bool]:
    """For each constant and argument, whether the result depends on it."""
    return dce_jaxpr(program.jaxpr, True)[1]


def embedded_arrays(program: Program) -> Iterator[Any]:
    """Those that lie within the equations, as what an inner `jax.jit` closed over does."""
    for jaxpr in _within(program.jaxpr):
        yield from getattr(jaxpr, "consts", ())
        atoms = [*(v for equation in jaxpr.eqns for v in equation.invars), *jaxpr.outvars]
        yield from (v.val for v in atoms if isinstance(v, core.Literal) and v.aval.shape)  # type: ignore[attr-defined]


def users_numbers(program: Program, derivatives: bool) -> Iterator[Any]:
    """The numbers that code outside JAX and proxjax put into its result, in their order of use.

    Without `derivatives`, whatever was evaluated under a `jax.grad` is left out.
    """

    def numbers(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            if not derivatives and "jvp" in str(equation.source_info.name_stack):
                continue
            if not source_info_util.summarize(equation.source_info).startswith(OUR_FOLDER):
                yield from (v.val for v in equation.invars if isinstance(v, core.Literal))
                if equation.primitive.name == "integer_pow":
                    yield equation.params["y"]
            for inner in _inner(equation):
                # JAX's own jitted functions keep the line of whichever code first called them.
                source = inner.debug_info.func_src_info if equation.primitive.name == "jit" else ""
                yield from () if JAX_FOLDER in source else numbers(inner)

    return numbers(dce_jaxpr(program.jaxpr, True)[0])


def _within(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in _inner(equation):
            yield from _within(inner)


def _inner(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        yield from (
            v for v in (value if isinstance(value, tuple) else [value]) if hasattr(v, "eqns")
        )


def split_product(program: Program, varying: int) -> tuple[Program, Program] | None:
    """Two programs whose product is this one, if it has that form: a factor that ignores the last
    `varying` arguments, and one number that holds all their effect."""
    jaxpr = program.jaxpr
    if jaxpr.effects or len(jaxpr.outvars) != 1:
        return None
    affected, made_by, rest = set(jaxpr.invars[-varying:]), {}, []
    for equation in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in affected for v in equation.invars):
            affected.update(equation.outvars)
            made_by.update(dict.fromkeys(equation.outvars, equation))
        else:
            rest.append(equation)
    # Walk back from the result, through operations that are linear in their one affected input.
    number: Any = jaxpr.outvars[0]
    tail: list[Any] = []
    found: Any = None
    while isinstance(number, core.Var) and (equation := made_by.get(number)):
        if tail and getattr(number.aval, "shape", None) == ():
            found = number, tail
        places = [
            i for i, v in enumerate(equation.invars) if isinstance(v, core.Var) and v in affected
        ]
        if len(places) != 1 or places[0] not in LINEAR_IN.get(equation.primitive.name, ()):
            break
        number, tail = equation.invars[places[0]], [equation, *tail]
    if found is None:
        return None
    number, tail = found
    factor = jaxpr.replace(invars=[number, *jaxpr.invars], eqns=rest + tail)
    last = next(i for i, equation in enumerate(jaxpr.eqns) if equation is made_by[number])
    varied = jaxpr.replace(outvars=[number], eqns=jaxpr.eqns[: last + 1])
    scalar = jax.ShapeDtypeStruct((), number.aval.dtype)
    one = np.ones((), scalar.dtype)
    if axes := tuple(sorted(number.aval.manual_axis_type.varying)):  # inside `jax.shard_map`
        one = jax.lax.pcast(one, axes, to="varying")
    return (
        Program([one, *program.constants], factor, program.outputs),
        Program(program.constants, varied, scalar),
    )


def at_root(function: Callable[[Any], Any], square: Any) -> Any:
    """`function(r)` for the one number r = √square, with `square` wherever it would square r.

    A Gaussian then needs no root, nor its derivative a division, which cost a third of its time.
    """
    root = jnp.sqrt(square)
    program = trace(function, root)
    jaxpr = program.jaxpr
    values = dict(zip(jaxpr.invars, [*program.constants, root], strict=True))
    factors = {jaxpr.invars[-1]: jnp.ones_like(root)}  # of the values that are multiples of r

    def read(known: dict, outputs: Any, *equations: Any) -> list[Any]:
        part = jaxpr.replace(invars=list(known), outvars=outputs, eqns=list(equations))
        return jax.core.eval_jaxpr(part, (), *known.values())

    for equation in jaxpr.eqns:
        name, outputs = equation.primitive.name, equation.outvars
        places = [
            i for i, v in enumerate(equation.invars) if isinstance(v, core.Var) and v in factors
        ]
        power = {"mul": 1, "square": 2, "integer_pow": equation.params.get("y")}.get(name, 0)
        if power * len(places) == 2:
            values[outputs[0]] = read(values | factors, outputs, equation)[0] * square
            continue
        if len(places) == 1 and places[0] in LINEAR_IN.get(name, ()):
            factors[outputs[0]] = read(values | factors, outputs, equation)[0]
        values.update(zip(outputs, read(values, outputs, equation), strict=True))
    return read(values, jaxpr.outvars)[0]
