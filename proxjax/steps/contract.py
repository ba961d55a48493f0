"""What every step is given and must return, whether it is ours or a user's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from proxjax._internal import functions, limits
from proxjax._internal.jit import jitted
from proxjax.energies.base import Changing, Summable, within
from proxjax.energies.risk import Risk, risks_evaluated
from proxjax.hyper import Hyper, Solver, for_step, in_range
from proxjax.networks.predict import differs_from_tanh
from proxjax.state import State, StepInfo, clouds_in

StepFunction = Callable[..., tuple[Any, StepInfo]]

WORKING_COPIES = 6  # of the particles, that a step holds at once
LATTICE_NUMBERS = {1: 30, 2: 70, 3: 170}  # and for each particle, by the number of coordinates


class CompiledStep(jitted):
    """What `compile_step` returns. `plain` is the function as it was written."""

    def __init__(self, plain: StepFunction) -> None:
        @functools.wraps(plain, updated=())
        def checked(*args: Any, **named: Any) -> tuple[Any, StepInfo]:
            if named or not 3 <= len(args) <= 4:
                bound = inspect.signature(plain).bind(*args, **named)
                bound.apply_defaults()
                args = bound.args
            state, energy, hyper, solver = (*args, None)[:4]
            check_arguments(state, energy, hyper, solver)
            limits.require_memory({"particles are too many": working_bytes(state)})
            state, info = take_step(plain, state, energy, hyper, solver)
            return state, info._replace(converged=info.converged & is_sound(state))

        super().__init__(checked)
        self.plain = plain

    def __repr__(self) -> str:
        return f"<jitted step {getattr(self, '__name__', self.plain)}>"


def compile_step(step_fn: StepFunction) -> StepFunction:
    """A step as a jitted, checked function, for calling by hand. `run` needs no such thing."""
    return CompiledStep(step_fn)


def check_arguments(state: Any, energy: Any, hyper: Any, solver: Any) -> None:
    order = "the order is state, energy, hyper"
    if not clouds_in(state) or not hasattr(state, "step"):
        raise TypeError(f"state must come from init, got a {type(state).__name__}; {order}")
    if isinstance(energy, Hyper) or not callable(energy):
        raise TypeError(
            f"energy must be a Risk, a Potential or a function like them, "
            f"got a {type(energy).__name__}; {order}"
        )
    if isinstance(hyper, Summable) or not (isinstance(hyper, Hyper) or callable(hyper)):
        raise TypeError(f"hyper must be a Hyper, got a {type(hyper).__name__}; {order}")
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be a Solver or None, got a {type(solver).__name__}")


def working_bytes(state: Any) -> int:
    """About what one lane's step needs, beyond blocks of bounded size."""
    total = 0
    for cloud in clouds_in(state):
        size, columns = cloud.particles.shape[-2:]
        numbers = WORKING_COPIES * columns + LATTICE_NUMBERS.get(columns, 0)
        total += size * numbers * cloud.particles.dtype.itemsize
    return total


def take_step(
    step_fn: StepFunction, state: Any, energy: Any, hyper: Any, solver: Solver | None
) -> tuple[Any, StepInfo]:
    """One step, with its result checked for all but `is_sound`, which costs a pass."""
    if state.step.ndim:
        raise ValueError(f"state must be one cloud, got a batch of {len(state.step)}; use sweep")
    dtype = clouds_in(state)[0].particles.dtype
    hyper = for_step(hyper, dtype)
    plain = step_fn.plain if isinstance(step_fn, CompiledStep) else step_fn
    with risks_evaluated() as risks, within(clouds_in(state)[0]):
        result = plain(state, energy, hyper, solver)
        cloud = (state.particles, state.weights) if isinstance(state, State) else (state,)
        for changing in functions.find(Changing, energy):
            changing.require_change(*cloud)
    if not (isinstance(result, tuple) and len(result) == 2 and type(result[0]) is type(state)):
        raise TypeError(f"step_fn must return (state, info), got {_kinds(result)}")
    new, info = result
    if new.step is state.step:
        raise ValueError("step_fn must count its step: return advance(state)")
    if not isinstance(info, StepInfo):
        raise TypeError(
            f"step_fn must return a StepInfo as its info, got a {type(info).__name__}; "
            "fields of your own go in StepInfo(risk, extra={...})"
        )
    types: tuple[Any, ...] = (dtype, jnp.int32, bool, bool)
    fields = [jnp.asarray(value, kind) for value, kind in zip(info[:4], types, strict=True)]
    for name, field in zip(info._fields, fields, strict=False):
        if field.ndim:
            raise ValueError(f"step_fn must report one {name} for the cloud, got {field.shape}")
    risk, iterations, converged, skipped = fields
    converged &= jnp.isfinite(risk) & in_range(hyper) & (new.step > state.step)
    new = _note_neuron(new, risks or functions.find(Risk, energy))
    return new, StepInfo(
        risk, iterations, converged, skipped, jax.tree.map(jnp.asarray, info.extra)
    )


def is_sound(state: Any) -> Bool[Array, ""]:
    """Whether the particles are finite, and the weights finite and not negative."""
    total: Any = 0.0
    for cloud in clouds_in(state):
        # One sum, in which anything else turns into NaN, is quicker than a test of each number.
        total += jnp.sum(0 * cloud.particles) + jnp.sum(0 * jnp.sqrt(cloud.weights))
    return jnp.isfinite(total)


def _note_neuron(state: Any, risks: list[Risk]) -> Any:
    """The state, knowing whether `predict` may assume the default neuron for it."""
    if not isinstance(state, State) or not risks:
        return state
    others = [differs_from_tanh(risk.neuron, state.particles, risk.data.x) for risk in risks]
    return state.replace(other_neuron=jnp.stack(others).all())


def _kinds(result: Any) -> str:
    if isinstance(result, tuple):
        return f"({', '.join(type(item).__name__ for item in result)})"
    return f"a {type(result).__name__}"
