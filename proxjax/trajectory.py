"""Many steps as one XLA program."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from proxjax import checks
from proxjax.hyper import Hyper, Solver
from proxjax.state import StepInfo
from proxjax.steps import step
from proxjax.tracing import compiled

S = TypeVar("S")
Schedule = Callable[[Array], Hyper]
StepFunction = Callable[..., tuple[Any, StepInfo]]

FLAT_SCAN = 128  # a longer scan is nested, so that its gradient stores about 2√length states


class History(NamedTuple):
    """One entry for each window of `every` steps, and one for a remainder.

    Attributes:
        step: the step count at the window's end.
        risk: the energy before its last step.
        iterations: the most that any of its steps took.
        converged: whether all of them did.
        skipped: whether all of them were.
        record: `record(state)` at its end, or None.
    """

    step: Int[Array, " T"]
    risk: Float[Array, " T"]
    iterations: Int[Array, " T"]
    converged: Bool[Array, " T"]
    skipped: Bool[Array, " T"]
    record: Any


def run(
    state: S,
    energy: Any,
    hyper: Hyper | Schedule,
    num_steps: int,
    *,
    step_fn: StepFunction = step,
    solver: Solver | None = None,
    every: int = 1,
    record: Callable[[S], Any] | None = None,
) -> tuple[S, History]:
    """Take `num_steps` steps in one compiled, differentiable `lax.scan`.

    It never raises for a failed step: look at `history.converged`, or use `train`.

    Args:
        state: from `init`, or from an earlier run, which then goes on bit for bit.
        energy: a `Risk`, a `Potential`, or a function like them.
        hyper: a `Hyper`, or a function from the step number to one.
        num_steps: how many more steps to take.
        step_fn: `step`, `paper_step`, `langevin_step`, `deep.step`, or a function like them.
        solver: when the proximal solver stops.
        every: steps for each entry of the history.
        record: a function of the state, whose values go in `history.record`.
    """
    count, shape = windows(num_steps, every)
    return scan_steps(state, energy, hyper, solver, record, count, step_fn=step_fn, **shape)


def windows(num_steps: int, every: int) -> tuple[int, dict[str, Any]]:
    """The checked number of steps, and the `entries` and `every` that cover them."""
    count = checks.count("num_steps", num_steps, least=0)
    every = min(checks.count("every", every), max(count, 1))
    return count, {"entries": math.ceil(count / every), "every": every}


@compiled
def scan_steps(
    state: Any,
    energy: Any,
    hyper: Any,
    solver: Solver | None,
    record: Callable[[Any], Any] | None,
    count: Any,
    *,
    step_fn: StepFunction,
    entries: int,
    every: int | None,
) -> tuple[Any, History]:
    """`run`, where the number of steps is traced, and at most `entries * every`.

    With `every` None there is one window, of any length, and no gradient.
    """
    # XLA must not see the count, or it would fuse a lone step with its surroundings and round
    # differently: a run in pieces would no longer equal the whole.
    count = lax.optimization_barrier(count)

    @jax.jit  # traced once, for the shapes and for the loop
    def one_step(state: Any) -> tuple[Any, StepInfo]:
        return step_fn(state, energy, hyper(state.step) if callable(hyper) else hyper, solver)

    def merged_step(state: Any, so_far: StepInfo) -> tuple[Any, StepInfo]:
        state, info = one_step(state)
        return state, merge(so_far, info)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(one_step, state)[1])
    blank = blank._replace(converged=jnp.array(True), skipped=jnp.array(True))

    def window(state: Any, entry: Array) -> tuple[Any, History]:
        due = count if every is None else jnp.minimum(every, count - entry * every)

        def next_step(carry: tuple[Any, StepInfo], k: Array) -> tuple[Any, None]:
            return lax.cond(k < due, merged_step, lambda *same: same, *carry), None

        if every is None:
            state, info = lax.fori_loop(0, count, lambda k, c: next_step(c, k)[0], (state, blank))
        else:
            (state, info), _ = _scan(next_step, (state, blank), every)
        recorded = None if record is None else record(state)
        return state, History(step=state.step, record=recorded, **info._asdict())

    return _scan(window, state, entries)


def merge(earlier: Any, later: Any) -> Any:
    """The report on two stretches of steps together. It never hides a failure."""
    most = earlier.iterations + (later.iterations - earlier.iterations).clip(0)
    return later._replace(
        iterations=most,
        converged=earlier.converged & later.converged,
        skipped=earlier.skipped & later.skipped,
    )


def _scan(body: Callable[[S, Array], tuple[S, Any]], carry: S, length: int) -> tuple[S, Any]:
    """`lax.scan` over range(length), rematerialised. `body` must ignore indices past the end."""
    body = jax.checkpoint(body, prevent_cse=False)
    if length <= FLAT_SCAN:
        return lax.scan(body, carry, jnp.arange(length, dtype=jnp.int32))
    inner = math.isqrt(length)

    def stretch(carry: S, first: Array) -> tuple[S, Any]:
        return lax.scan(body, carry, first + jnp.arange(inner, dtype=jnp.int32))

    firsts = jnp.arange(0, length, inner, dtype=jnp.int32)
    carry, outputs = lax.scan(jax.checkpoint(stretch, prevent_cse=False), carry, firsts)
    return carry, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:length], outputs)
