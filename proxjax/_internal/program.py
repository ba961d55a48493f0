"""A traced function as a value: its equations, and the arrays that it closed over.

This is the only file that reads JAX's intermediate language.
"""

import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from proxjax._internal import hosts

# Derivative and batching rules that have not been traced, and labels.
IGNORED_PARAMETERS = frozenset(
    {"bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees", "rule", "name"}
)
LINEAR_IN = {"mul": (0, 1), "div": (0,), "neg": (0,)}  # by the places of their operands


class Code:
    """Equations with no constants of their own. Two are equal if they compute the same."""

    def __init__(self, jaxpr: Any, name: str) -> None:
        self.jaxpr, self.name = jaxpr, name

    @functools.cached_property
    def digest(self) -> str:
        return _digest(self.jaxpr, portable=False, known={})

    def portable_digest(self) -> str:
        """A digest that holds from one process to the next, while the libraries stay the same."""
        return _digest(self.jaxpr, portable=True, known={})

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.digest == other.digest

    def evaluate(self, *arrays: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, (), *arrays)


@jax.tree_util.register_pytree_node_class
class Program:
    """What `trace` returns. Call it as the function, on arguments of the same shapes."""

    def __init__(self, constants: Any, code: Code, outputs: Any) -> None:
        self.constants, self.code = constants, code
        self.outputs = outputs  # the shapes of the result

    def __call__(self, *args: Any) -> Any:
        results = self.code.evaluate(*self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

    def holds_tracers(self) -> bool:
        return any(isinstance(constant, jax.core.Tracer) for constant in self.constants)

    def tree_flatten(self) -> tuple[Any, tuple]:
        shapes, structure = jax.tree.flatten(self.outputs)
        return self.constants, (self.code, tuple(shapes), structure)

    @classmethod
    def tree_unflatten(cls, static: tuple, constants: Any) -> "Program":
        code, shapes, structure = static
        return cls(constants, code, structure.unflatten(shapes))


def trace(function: Callable[..., Any], *args: Any, name: str = "traced") -> Program:
    """Trace it afresh, with the values that it reads now."""
    # JAX caches traces by the function's identity, so give it one that it has not seen.
    closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    jaxpr = _open(closed)
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    # Copied, as the owner may write to a NumPy array later.
    constants = [c if isinstance(c, jax.Array) else np.array(c) for c in closed.consts]
    return Program(constants, Code(jaxpr, name), outputs)


def largest_array(program: Program) -> int:
    """How many numbers the largest intermediate result holds."""

    def sizes(jaxpr: Any) -> Iterator[int]:
        for equation in jaxpr.eqns:
            yield from (math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars)
        for inner in core.subjaxprs(jaxpr):
            yield from sizes(inner)

    return max(sizes(program.code.jaxpr), default=0)


def split_product(program: Program, varying: int) -> tuple[Program, Program] | None:
    """Two programs whose product is this one, if it has that form: a factor that ignores the last
    `varying` arguments, and one number that holds all their effect."""
    jaxpr = program.code.jaxpr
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
    one, name = np.ones((), number.aval.dtype), program.code.name
    scalar = jax.ShapeDtypeStruct((), one.dtype)
    return (
        Program([one, *program.constants], Code(factor, name), program.outputs),
        Program(program.constants, Code(varied, name), scalar),
    )


def _open(jaxpr: Any) -> Any:
    # Up to jax 0.10 a jaxpr with constants is a wrapper; later the two are one class.
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def _digest(closed: Any, portable: bool, known: dict[int, str]) -> str:
    if id(closed) in known:
        return known[id(closed)]
    jaxpr, numbers = _open(closed), {}  # type: ignore[var-annotated]

    def define(variable: Any) -> str:
        numbers[variable] = len(numbers)
        return _describe_type(variable.aval)

    def use(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return _describe_type(atom.aval), describe(np.asarray(atom.val))
        return numbers[atom]

    def describe(value: Any) -> Any:
        if isinstance(value, core.Jaxpr) or hasattr(value, "eqns"):
            return _digest(value, portable, known)
        if isinstance(value, tuple | list):
            return [describe(item) for item in value]
        if isinstance(value, frozenset | set):
            return sorted(map(repr, value))
        if isinstance(value, jax.core.Tracer):
            return id(value)
        if hasattr(value, "__array__"):
            small = isinstance(value, np.ndarray) and value.size == 1
            return value.tobytes() if small else hosts.digest(value)
        return re.sub(r" at 0x\w+", "", repr(value)) if portable else repr(value)

    lines: list[Any] = [describe(list(getattr(closed, "consts", ())))]
    lines.append([define(variable) for variable in (*jaxpr.constvars, *jaxpr.invars)])
    for equation in jaxpr.eqns:
        parameters = [
            (name, describe(value))
            for name, value in sorted(equation.params.items())
            if name not in IGNORED_PARAMETERS
        ]
        inputs, outputs = list(map(use, equation.invars)), list(map(define, equation.outvars))
        lines.append((equation.primitive.name, parameters, inputs, outputs))
    lines.append(list(map(use, jaxpr.outvars)))
    known[id(closed)] = hashlib.sha256(repr(lines).encode()).hexdigest()
    return known[id(closed)]


_describe_type = functools.lru_cache(maxsize=4096)(str)
