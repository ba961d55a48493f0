"""The default step."""

from proxjax.energies.base import Energy, treats_alike
from proxjax.hyper import Hyper, Solver
from proxjax.state import State, StepInfo
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, move, variation
from proxjax.steps.reweigh import reweigh


@compile_step
def step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """One step of ProxLearn: Euler–Maruyama on the particles, then the proximal update.

    An energy that is a plain function may give each particle an equation of its own, and then no
    mass may pass between them. So the update is made for the built-in energies and their sums,
    but not for a `Functional`.
    """
    risk, _, gradient = variation(state, energy, hyper)
    state, drifted = move(state, gradient, hyper)
    if not treats_alike(energy):
        return advance(state), StepInfo(risk)
    state, solved = reweigh(state, drifted, hyper, solver)
    return advance(state), StepInfo(risk, *solved)
