"""`study`: one sweep for all that can share a program, and one more for each size."""

import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from proxjax._internal import checks, hosts, limits
from proxjax._internal.program import embedded_arrays, users_numbers
from proxjax.hyper import Hyper, ranges
from proxjax.state import State, StepInfo, clouds_in, init, map_clouds
from proxjax.steps.contract import StepFunction, take_step
from proxjax.steps.proxlearn import step
from proxjax.studies.parameters import given, named_by, program_of, python_numbers, traceable
from proxjax.studies.result import Study, assembled, cells
from proxjax.training.train import TrainingError, train
from proxjax.trajectory import lanes
from proxjax.trajectory.history import History

EXACT_INTEGERS = 2**24  # in float32
SEED_BYTES = 10_000  # that even the smallest state takes, as Python objects

Axes = dict[str, np.ndarray]


def study(
    start: Any,
    energy: Any,
    hyper: Any,
    num_steps: int,
    *,
    seeds: int | Sequence[int] = 1,
    parameters: Mapping[str, Sequence[float]] | None = None,
    step_fn: StepFunction = step,
    **options: Any,
) -> Study:
    """`train` for every combination. The axes are the seed, the grid's, and then the parameters.

    Runs with one seed share their noise. `start`, `energy`, `hyper` and `record` are each given the
    parameters that they name, and all are in `state.extra`. One that only the energy takes is
    traced as a float if it can be, so that its values share one sweep. Any other, such as a size,
    is given as a Python number, with a sweep and a checkpoint file for each value.

    Args:
        start: a function from a seed's key to a state or a deep network; or one of those itself,
            to vary only the noise.
        energy: an energy, or a function that builds one from parameters. To draw its data anew
            for each seed, it may also name `seed`.
        hyper: one setting or a `grid`; or a function of `step`, of parameters or of both
            that returns either.
        seeds: how many, or which.
        parameters: the values of each.
        options: the rest of `train`'s arguments.
    """
    numbers = range(checks.count("seeds", seeds)) if np.ndim(seeds) == 0 else seeds  # type: ignore
    limits.require_memory({"seeds are too many": len(numbers) * SEED_BYTES}, on_host=True)  # type: ignore
    chosen = [checks.count("seeds", seed, least=0) for seed in numbers]  # type: ignore[union-attr]
    own = {name: np.atleast_1d(checks.numbers(name, v)) for name, v in (parameters or {}).items()}
    for name, axis in [("seeds", np.array(chosen)), *own.items()]:
        if axis.ndim != 1 or not len(axis) or name == "seed":
            raise ValueError(f"{name} must be a non-empty list of numbers, with a name of its own")
    record = options.pop("record", None)
    apart = {name for function in (start, hyper, record) for name in named_by(function, own)}
    if unused := own.keys() - apart - set(named_by(energy, own)):
        raise ValueError(f"parameters has {min(unused)!r}, which no start, energy or hyper takes")
    by_seed = {"seed": np.array(chosen)}
    redrawn = callable(energy) and "seed" in inspect.signature(energy).parameters

    @functools.cache
    def starts(*values: tuple[str, Any]) -> list[Any]:
        return _seeded(start, chosen, dict(values))

    def starts_for(values: dict[str, Any]) -> list[Any]:
        return starts(*((name, values[name]) for name in named_by(start, own)))

    def first_step(values: dict[str, Any], state: Any) -> Any:
        state = _holding(state, firsts)
        setting = lanes.settings_of(given("hyper", hyper, firsts, "step"), 0)
        setting = setting(state.step) if callable(setting) else setting
        return take_step(step_fn, state, given("energy", energy, firsts | values), setting, None)

    lists = {name: python_numbers(axis) for name, axis in (by_seed if redrawn else {}).items()}
    lists |= {name: python_numbers(axis) for name, axis in own.items()}
    firsts = {name: values[0] for name, values in lists.items()}
    apart |= {n for n, v in own.items() if v.dtype.kind in "iu" and abs(v).max() > EXACT_INTEGERS}
    candidates = {name: firsts[name] for name in own if name not in apart}
    traced = traceable(first_step, candidates, starts_for(firsts)[0])
    _require_same_functions(first_step, starts_for(firsts)[:2])
    sizes = {name: values for name, values in lists.items() if name not in traced}

    def sweep(values: dict[str, Any]) -> Study:
        setting = given("hyper", hyper, values, "step")
        of_grid = _grid_axes(
            lanes.setting_at(setting, np.int32(0)) if callable(setting) else setting
        )
        if both := own.keys() & of_grid:
            raise ValueError(f"{min(both)} must have a name of its own; the grid has that one")
        axes = ({} if redrawn else by_seed) | of_grid | {name: own[name] for name in traced}
        states = starts_for(values)
        states = [states[chosen.index(values["seed"])]] if redrawn else states
        rest = options | {"record": given("record", record, values, "a state")}
        return _sweep(states, energy, setting, num_steps, axes, traced, values, step_fn, rest)

    sweeps = [sweep(dict(zip(sizes, v, strict=True))) for v in itertools.product(*sizes.values())]
    return _joined(sweeps, sizes, by_seed, own) if sizes else sweeps[0]


