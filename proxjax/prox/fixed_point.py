"""The Sinkhorn-like iteration, and its implicit derivative.

With ℓ(s) the logarithm of the weights received under the log-scaling s, and κ = βε/h, the update
solves s = -ℓ(s)/κ up to a constant, by s <- α(s - ℓ) with α = 1/(1 + κ).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from proxjax._internal.meshes import vary
from proxjax._internal.xla import hidden, when_cheap
from proxjax.hyper import Hyper
from proxjax.prox import kernel
from proxjax.prox.kernel import Problem

MAX_LOG_DRIFT = 15  # how far s may move before the kernel is exponentiated again
LEAST_EXACT_LOG = -46  # a log-weight below this may have lost terms to underflow
LOG_OF_ZERO = -69  # the first guess at the log of a weight of 0


class Iterate(NamedTuple):
    scaling: Float[Array, " N"]  # the next s
    log_weights: Float[Array, " N"]
    residual: Float[Array, ""]
    iterations: Int[Array, ""]


def _stiffness(hyper: Hyper) -> Array:
    """1/κ."""
    return hyper.step_size / hyper.epsilon / hyper.beta


@jax.custom_jvp
def solve(problem: Problem, tol: Array, max_iters: Array) -> Iterate:
    stiffness = _stiffness(problem.hyper)
    alpha, complement = 1 / (1 + 1 / stiffness), 1 / (1 + stiffness)

    def unfinished(now: Iterate) -> Array:
        return (now.residual > tol) & (now.iterations < max_iters)

    def with_one_kernel(start: Iterate) -> Iterate:
        """Iterate on an offset u from the start, by matrix-vector products alone."""
        # Or XLA would hoist the distances out of this loop, at the cost of a second N × N array.
        same, start = hidden((problem, start))
        apply = kernel.transport(same, start.scaling)
        first = jnp.log(apply(jnp.ones_like(start.scaling)))
        first = when_cheap(
            first.min() < LEAST_EXACT_LOG, lambda: kernel.log_received(same, start.scaling), first
        )
        pivot = jnp.argmax(first)  # fixes the constant where digits matter most
        base = start.scaling - start.scaling[pivot]

        def assess(u: Array, log_weights: Array, iterations: Array) -> Iterate:
            change = -complement * (base + u) - alpha * log_weights
            change -= change[pivot]
            # The weights can stand still while wrong, so compare them with what s asks for.
            wanted = jax.nn.softmax(log_weights + change / jnp.maximum(alpha, complement))
            residual = jnp.abs(jax.nn.softmax(log_weights) - wanted).sum()
            return Iterate(u + change, log_weights, residual, iterations + 1)

        def iterate(now: Iterate) -> Iterate:
            u = now.scaling
            received = jnp.where(first < LEAST_EXACT_LOG, first, jnp.log(apply(jnp.exp(u))))
            return assess(u, u + received, now.iterations)

        end = lax.while_loop(
            lambda now: unfinished(now) & (jnp.abs(now.scaling).max() < MAX_LOG_DRIFT),
            iterate,
            assess(jnp.zeros_like(base), first, start.iterations),
        )
        return end._replace(scaling=base + end.scaling)

    # This start is the answer if the weights do not change.
    guess = jnp.maximum(jnp.log(problem.weights), LOG_OF_ZERO)
    unknown = jnp.full((), jnp.inf, guess.dtype)
    start = Iterate(stiffness * (guess.max() - guess), guess, unknown, jnp.zeros((), jnp.int32))
    return lax.while_loop(unfinished, with_one_kernel, vary(start, (problem, tol, max_iters)))


@solve.defjvp
def _solve_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Iterate, Iterate]:
    """Differentiate m = received(s) and s = -log(m)/κ at the solution, not the iterations."""
    problem, tol, _ = primals
    end = solve(*primals)
    ones = jnp.ones_like(end.scaling)
    stiffness, d_stiffness = jax.jvp(_stiffness, (problem.hyper,), (tangents[0].hyper,))
    direct = -d_stiffness * end.log_weights
    _, pushed = jax.jvp(
        lambda problem, s: kernel.transport(problem, s)(ones),
        (problem, end.scaling),
        (tangents[0], direct),
    )
    apply = kernel.transport(problem, end.scaling)
    root = jnp.exp(jnp.maximum(end.log_weights, LEAST_EXACT_LOG) / 2)

    def operator(y: Array) -> Array:
        """In y = dm/√m the system is symmetric, with eigenvalues in [1, 1 + 1/κ]."""
        return y + stiffness * (y + jax.jvp(apply, (ones,), (y / root,))[1] / root)

    def invert(operator: Any, y: Array) -> Array:
        return jax.scipy.sparse.linalg.cg(operator, y, tol=tol, maxiter=1000)[0]

    d_log = lax.custom_linear_solve(operator, pushed / root, invert, symmetric=True) / root
    no_count: Any = np.zeros((), jax.dtypes.float0)
    return end, Iterate(direct - stiffness * d_log, d_log, jnp.zeros_like(tol), no_count)
