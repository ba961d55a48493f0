"""Deep networks: clouds stacked with each other, and with finite Equinox layers.

Back-propagation gives each cloud its own ∂risk/∂output. From there its potential, its drift and
its proximal update are those of a shallow network.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from proxjax._internal import checks, optimizers
from proxjax._internal.functions import Function, hold
from proxjax._internal.jit import afresh
from proxjax._internal.meshes import alike, per_device
from proxjax.energies.base import Changing, Summable
from proxjax.energies.data import Data, Loss
from proxjax.hyper import Hyper, Solver
from proxjax.networks.mixture import first_variation, linearise, mix
from proxjax.networks.neurons import Neuron, tanh_neuron
from proxjax.networks.predict import on_rows
from proxjax.randomness import energy_key
from proxjax.state import Extra, State, StepInfo, over_lanes
from proxjax.steps.contract import compile_step
from proxjax.steps.parts import advance, move, variation
from proxjax.steps.reweigh import reweigh
from proxjax.trajectory.history import merge

__all__ = ["Cloud", "Network", "Risk", "init", "predict", "step"]


class Cloud(eqx.Module):
    """An infinitely wide layer, x -> Σ ρ_i Φ(θ_i, x), with x added if `residual`."""

    state: State
    _neuron: Function
    residual: bool = eqx.field(static=True)

    def __init__(self, state: State, neuron: Neuron = tanh_neuron, residual: bool = False) -> None:
        other = jnp.full_like(state.other_neuron, neuron != tanh_neuron)
        self.state, self.residual = state.replace(other_neuron=other), residual
        self._neuron = hold("neuron", neuron, "(theta, x)")

    @property
    def neuron(self) -> Neuron:
        return self._neuron.value


class Network(eqx.Module):
    """The state of a deep run: its `layers`, its `clouds` and its `step`. Build it with `init`."""

    _arrays: tuple[Any, ...]
    _optimizer_state: Any
    _optimizer: Function
    _rest: Function  # what is left of the layers without their arrays

    @property
    def layers(self) -> tuple[Any, ...]:
        both = zip(self._arrays, self._rest.value, strict=True)
        return tuple(a if isinstance(a, Cloud) else eqx.combine(a, rest) for a, rest in both)

    @property
    def clouds(self) -> list[State]:
        return [layer.state for layer in self._arrays if isinstance(layer, Cloud)]

    @property
    def step(self) -> Array:
        return self.clouds[0].step

    @property
    def extra(self) -> Extra:
        """That of its first cloud."""
        return self.clouds[0].extra

    def checkpoint_layout(self, of_cloud: Callable[[State], dict]) -> dict[str, Any]:
        """Its arrays as nested dicts, whose paths are a checkpoint's names."""

        def one(layer: Any) -> Any:
            if not isinstance(layer, Cloud):
                return layer
            return of_cloud(layer.state) | {"neuron": jax.tree.leaves(layer._neuron)}

        return {
            "layers": [one(layer) for layer in self._arrays],
            "optimizer": self._optimizer_state,
            "optimizer_arrays": jax.tree.leaves(self._optimizer),
        }


def init(layers: Sequence[Any], optimizer: optax.GradientTransformation | None = None) -> Network:
    """A network at step 0.

    Args:
        layers: in order; each a `Cloud`, or an Equinox module or function of one row.
        optimizer: trains the finite layers in the usual way, such as `optax.adam(1e-2)`. It is
            given a list with each layer's parameters, or None for one that has none.
    """
    seeds = [checks.visible(layer.state.seed) for layer in layers if isinstance(layer, Cloud)]
    if not seeds:
        raise ValueError("layers must hold at least one deep.Cloud")
    seen = [seed.tobytes() for seed in seeds if seed is not None]
    if len(set(seen)) < len(seen):
        raise ValueError("layers must have a different key for each cloud, or they share noise")
    trained = [_parameters(layer) for layer in layers]
    held, state, direction = _start_optimizer(trained, Function.of(optimizer or _FROZEN))
    ascends = (sign := checks.visible(direction)) is not None and sign > 0
    if jax.tree.leaves(trained) and (optimizer is None or ascends):
        raise ValueError("optimizer must descend, as optax.adam(1e-2) does, to train finite layers")
    arrays, rest = eqx.partition(tuple(layers), eqx.is_array)
    rest = tuple(None if isinstance(part, Cloud) else part for part in rest)  # `extra` may grow
    return Network(arrays, state, held, Function.of(rest))


_FROZEN = optax.set_to_zero()


@afresh
def _start_optimizer(trained: list[Any], optimizer: Function) -> tuple[Function, Any, Array]:
    return *optimizers.start(optimizer.value, trained), optimizers.direction(
        optimizer.value, trained
    )


