"""What a run reports."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int


class History(NamedTuple):
    """One entry for each window of `every` steps and a remainder, or for each step of `at`.

    Attributes:
        step: the step count at the window's end.
        risk: the energy before its last step.
        iterations: the most that any of its steps took.
        converged: whether all of them did. The last also answers for any steps past `at`.
        skipped: whether all of them were.
        record: `record(state)` at its end, or None.
        extra: the `extra` of its last step's info, or None.
    """

    step: Int[Array, " T"]
    risk: Float[Array, " T"]
    iterations: Int[Array, " T"]
    converged: Bool[Array, " T"]
    skipped: Bool[Array, " T"]
    record: Any
    extra: Any = None


History.__module__ = "proxjax.trajectory"  # the name that pickled estimators hold


def merge(earlier: Any, later: Any) -> Any:
    """The report on two stretches of steps together. It never hides a failure."""
    most = earlier.iterations + (later.iterations - earlier.iterations).clip(0)
    return later._replace(
        iterations=most,
        converged=earlier.converged & later.converged,
        skipped=earlier.skipped & later.skipped,
    )