def _require_same_functions(first_step: Callable[..., Any], starts: list[Any]) -> None:
    """The lanes share the first start's functions. Equal ones built apart differ in identity."""

    def numbers_used(state: Any) -> list[bytes]:
        program = program_of(first_step, {}, state)
        used = *program.constants, *embedded_arrays(program), *users_numbers(program, True)
        return [hosts.to_host(value).tobytes() for value in used]

    differ = len(set(map(jax.tree.structure, starts))) > 1
    if differ and numbers_used(starts[0]) != numbers_used(starts[1]):
        raise ValueError(
            "start must build the same functions for every key; hold an array that depends on the "
            "key in an Equinox module, and not in a closure"
        )


def _sweep(
    starts: list[Any],
    energy: Any,
    hyper: Any,
    num_steps: int,
    axes: Axes,
    traced: list[str],
    fixed: dict[str, Any],
    step_fn: StepFunction,
    options: dict[str, Any],
) -> Study:
    """All the runs that have these `fixed` values."""
    lengths = tuple(map(len, axes.values()))
    lanes.require_memory(starts[0], math.prod(lengths))
    settings = math.prod(len(axis) for name, axis in axes.items() if name not in ("seed", *traced))
    shape = (len(starts), settings, *(len(axes[name]) for name in traced))
    seed_of, setting_of, *value_of = np.indices(shape).reshape(len(shape), -1)
    # The first one's structure: equal optimisers built apart do not compare equal.
    columns = zip(*map(jax.tree.leaves, starts), strict=True)
    states = jax.tree.unflatten(
        jax.tree.structure(starts[0]), [jnp.stack(c)[seed_of] for c in columns]
    )
    values = {name: axes[name][i] for name, i in zip(traced, value_of, strict=True)}
    states = _holding(states, values | {k: np.full(len(seed_of), v) for k, v in fixed.items()})

    def with_parameters(state: Any, build: Any, *rest: Any) -> tuple[Any, StepInfo]:
        cloud = clouds_in(state)[0]
        # As floats: in JAX's integers 10**-k is 0, and n**2 may overflow.
        floats = {name: cloud.extra[name].astype(cloud.particles.dtype) for name in traced}
        return step_fn(state, given("energy", build, fixed | floats), *rest)

    label = ",".join(f"{name}={value}" for name, value in fixed.items())
    if label and options.get("checkpoint") is not None:
        path = Path(options["checkpoint"])
        options = options | {"checkpoint": path.with_stem(f"{path.stem},{label}")}
    job = (
        states,
        energy if traced else given("energy", energy, fixed),
        lanes.settings_of(hyper, setting_of),
    )
    try:
        result = train(*job, num_steps, step_fn=with_parameters if traced else step_fn, **options)
    except TrainingError as error:
        if not label:
            raise
        warnings.warn(f"{label}: {error}", RuntimeWarning, stacklevel=5)  # the others go on
        result = error.state, error.history
    return Study(axes, *jax.tree.map(lambda a: a.reshape(*lengths, *a.shape[1:]), result))


