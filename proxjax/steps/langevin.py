"""Mean-field Langevin dynamics."""

from proxjax.energies.base import Energy
from proxjax.hyper import Hyper, Solver
from proxjax.state import State, StepInfo
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, move, variation


@compile_step
def langevin_step(
    state: State, energy: Energy, hyper: Hyper, solver: Solver | None = None
) -> tuple[State, StepInfo]:
    """`step` with the weights left alone: plain mean-field Langevin dynamics."""
    risk, _, gradient = variation(state, energy, hyper)
    state, _ = move(state, gradient, hyper)
    return advance(state), StepInfo(risk)
