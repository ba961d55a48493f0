"""Seeds, crossed with a grid and with an energy's own parameters, on named axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from proxjax._internal import checks, limits
from proxjax.hyper import Hyper, ranges
from proxjax.state import State, StepInfo, init, require_state
from proxjax.steps.contract import StepFunction
from proxjax.steps.proxlearn import step
from proxjax.training.train import train
from proxjax.trajectory import lanes
from proxjax.trajectory.history import History
from proxjax.trajectory.scan import Schedule

SEED_BYTES = 10_000  # that even the smallest state takes, as Python objects


class Study(NamedTuple):
    """Each array of `state` and `history` starts with the `axes`, which map names to values."""

    axes: dict[str, np.ndarray]
    state: State
    history: History

    def select(self, **values: float) -> "Study":
        """The runs with these values, without those axes."""
        places: dict[str, Any] = dict.fromkeys(self.axes, slice(None))
        for name, value in values.items():
            matches = np.flatnonzero(np.isclose(self.axes.get(name, []), value, rtol=1e-6, atol=0))
            if not len(matches):
                known = {name: axis.tolist() for name, axis in self.axes.items()}
                raise ValueError(f"{name}={value} is on none of the axes, {known}")
            places[name] = matches[0]
        index = tuple(places.values())
        kept = {name: axis for name, axis in self.axes.items() if name not in values}
        return Study(kept, *jax.tree.map(lambda a: a[index], (self.state, self.history)))


def study(
    start: State | Callable[[PRNGKeyArray], State],
    energy: Any,
    hyper: Hyper | Schedule,
    num_steps: int,
    *,
    seeds: int | Sequence[int] = 1,
    parameters: Mapping[str, Sequence[float]] | None = None,
    step_fn: StepFunction = step,
    **options: Any,
) -> Study:
    """`train` for every combination, as one sweep. The axes are the seed, the grid's, and then
    the parameters. Runs with one seed share their start and their noise.

    Args:
        start: a function from a seed's key to a state; or a state, to vary only the noise.
        energy: an energy; or with `parameters`, a function that builds one from them by keyword.
            They are traced, and `record` finds them in `state.extra`.
        hyper: one setting or a `grid`, or a schedule that returns either.
        seeds: how many, or which.
        parameters: the values of each of the energy's own parameters.
        options: the rest of `train`'s arguments.
    """
    numbers = range(checks.count("seeds", seeds)) if np.ndim(seeds) == 0 else seeds  # type: ignore
    limits.require_memory({"seeds are too many": len(numbers) * SEED_BYTES}, on_host=True)  # type: ignore
    chosen = [checks.count("seeds", seed, least=0) for seed in numbers]  # type: ignore[union-attr]
    own = {name: np.atleast_1d(checks.numbers(name, v)) for name, v in (parameters or {}).items()}
    of_grid = _grid_axes(lanes.setting_at(hyper, np.int32(0)) if callable(hyper) else hyper)
    for name, axis in [("seeds", np.array(chosen)), *own.items()]:
        if axis.ndim != 1 or not len(axis) or name in ("seed", *of_grid):
            raise ValueError(f"{name} must be a non-empty list of numbers, with a name of its own")
    axes = {"seed": np.array(chosen)} | of_grid | own
    settings = math.prod(map(len, of_grid.values()))

    starts = [_seeded(start, jax.random.key(chosen[0]))]
    lanes.require_memory(starts[0], math.prod(map(len, axes.values())))
    starts += [_seeded(start, jax.random.key(seed)) for seed in chosen[1:]]
    shape = (len(chosen), settings, *map(len, own.values()))
    seed_of, setting_of, *value_of = np.indices(shape).reshape(len(shape), -1)
    # The first one's structure: equal optimisers built apart do not compare equal.
    columns = zip(*map(jax.tree.leaves, starts), strict=True)
    states = jax.tree.unflatten(
        jax.tree.structure(starts[0]), [jnp.stack(c)[seed_of] for c in columns]
    )
    values = {name: own[name][i] for name, i in zip(own, value_of, strict=True)}
    states = states.replace(extra=jax.device_put(checks.cast(values, states.particles.dtype)))
    names = tuple(own)

    def in_lanes(hyper: Hyper) -> Hyper:
        return jax.tree.map(lambda a: a[setting_of] if np.ndim(a) else a, hyper)

    def with_parameters(state: State, build: Any, *rest: Any) -> tuple[State, StepInfo]:
        return step_fn(state, build(**{name: state.extra[name] for name in names}), *rest)

    crossed = (lambda k: in_lanes(hyper(k))) if callable(hyper) else in_lanes(hyper)
    stepper = with_parameters if own else step_fn
    result = train(states, energy, crossed, num_steps, step_fn=stepper, **options)
    sizes = tuple(map(len, axes.values()))
    return Study(axes, *jax.tree.map(lambda a: a.reshape(*sizes, *a.shape[1:]), result))


def _seeded(start: Any, key: PRNGKeyArray) -> State:
    state = start(key) if callable(start) else start
    require_state(state)
    if state.step.ndim:
        raise ValueError("start must be one cloud; study makes the batch")
    return state if callable(start) else state.replace(seed=init(key, np.zeros((1, 1))).seed)


def _grid_axes(hyper: Hyper) -> dict[str, np.ndarray]:
    """The lists whose product the settings are, slowest first; or one axis, "setting"."""
    if not isinstance(hyper, Hyper):
        raise TypeError(f"hyper must be a Hyper, got a {type(hyper).__name__}")
    given = {name: value for name, value, _ in ranges(hyper)} | hyper.extra
    given["epsilon"] = given.pop("epsilon")  # last, as by default it follows from the others
    columns = {name: np.asarray(value) for name, value in given.items() if np.ndim(value)}
    size, stride, axes = max(map(len, columns.values()), default=1), 1, {}  # type: ignore
    while stride < size:
        for name, column in columns.items():
            values = np.array(list(dict.fromkeys(column.tolist())))
            repeated = np.resize(values.repeat(stride), size)
            if (
                len(values) > 1
                and size % (stride * len(values)) == 0
                and (column == repeated).all()
            ):
                axes, stride = {name: values} | axes, stride * len(values)
                break
        else:
            return {"setting": np.arange(size)}
    return axes