class Risk(eqx.Module):
    """The mean loss of a `Network`. The arguments are those of `proxjax.Risk`, less the neuron."""

    data: Data

    def __init__(
        self,
        x: PyTree,
        y: ArrayLike,
        loss: Loss = optax.squared_error,
        *,
        sample_weight: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.data = Data(x, y, loss, sample_weight, batch_size)

    @per_device
    def __call__(self, network: Network, key: PRNGKeyArray) -> tuple[Array, list[Any]]:
        """The risk, and for each layer: (ψ, g) if it is a cloud, or else its gradient."""
        layers = network.layers

        def block(x: PyTree, y: Array, row_weights: Array) -> tuple[Array, list[Any]]:
            tape = []
            for layer in layers:
                output, pullback = jax.vjp(_with_parameters(layer), _parameters(layer), x)
                tape.append((layer, x, pullback))
                x = output
            risk, residual = jax.value_and_grad(self.data.risk)(x, y, row_weights)
            parts = []
            for layer, x, pullback in reversed(tape):
                gradient, below = pullback(residual)
                if isinstance(layer, Cloud):
                    gradient = first_variation(
                        linearise(layer.neuron, layer.state.particles, x), residual
                    )
                parts.append(gradient)
                residual = below
            return risk, parts[::-1]

        forward = functools.partial(_forward, layers)
        return self.data.total(block, key, forward, network.clouds[0].particles.dtype)


@compile_step
def step(
    network: Network, energy: Any, hyper: Hyper, solver: Solver | None = None
) -> tuple[Network, StepInfo]:
    """One ProxLearn step for each cloud, and one of the optimiser for the finite layers.

    The energy is a `deep.Risk`, a `Changing` that builds one, or a function of (network, key) that
    calls one.
    """
    wanted = "deep.step takes a network from deep.init, and a deep.Risk"
    if not isinstance(network, Network):
        raise TypeError(f"{wanted}; got a {type(network).__name__} as the network")
    key = energy_key(network.clouds[0])
    if isinstance(energy, Changing):
        energy, key = energy.now(key)
    if isinstance(energy, Summable):
        raise TypeError(f"{wanted}; got a proxjax.{type(energy).__name__} as the energy")
    risk, parts = energy(network, key)
    layers, infos = list(network._arrays), []
    for i, layer in enumerate(layers):
        if isinstance(layer, Cloud):
            gradient = variation(layer.state, _given(risk, *parts[i]), hyper).gradient
            state, solved = reweigh(*move(layer.state, gradient, hyper), hyper, solver)
            layers[i], parts[i] = eqx.tree_at(lambda c: c.state, layer, advance(state)), None
            infos.append(StepInfo(risk, *solved))
    trained = [_parameters(layer) for layer in layers]
    updates, kept = optimizers.update(network._optimizer, parts, network._optimizer_state, trained)
    info = functools.reduce(merge, infos)
    finite = jnp.isfinite(optax.tree.norm(updates))
    arrays = tuple(eqx.apply_updates(layers, updates))
    return (
        dataclasses.replace(network, _arrays=arrays, _optimizer_state=kept),
        info._replace(converged=info.converged & finite),
    )


def _given(*variation: Array) -> Callable[..., tuple[Array, ...]]:
    """An energy whose variation is already known."""
    return lambda *_: variation


def predict(network: Network, x: PyTree) -> Array:
    """The network's output for each row, with every cloud weighted. Takes a batch of networks."""
    return _predict(checks.table("x", x), network)


@afresh
def _predict(x: PyTree, network: Network) -> Array:
    x, network = alike(x, network)
    dtype = network.clouds[0].particles.dtype
    return over_lanes(
        lambda one: on_rows(functools.partial(_forward, one.layers), x, dtype), network
    )


def _forward(layers: Sequence[Any], x: PyTree) -> Array:
    for layer in layers:
        x = _apply(layer, x)
    return x


def _apply(layer: Any, x: PyTree) -> Array:
    if not isinstance(layer, Cloud):
        return jax.vmap(layer)(x)
    output = mix(layer.neuron, layer.state.particles, layer.state.weights, x)
    if layer.residual and output.shape != x.shape:
        raise ValueError(
            f"a residual cloud's neuron must keep the shape {x.shape[1:]}, got {output.shape[1:]}"
        )
    return x + output if layer.residual else output


def _parameters(layer: Any) -> Any:
    return None if isinstance(layer, Cloud) else eqx.filter(layer, eqx.is_inexact_array)


def _with_parameters(layer: Any) -> Callable[[Any, PyTree], Array]:
    return lambda values, x: _apply(layer if values is None else eqx.combine(values, layer), x)
