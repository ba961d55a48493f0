"""What an energy returns, and the energies that are made of others."""

import contextlib
import contextvars
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from proxjax._internal import checks
from proxjax._internal.functions import Function, hold
from proxjax._internal.program import inputs_used, trace
from proxjax.domains import Domain
from proxjax.energies.field import Field, field_of_function
from proxjax.state import State


class Variation(NamedTuple):
    """An energy's `value`, its first variation ψ (`potential`) and ∇ψ (`gradient`)."""

    value: Float[Array, ""]
    potential: Float[Array, " N"]
    gradient: Float[Array, "N p"]


T = TypeVar("T")
Energy = Callable[[Array, Array, Any], Any]

_current_state: contextvars.ContextVar[State | None] = contextvars.ContextVar("state", default=None)


def evaluate(energy: Energy, particles: Array, weights: Array, key: PRNGKeyArray) -> Variation:
    """Any energy's result, checked, and in the particles' dtype."""
    result = energy(particles, weights, key)
    wanted = "energy must return (value, potential, gradient)"
    if not isinstance(result, tuple | list) or len(result) != 3:
        raise ValueError(f"{wanted}; for a function of one particle, use Potential")
    parts = [jnp.asarray(part, particles.dtype) for part in result]
    shapes = [(), particles.shape[:1], particles.shape]
    options = {"include_default_message": True, "exception_type": ValueError}
    chex.assert_shape(parts, shapes, custom_message=wanted, **options)
    return Variation(*parts)


def evaluate_field(
    energy: Energy,
    particles: Array,
    weights: Array,
    key: PRNGKeyArray,
    points: Float[Array, "M p"],
    movers: Int[Array, " M"] | None,
) -> Field:
    """Any energy's field at the points. `movers` are the particles that would go there, if any."""
    arguments = particles, weights, key, points, movers
    if _has_own_field(energy):
        return energy._cloud_field(*arguments)  # type: ignore[attr-defined]
    return field_of_function(functools.partial(evaluate, energy), *arguments)


def treats_alike(energy: Energy) -> bool:
    """Whether it is known to ignore the particles' order, so that mass may pass between them."""
    return all(map(_has_own_field, summands(energy)))


def summands(energy: Energy) -> list[Energy]:
    """The energies that it is made of at this step, without their factors."""
    if isinstance(energy, Changing):
        return summands(energy.now(jax.random.key(0))[0])
    if isinstance(energy, Sum):
        return [part for _, term in energy.terms for part in summands(term.value)]
    return [energy]


def _has_own_field(energy: Energy) -> bool:
    # By its own class alone: one derived from it may have changed what a call returns.
    return "_cloud_field" in vars(type(energy))


@contextlib.contextmanager
def within(state: State) -> Iterator[None]:
    """Tell the energies that are called here the state's domain and its step number.

    Those are no arguments of theirs, so that they also reach one that a plain function hides.
    """
    token = _current_state.set(state)
    try:
        yield
    finally:
        _current_state.reset(token)


def current_domain() -> Domain:
    return Domain() if (state := _current_state.get()) is None else state.domain


def scalar(name: str, function: Callable[..., Array], *arguments: Array) -> Array:
    """The one number that a user's function must return, in the dtype of its arguments."""
    if isinstance(value := function(*arguments), tuple) and len(value) > 1:
        raise ValueError(f"{name} must return one number, got a tuple of {len(value)}")
    value = jnp.asarray(value, arguments[0].dtype)
    if value.size != 1:
        raise ValueError(f"{name} must return one number, got shape {value.shape}")
    return value.reshape(())


