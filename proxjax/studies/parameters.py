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


def given(name: str, function: Any, values: Mapping[str, Any], own: str = "") -> Any:
    """Its result for the values that it names; or a function of its `own` argument, if it has that.

    One that names none of them is returned as it is.
    """
    if not (names := named_by(function, values)):
        return function
    filled = functools.partial(function, **{key: values[key] for key in names})
    missing = [
        key
        for key, p in inspect.signature(filled).parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if not missing and own in ("", "step"):
        return filled()
    if len(missing) == 1 and own and (missing == [own] or own != "step"):
        return lambda value: filled(**{missing[0]: value})
    wanted = f"{own} and parameters" if own else "only `seed` and parameters"
    raise ValueError(f"{name} must take {wanted}, got {inspect.signature(function)}")


def python_numbers(axis: np.ndarray) -> list[Any]:
    """Integers if all are whole, as a size that was rounded is."""
    whole = axis.dtype.kind == "f" and np.all((np.abs(axis) < 2**31) & (axis == axis.round()))
    return (axis.astype(int) if whole else axis).tolist()


def program_of(function: Callable[..., Any], *args: Any) -> Program:
    with jax.disable_jit(False):
        return Call(function, args).program


def traceable(first_step: Callable[..., Any], values: Mapping[str, Any], state: Any) -> list[str]:
    """The parameters that may be traced: not a size, nor one that Python or NumPy must read."""

    def works(names: list[str]) -> bool:
        try:
            program_of(first_step, {name: np.asarray(values[name], float) for name in names}, state)
        except Exception:  # if it has another cause, the run will meet it again
            return False
        return True

    if not values or works(list(values)):
        return list(values)
    chosen: list[str] = []
    for name in values:
        chosen += [name] * works([*chosen, name])
    return chosen
