"""The settings of a step, and grids of them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from proxjax import checks


def _leaf(name: str, value: Any) -> Any:
    # One type for 1, 1.0 and jnp.float32(1), so that no new value causes a new trace.
    array = checks.numbers(name, value)
    seen = checks.visible(array)
    return jnp.asarray(array, float) if seen is None else seen.astype(float)


class Hyper(eqx.Module):
    """The hyperparameters of a step. All are array leaves, so new values never recompile.

    Args:
        beta: inverse temperature β.
        step_size: time step h.
        epsilon: entropic regularisation ε of the proximal update. None means 10h/β.
        weight_decay: λ in the penalty λ|θ|²/2, which is added to the potential.
        noise_scale: factor on the Euler–Maruyama noise; 0 turns it off.
    """

    beta: Array
    step_size: Array
    epsilon: Array
    weight_decay: Array
    noise_scale: Array

    def __init__(
        self,
        beta: ArrayLike,
        step_size: ArrayLike,
        epsilon: ArrayLike | None = None,
        weight_decay: ArrayLike = 0.0,
        noise_scale: ArrayLike = 1.0,
    ) -> None:
        self.beta = _leaf("beta", beta)
        self.step_size = _leaf("step_size", step_size)
        checks.positive("beta", self.beta)
        checks.positive("step_size", self.step_size)
        default = 10 * self.step_size / self.beta
        self.epsilon = _leaf("epsilon", default if epsilon is None else epsilon)
        self.weight_decay = _leaf("weight_decay", weight_decay)
        self.noise_scale = _leaf("noise_scale", noise_scale)
        checks.positive("epsilon", self.epsilon)
        checks.non_negative("weight_decay", self.weight_decay)
        checks.non_negative("noise_scale", self.noise_scale)


def for_step(hyper: Hyper, dtype: Any) -> Hyper:
    """One setting, in the particles' dtype."""
    if not isinstance(hyper, Hyper):
        raise TypeError(f"hyper must be a Hyper, got {hyper!r}; only run and sweep take schedules")
    if shapes := [leaf.shape for leaf in jax.tree.leaves(hyper) if jnp.ndim(leaf)]:
        raise ValueError(f"hyper must hold scalars, got shape {shapes[0]}; use sweep for a grid")
    return checks.cast(hyper, dtype)


def in_range(hyper: Hyper) -> Bool[Array, ""]:
    """What `Hyper` checks, for values that were traced when it was built."""
    strict = jnp.stack([hyper.beta, hyper.step_size, hyper.epsilon])
    loose = jnp.stack([hyper.weight_decay, hyper.noise_scale])
    return jnp.all(jnp.isfinite(strict) & (strict > 0)) & jnp.all(loose >= 0)


def grid(**axes: Any) -> Hyper:
    """The Cartesian product of `Hyper`'s arguments, last keyword fastest, on a leading axis.

    >>> grid(beta=[1, 2], step_size=0.1, weight_decay=[0, 1]).beta.tolist()
    [1.0, 1.0, 2.0, 2.0]
    """
    values = {name: _leaf(name, axis) for name, axis in axes.items() if axis is not None}
    for name, axis in values.items():
        if axis.ndim > 1 or axis.size == 0:
            raise ValueError(f"{name} must be a number or a non-empty list, got shape {axis.shape}")
    sizes = [axis.size for axis in values.values()]
    indices = np.indices(sizes).reshape(len(sizes), -1)
    columns = {name: values[name].reshape(-1)[i] for name, i in zip(values, indices, strict=True)}
    ones = np.ones(indices.shape[1])
    return jax.tree.map(lambda leaf: leaf * ones, Hyper(**columns))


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
        self.tol = None if tol is None else _leaf("tol", tol)
        self.max_iters = _leaf("max_iters", max_iters)
        if self.tol is not None:
            checks.non_negative("tol", self.tol)
        checks.require("max_iters", self.max_iters, lambda v: v >= 1, "at least 1")

    def tolerance(self, dtype: Any) -> Array:
        default = 1e-12 if dtype == jnp.float64 else 1e-5
        return jnp.asarray(default if self.tol is None else self.tol, dtype)
