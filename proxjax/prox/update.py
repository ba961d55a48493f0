"""The proximal update as users call it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from proxjax._internal import checks, limits
from proxjax._internal.jit import jitted
from proxjax.hyper import Hyper, Solver, for_step, in_range
from proxjax.prox.fixed_point import solve
from proxjax.prox.kernel import Problem


class ProxInfo(NamedTuple):
    """The solver's `iterations`, and whether it `converged` on valid, finite numbers."""

    iterations: Int[Array, ""]
    converged: Bool[Array, ""]


def prox_update(
    weights: Float[ArrayLike, " N"],
    old: Float[ArrayLike, "N p"],
    new: Float[ArrayLike, "N p"],
    potential: Float[ArrayLike, " N"],
    hyper: Hyper,
    solver: Solver | None = None,
) -> tuple[Float[Array, " N"], ProxInfo]:
    """The weights ρ' = Mᵀ1 of the new cloud, where C_ij = |old_i - new_j|² and M minimises

        ½<C, M> + ε<M, log M> + h<ψ + log(Mᵀ1)/β, Mᵀ1>   subject to   M1 = ρ.

    Mass is conserved. It converges within 300 iterations while βε/h ≥ 0.1; if it does not,
    raise ε to h/β or more.

    >>> x = [[0.0], [1.0]]
    >>> weights, info = prox_update([1, 0], x, x, [0, 0], Hyper(1, 0.1, 1e-3))
    >>> [round(float(w), 4) for w in weights], bool(info.converged)
    ([0.993, 0.007], True)
    """
    cloud = checks.cloud("old", old)
    if isinstance(hyper, Hyper):
        checks.positive("beta", hyper.beta)
    return _update(
        checks.weights("weights", weights, len(cloud)),
        cloud,
        checks.shaped("new", new, cloud.shape),
        checks.shaped("potential", potential, cloud.shape[:1]),
        hyper,
        solver,
    )


@jitted
def _update(
    weights: Array, old: Array, new: Array, potential: Array, hyper: Hyper, solver: Solver | None
) -> tuple[Array, ProxInfo]:
    limits.require_pairs(len(old), "the proximal solver")
    weights, new, potential = checks.cast((weights, new, potential), old.dtype)
    hyper, solver = for_step(hyper, old.dtype), solver or Solver()
    mass, tol = weights.sum(), solver.tolerance(old.dtype)
    max_iters = jnp.asarray(solver.max_iters).astype(jnp.int32)
    end = solve(Problem(weights / mass, old, new, potential, hyper), tol, max_iters)
    sound = _valid(weights, hyper, old, new, potential)
    return mass * jax.nn.softmax(end.log_weights), ProxInfo(
        end.iterations, sound & (end.residual <= tol)
    )


def _valid(weights: Array, hyper: Hyper, *arrays: Array) -> Bool[Array, ""]:
    """The checks on input, as data, for values that are traced."""
    finite = jnp.stack([jnp.isfinite(array).all() for array in (weights, *arrays)])
    regular = (hyper.epsilon > 0) & (hyper.beta < jnp.inf)
    return finite.all() & (weights.min() >= 0) & in_range(hyper) & regular
