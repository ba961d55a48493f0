"""A cloud's predictions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from proxjax._internal import blocks, checks, limits
from proxjax._internal.functions import Function
from proxjax._internal.jit import afresh, jitted
from proxjax._internal.meshes import alike
from proxjax.networks.mixture import features, mix
from proxjax.networks.neurons import Neuron, tanh_neuron
from proxjax.state import State, over_lanes, require_state, without_optimizer

TRIAL_SIZE = 4  # particles and rows on which two neurons are compared


def predict(
    state: State, x: PyTree, neuron: Neuron = tanh_neuron, weighted: bool = True
) -> Float[Array, "n *K"]:
    """The estimate Σ ρ_i Φ(θ_i, x), or the plain mean over particles if not `weighted`.

    A batch of states, as `sweep` returns, gives a batch of predictions. A cloud that was trained
    with another neuron refuses the default; inside `jit`, it gives NaN.
    """
    require_state(state)
    assumed = neuron is tanh_neuron
    if assumed and np.any(checks.visible(state.other_neuron)):
        raise ValueError(
            "neuron must be the one that this cloud was trained with, which is not the default "
            "tanh_neuron; pass it, as in predict(state, x, risk.neuron)"
        )
    flag = checks.numbers("weighted", weighted)  # traced, so that both values share a program
    call = _predict_by_tanh if assumed else _predict_by_any
    return call(checks.table("x", x), without_optimizer(state), Function.of(neuron), flag, assumed)


def _predict(x: PyTree, state: State, neuron: Function, weighted: Any, assumed: bool) -> Array:
    x, state = alike(x, state)

    def one(state: State) -> Array:
        weights = jnp.where(weighted, state.weights, 1 / len(state.weights))
        weights = jnp.where(assumed & state.other_neuron, jnp.nan, weights)
        return on_rows(
            functools.partial(mix, neuron.value, state.particles, weights), x, weights.dtype
        )

    return over_lanes(one, state)


# The default neuron reads nothing that could change, so its trace may be kept.
_predict_by_tanh, _predict_by_any = jitted(_predict), afresh(_predict)


def on_rows(network: Any, x: PyTree, dtype: Any) -> Array:
    """`network(x)`, in blocks of rows."""
    x = checks.cast(x, dtype)
    outputs = blocks.map_rows(network, x, blocks.row_width(network, x))
    limits.require_memory({"x has too many rows": limits.size_in_bytes(outputs)})
    return outputs


def differs_from_tanh(neuron: Neuron, particles: Array, x: PyTree) -> Bool[Array, ""]:
    """Whether `tanh_neuron` would predict something else. A hand-written copy of it does not."""
    columns = particles.shape[1]
    fits = hasattr(x, "shape") and x.ndim <= 2 and x.size // len(x) == columns - 2
    if neuron is tanh_neuron or not fits:
        return jnp.array(neuron is not tanh_neuron)
    rng = np.random.default_rng(0)
    scales = np.geomspace(0.3, 10, TRIAL_SIZE)[:, None] / np.sqrt(columns)
    trial = (
        scales * rng.normal(size=(TRIAL_SIZE, columns)),
        rng.normal(size=(TRIAL_SIZE, *x.shape[1:])),
    )
    cloud, rows = checks.cast(trial, particles.dtype)
    ours, default = (features(n, cloud, rows).reshape(-1) for n in (neuron, tanh_neuron))
    if ours.shape != default.shape:
        return jnp.array(True)
    return ~jnp.all(jnp.abs(jax.lax.stop_gradient(ours) - default) < 1e-4)
