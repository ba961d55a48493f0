"""Share one compilation among traces that lower to the same text."""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from proxjax._internal import hosts
from proxjax._internal.program import Program, embedded_arrays, evaluator, inputs_used

MAX_KEPT, MAX_KEPT_LARGE = 256, 4
LARGE = 2**20  # bytes of text and of embedded arrays, which a kept executable holds on to
CALLS_PYTHON = re.compile("callback|host_transfer")  # the text does not say which function
MAIN = re.compile(r"func public @main.*")


class Executable(NamedTuple):
    """A jitted function of a program's constants and arguments, and a hash of that program."""

    run: Callable[..., list[Any]]
    digest: str


def find(program: Program, arrays: list[Any], name: str) -> Executable:
    """An earlier executable that computes the same, or else a new one.

    Either is a `jax.jit`, so JAX compiles it again for other devices or settings.
    """
    evaluate = evaluator(program)
    evaluate.__name__ = evaluate.__qualname__ = name
    run = jax.jit(evaluate)
    text = run.lower(*program.constants, *arrays).as_text()
    # The text drops the arguments that go unused, without saying which. From jax 0.12 it also
    # has an argument marked "jax.const" in place of each large embedded array.
    used, embedded = inputs_used(program), list(embedded_arrays(program))
    contents = "".join([text, str(used), *map(hosts.digest, embedded)])
    new = Executable(run, hashlib.sha256(contents.encode()).hexdigest())
    main = MAIN.findall(text)[0]
    marked = main.count("jax.const")
    accounted_for = marked <= len(embedded) and main.count("%arg") == marked + sum(used)
    if CALLS_PYTHON.search(text) or not accounted_for:
        return new
    # The text cannot tell a key from its words, nor a weak type from a strong one.
    values = [*program.constants, *arrays, *jax.tree.leaves(program.outputs)]
    # An earlier trace still reads its own NumPy arrays, which their owner may have changed.
    mutable = [id(array) for array in embedded if not isinstance(array, jax.Array)]
    shelf = _large if len(text) + sum(array.nbytes for array in embedded) > LARGE else _usual
    return shelf(new.digest, *map(jax.typeof, values), *mutable).setdefault("first", new)


_usual, _large = (functools.lru_cache(n)(lambda *key: {}) for n in (MAX_KEPT, MAX_KEPT_LARGE))