class Summable(eqx.Module):
    """An energy that adds and scales: `Risk(...) + 0.1 * Potential(...)`."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to `__rmul__`

    def __call__(self, particles: Array, weights: Array, key: PRNGKeyArray) -> Variation:
        raise NotImplementedError

    def __add__(self, other: Any) -> "Summable":
        if isinstance(other, numbers.Number) and other == 0:  # where `sum` starts
            return self
        return Sum(_terms(self) + _terms(other)) if callable(other) else NotImplemented

    def __radd__(self, other: Any) -> "Summable":
        return Sum(_terms(other) + _terms(self)) if callable(other) else self.__add__(other)

    def __mul__(self, factor: Any) -> "Summable":
        if callable(factor):
            return NotImplemented
        factor = checks.shaped("an energy's factor", factor, ())
        checks.finite("an energy's factor", factor)
        return Sum(tuple((factor * own, term) for own, term in _terms(self)))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Summable":
        return self * (1 / divisor)

    def __neg__(self) -> "Summable":
        return self * -1

    def __sub__(self, other: Any) -> "Summable":
        return self + -Sum(_terms(other)) if callable(other) else NotImplemented


class OnLattice(Summable):
    """An energy that may use a lattice, and reports one that is too coarse by `unless_coarse`."""

    @property
    def has_lattice(self) -> bool:
        return True

    def numbers_held(self, columns: int) -> int:
        """About how many numbers its lattice takes at once, for a cloud of so many coordinates."""
        raise NotImplementedError


def unless_coarse(fine: Any, result: T) -> T:
    """The result, or else NaN, which no sum of energies or plain function around them can hide."""
    return jax.tree.map(lambda part: jnp.where(fine, part, jnp.nan), result)


class Sum(Summable):
    """Energies, each with its factor."""

    terms: tuple[tuple[Any, Function], ...]

    def __call__(self, particles: Array, weights: Array, key: PRNGKeyArray) -> Variation:
        return Variation(*self._total(evaluate, particles, weights, key))

    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, *where: Any
    ) -> Field:
        return Field(*self._total(evaluate_field, particles, weights, key, *where))

    def _total(
        self, read: Callable[..., Any], particles: Array, weights: Array, key: Array, *rest: Any
    ) -> list[Array]:
        parts = []
        for index, (factor, term) in enumerate(self.terms):
            own_key = jax.random.fold_in(key, index) if index else key  # for its own minibatch
            result = read(term.value, particles, weights, own_key, *rest)
            parts.append([jnp.asarray(factor, particles.dtype) * part for part in result])
        return [sum(same[1:], same[0]) for same in zip(*parts, strict=True)]


class Changing(Summable):
    """An energy that is built anew at each step: for fresh data, or a V that changes with time.

    Args:
        build: a function of (step, key) that returns any energy, or a `deep.Risk`. It is traced
            by JAX, so all that changes must follow from `state.step` and from that step's key.
    """

    _build: Function

    def __init__(self, build: Callable[[Array, PRNGKeyArray], Any]) -> None:
        self._build = hold("build", build, "(step, key)")

    def now(self, key: PRNGKeyArray) -> tuple[Any, PRNGKeyArray]:
        """This step's energy, and a key for it to use."""
        if (state := _current_state.get()) is None:
            raise ValueError("Changing needs a step number; use variation(state, energy, hyper)")
        build_key, own_key = jax.random.split(key)
        if not callable(energy := self._build.value(state.step, build_key)):
            raise TypeError(f"build must return an energy, got a {type(energy).__name__}")
        return energy, own_key

    def require_change(self, *cloud: Any) -> None:
        """Refuse a `build` that draws from NumPy or a loader, since it is read only once."""

        def result(step: Array, key: PRNGKeyArray) -> Any:
            energy = self._build.value(step, key)
            return energy(*cloud, jax.random.key(0)) if callable(energy) else key

        if not any(inputs_used(trace(result, jnp.int32(0), jax.random.key(0)))[-2:]):
            raise ValueError(
                "build must use its step or its key. It is traced once, so NumPy or a loader would "
                "give the same data at every step; draw them by jax.random"
            )

    def __call__(self, particles: Array, weights: Array, key: PRNGKeyArray) -> Variation:
        energy, key = self.now(key)
        return evaluate(energy, particles, weights, key)

    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, *where: Any
    ) -> Field:
        energy, key = self.now(key)
        return evaluate_field(energy, particles, weights, key, *where)


def _terms(energy: Energy) -> tuple[tuple[Any, Function], ...]:
    return energy.terms if isinstance(energy, Sum) else ((1.0, Function.of(energy)),)
