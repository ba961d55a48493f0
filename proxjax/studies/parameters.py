"""Give each of a study's functions the parameters that it names."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from proxjax._internal.jit import Call
from proxjax._internal.program import Program


def named_by(function: Any, names: Iterable[str]) -> list[str]:
    """Those of the names that it takes by keyword."""
    if not callable(function):
        return []
    own = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    return [name for name in names if takes_all or name in own]


def given(function: Any, values: Mapping[str, Any]) -> Any:
    """The function with the values that it names filled in; or its result, if it needs no more."""
    if not (names := named_by(function, values)):
        return function
    filled = functools.partial(function, **{name: values[name] for name in names})
    try:
        inspect.signature(filled).bind()
    except TypeError:
        return filled
    return filled()


def program_of(function: Callable[..., Any], *args: Any) -> Program:
    with jax.disable_jit(False):
        return Call(function, args).program


def traceable(first_step: Callable[..., Any], values: Mapping[str, Any], state: Any) -> list[str]:
    """The parameters that may be traced: not a size, nor one that Python or NumPy must read."""

    def works(names: list[str]) -> bool:
        try:
            program_of(first_step, {name: np.asarray(values[name]) for name in names}, state)
        except Exception:  # if it has another cause, the run will meet it again
            return False
        return True

    if not values or works(list(values)):
        return list(values)
    chosen: list[str] = []
    for name in values:
        chosen += [name] * works([*chosen, name])
    return chosen