def _joined(sweeps: list[Study], sizes: dict[str, list], seeds: Axes, parameters: Axes) -> Study:
    """One study, from one for each combination of the sizes."""
    inner = _common_axes(sweeps)
    axes = (
        seeds | {name: axis for name, axis in inner.items() if name not in parameters} | parameters
    )
    order = [[*sizes, *inner].index(name) for name in axes]
    shape, entries = tuple(map(len, inner.values())), max(s.history.step.shape[-1] for s in sweeps)
    parts = zip(*((s.state, *_padded(s.history, entries)) for s in sweeps), strict=True)
    stacks = (np.stack([cells(one, shape) for one in part]) for part in parts)
    whole = (*map(len, sizes.values()), *shape)
    return assembled(axes, [stack.reshape(whole).transpose(order) for stack in stacks])


def _common_axes(sweeps: list[Study]) -> Axes:
    """Where a grid's values depend on a parameter, its axis holds their places in the list."""
    first = sweeps[0].axes
    if len({tuple((name, len(axis)) for name, axis in s.axes.items()) for s in sweeps}) > 1:
        raise ValueError("hyper must give a grid of one shape, whatever the parameters are")
    same = {name: all(np.array_equal(s.axes[name], first[name]) for s in sweeps) for name in first}
    return dict(
        (name, axis) if same[name] else (f"{name}_index", np.arange(len(axis)))
        for name, axis in first.items()
    )


def _padded(history: History, entries: int) -> History:
    """That of a sweep whose lanes all failed early, with the entries that a failed lane has."""
    time = history.step.ndim - 1

    def pad(a: Any, **how: Any) -> np.ndarray:
        widths = [(0, (axis == time) * (entries - a.shape[time])) for axis in range(a.ndim)]
        return np.pad(
            a, widths, **(how or {"constant_values": np.nan if a.dtype.kind == "f" else 0})
        )

    return jax.tree.map(pad, history)._replace(step=pad(history.step, mode="edge"))


def _holding(state: Any, values: dict[str, Any]) -> Any:
    """The state with these entries in each cloud's `extra`."""
    extra = jax.device_put(checks.cast(values, clouds_in(state)[0].particles.dtype))
    return map_clouds(lambda cloud: cloud.replace(extra=extra), state)


def _seeded(start: Any, seeds: list[int], values: dict[str, Any]) -> list[Any]:
    def one(seed: int) -> Any:
        key = jax.random.key(seed)
        state = given("start", start, values, "a key")(key) if callable(start) else start
        if not clouds_in(state) or not hasattr(state, "step"):
            raise TypeError(f"start must come from init or deep.init, got a {type(state).__name__}")
        if state.step.ndim:
            raise ValueError("start must be one cloud; study makes the batch")
        if callable(start):
            return state
        keys = iter([key] if isinstance(state, State) else jax.random.split(key, len(state.clouds)))
        return map_clouds(lambda c: c.replace(seed=init(next(keys), np.zeros((1, 1))).seed), state)

    first = one(seeds[0])
    lanes.require_memory(first, len(seeds))
    return [first, *map(one, seeds[1:])]


def _grid_axes(hyper: Hyper) -> dict[str, np.ndarray]:
    """The lists whose product the settings are, slowest first; or one axis, "setting"."""
    if not isinstance(hyper, Hyper):
        raise TypeError(f"hyper must be a Hyper, got a {type(hyper).__name__}")
    settings = {name: value for name, value, _ in ranges(hyper)} | hyper.extra
    settings["epsilon"] = settings.pop("epsilon")  # last, as by default it follows from the others
    columns = {name: np.asarray(value) for name, value in settings.items() if np.ndim(value)}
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
