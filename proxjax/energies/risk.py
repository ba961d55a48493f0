"""The risk of a shallow network."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from proxjax._internal.functions import Function, hold
from proxjax._internal.meshes import per_device
from proxjax._internal.program import current_trace
from proxjax.energies.base import Summable, Variation
from proxjax.energies.data import Data, Loss
from proxjax.energies.field import Field
from proxjax.networks.mixture import first_variation, linearise, mix, weighted_sum
from proxjax.networks.neurons import DenseNeuron, Neuron, tanh_neuron

_watch: contextvars.ContextVar[tuple | None] = contextvars.ContextVar("watch", default=None)


class Risk(Summable):
    """The mean loss of the network f = Σ ρ_i Φ(θ_i, ·). For squared loss, ψ = v + 2Uρ.

    Args:
        x: an array, or a tuple or dict of arrays, rows first.
        y: targets, shaped as the prediction; or class numbers, for a loss that takes them.
        neuron: any function of one particle and one row.
        loss: a function of one row's (prediction, y), summed over outputs. Optax's losses fit.
        sample_weight: each row's relative importance.
        batch_size: if given, each step draws this many rows afresh.
    """

    data: Data
    _neuron: Function

    def __init__(
        self,
        x: PyTree,
        y: ArrayLike,
        neuron: Neuron = tanh_neuron,
        loss: Loss = optax.squared_error,
        *,
        sample_weight: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._neuron = hold("neuron", neuron, "(theta, x)")
        self.data = Data(x, y, loss, sample_weight, batch_size)
        if isinstance(neuron, DenseNeuron):  # other neurons' shapes wait for the particles
            self.data.check((neuron.outputs,) if neuron.outputs else ())

    @property
    def neuron(self) -> Neuron:
        return self._neuron.value

    @per_device
    def __call__(
        self, particles: Float[Array, "N p"], weights: Float[Array, " N"], key: PRNGKeyArray
    ) -> Variation:
        # One from an inner trace may hold tracers that cannot leave it.
        if (watch := _watch.get()) and watch[0] == current_trace():
            watch[1].append(self)
        network = functools.partial(mix, self.neuron, particles, weights)

        def block(x: PyTree, y: Array, row_weights: Array) -> Variation:
            linearised = linearise(self.neuron, particles, x)
            prediction = weighted_sum(linearised[0], weights)
            risk, residual = jax.value_and_grad(self.data.risk)(prediction, y, row_weights)
            return Variation(risk, *first_variation(linearised, residual))

        return self.data.total(block, key, network, particles.dtype)

    @per_device
    def _cloud_field(
        self, particles: Array, weights: Array, key: PRNGKeyArray, points: Array, movers: Any
    ) -> Field:
        """For `proxjax.field`."""
        network = functools.partial(mix, self.neuron, particles, weights)

        def block(x: PyTree, y: Array, row_weights: Array) -> Field:
            residual = jax.grad(self.data.risk)(network(x), y, row_weights)
            return Field(*first_variation(linearise(self.neuron, points, x), residual))

        at_points = functools.partial(mix, self.neuron, points, points[:, 0])
        widest = max((network, len(particles)), (at_points, len(points)), key=lambda pair: pair[1])
        return self.data.total(block, key, widest[0], particles.dtype)


@contextlib.contextmanager
def risks_evaluated() -> Iterator[list[Risk]]:
    """A list that gains each `Risk` that is called, even by a plain function that hides it."""
    risks: list[Risk] = []
    token = _watch.set((current_trace(), risks))
    try:
        yield risks
    finally:
        _watch.reset(token)
