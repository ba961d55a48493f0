"""The settings of a step, and grids of them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from proxjax._internal import checks, limits

Range = tuple[Callable[[Any], Any], str]
POSITIVE: Range = (lambda v: (v > 0) & (v < np.inf), "positive and finite")
NON_NEGATIVE: Range = (lambda v: (v >= 0) & (v < np.inf), "non-negative and finite")
RANGES: dict[str, Range] = {
    "beta": (lambda v: v > 0, "positive"),
    "step_size": POSITIVE,
    "epsilon": NON_NEGATIVE,  # the default is 0 at β = ∞
    "weight_decay": NON_NEGATIVE,
    "noise_scale": NON_NEGATIVE,
    "friction": NON_NEGATIVE,
}
GRID_BYTES = 40  # that `grid` holds at once for each setting and axis


def _leaf(name: str, value: Any) -> Any:
    # One type for 1, 1.0 and jnp.float32(1), so that no new value causes a new trace.
    array = checks.numbers(name, value)
    if (seen := checks.visible(array)) is None:
        return jnp.asarray(array, float)
    seen = seen.astype(float)
    too_large = np.abs(seen) > float(np.finfo(jax.dtypes.canonicalize_dtype(float)).max)
    return np.where(too_large, np.copysign(np.inf, seen), seen)


class Hyper(eqx.Module):
    """The hyperparameters of a step. All are array leaves, so new values do not recompile.

    Args:
        beta: inverse temperature β; `inf` is the flow without noise.
        step_size: time step h.
        epsilon: entropic regularisation ε of the proximal update. None means 10h/β. `step` holds
            it between a quarter of the noise's variance and the whole.
        weight_decay: λ in the penalty λ|θ|²/2, which is added to the potential.
        noise_scale: factor on the Euler–Maruyama noise; 0 turns it off.
        friction: γ, for `kinetic_step`. None means 1.
        extra: numbers by name, for a step of one's own.
    """

    beta: Array
    step_size: Array
    epsilon: Array
    weight_decay: Array
    noise_scale: Array
    friction: Array | None
    extra: dict[str, Array]
    # Whether ε may be under the noise's variance. Only then does `step` compile a solver.
    narrow: bool = eqx.field(static=True, repr=False)

    def __init__(
        self,
        beta: ArrayLike,
        step_size: ArrayLike,
        epsilon: ArrayLike | None = None,
        weight_decay: ArrayLike = 0.0,
        noise_scale: ArrayLike = 1.0,
        *,
        friction: ArrayLike | None = None,
        extra: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self.beta = _checked("beta", beta)
        self.step_size = _checked("step_size", step_size)
        self.weight_decay = _checked("weight_decay", weight_decay)
        self.noise_scale = _checked("noise_scale", noise_scale)
        self.friction = None if friction is None else _checked("friction", friction)
        self.extra = {name: _leaf(name, value) for name, value in (extra or {}).items()}
        if epsilon is None:
            self.epsilon, self.narrow = _leaf("epsilon", 10 * self.step_size / self.beta), False
        else:
            self.epsilon = _checked("epsilon", epsilon, POSITIVE)
            narrow = checks.visible(self.epsilon < self.noise_variance)
            self.narrow = narrow is None or bool(narrow.any())

    @property
    def noise_variance(self) -> Array:
        """s² = noise_scale² · 2h/β: what one step's noise adds to each coordinate's variance."""
        return self.noise_scale**2 * (2 * self.step_size / self.beta)

    def replace(self, **changes: Any) -> "Hyper":
        """A copy with some arguments changed. Its ε stays as it is, unless that is one of them."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "narrow"]
        values: dict[str, Any] = {name: getattr(self, name) for name in names} | changes
        if self.narrow or "epsilon" in changes:
            return Hyper(**values)
        del values["epsilon"]
        fresh = Hyper(**values)
        return eqx.tree_at(lambda hyper: hyper.epsilon, fresh, self.epsilon)


def _checked(name: str, value: Any, allowed: Range | None = None) -> Any:
    leaf = _leaf(name, value)
    checks.require(name, leaf, *(allowed or RANGES[name]))
    return leaf


def for_step(hyper: Hyper, dtype: Any) -> Hyper:
    """One setting, in the particles' dtype."""
    if not isinstance(hyper, Hyper):
        raise TypeError(
            f"hyper must be a Hyper, got a {type(hyper).__name__}; "
            "only run, sweep and train take schedules"
        )
    if shapes := [leaf.shape for leaf in jax.tree.leaves(hyper) if jnp.ndim(leaf)]:
        raise ValueError(f"hyper must hold scalars, got shape {shapes[0]}; use sweep for a grid")
    return checks.cast(hyper, dtype)


def in_range(hyper: Hyper) -> Bool[Array, ""]:
    """What `Hyper` checks, for values that were traced when it was built."""
    return functools.reduce(jnp.logical_and, (test(v) for _, v, (test, _) in ranges(hyper)))


def ranges(hyper: Hyper) -> list[tuple[str, Any, Range]]:
    """Each setting's name, value and range."""
    given = [(name, getattr(hyper, name), allowed) for name, allowed in RANGES.items()]
    return [entry for entry in given if entry[1] is not None]


def grid(**axes: Any) -> Hyper:
    """The Cartesian product of `Hyper`'s arguments, last keyword fastest, on a leading axis.

    Each entry of `extra` is an axis too.

    >>> grid(beta=[1, 2], step_size=0.1, weight_decay=[0, 1]).beta.tolist()
    [1.0, 1.0, 2.0, 2.0]
    """

    def axis(name: str, value: Any) -> Any:
        values = _leaf(name, value)
        if values.ndim > 1 or values.size == 0:
            raise ValueError(f"{name} must be a number or a non-empty list, got {values.shape}")
        return values.reshape(-1)

    lists: dict[tuple[bool, str], Any] = {}
    for name, value in axes.items():
        if value is not None:
            own = name == "extra"
            lists |= {(own, k): axis(k, v) for k, v in (value if own else {name: value}).items()}
    size = math.prod(map(len, lists.values()))
    needs = {f"grid has too many settings, {size:,}": size * (len(lists) + 2) * GRID_BYTES}
    limits.require_memory(needs, on_host=True)
    indices = np.indices([len(values) for values in lists.values()]).reshape(len(lists), -1)
    columns: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for ((own, name), values), index in zip(lists.items(), indices, strict=True):
        columns[own][name] = values[index]
    ones = np.ones(indices.shape[1])
    return jax.tree.map(lambda leaf: leaf * ones, Hyper(**columns[False], extra=columns[True]))


class Solver(eqx.Module):
    """When the proximal solver stops.

    Args:
        tol: bound on the residual, an L1 distance between weights of mass 1. None means 1e-5 in
            float32 and 1e-12 in float64.
        max_iters: iterations after which it gives up, with `converged` false.
    """

    tol: Array | None
    max_iters: Array

    def __init__(self, tol: ArrayLike | None = None, max_iters: ArrayLike = 1000) -> None:
        self.tol = None if tol is None else _checked("tol", tol, NON_NEGATIVE)
        self.max_iters = _checked("max_iters", max_iters, (lambda v: v >= 1, "at least 1"))

    def tolerance(self, dtype: Any) -> Array:
        default = 1e-12 if dtype == jnp.float64 else 1e-5
        return jnp.asarray(default if self.tol is None else self.tol, dtype)
