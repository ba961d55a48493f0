"""Piecewise-linear features on quantile bins (Gorishniy, Rubachev and Babenko, 2022).

They let a neuron bend sharply in one column, as a tree does. They are centred but not rescaled, so
that the penalty still prefers a plain slope.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from proxjax.networks.neurons import BatchedNeuron, DenseNeuron, Factors

MAX_FEATURES = 768  # a wider table gets fewer bins a column
SAMPLED_ROWS = 20_000


class Bins(NamedTuple):
    """A ramp from 0 to 1 across each bin of each of `columns`, less its mean."""

    columns: Any
    starts: Float[Any, "C B"]
    slopes: Float[Any, "C B"]  # 0 for a bin that ties have emptied
    means: Float[Any, "C B"]

    def expand(self, x: Float[Any, "n d"], xp: Any = jnp) -> Float[Any, "n d+CB"]:
        ramps = xp.clip((x[:, self.columns, None] - self.starts[None]) * self.slopes[None], 0, 1)
        return xp.concatenate([x, (ramps - self.means[None]).reshape(len(x), -1)], axis=1)


def fit_bins(x: np.ndarray, count: int) -> Bins | None:
    """For the columns with more than two values; None if there is nothing to gain."""
    x = x[:: -(-len(x) // SAMPLED_ROWS)]
    columns = np.flatnonzero(((x > x.min(axis=0)) & (x < x.max(axis=0))).any(axis=0))
    count = min(count, MAX_FEATURES // max(len(columns), 1))
    if count < 3 or not len(columns):
        return None
    edges = np.quantile(x[:, columns], np.linspace(0, 1, count + 1), axis=0, method="nearest").T
    widths = np.diff(edges)
    slopes = (1 / np.where(widths > 1e-6, widths, np.inf)).astype(np.float32)
    bins = Bins(columns.astype(np.int32), edges[:, :-1], slopes, np.zeros_like(slopes))
    return bins._replace(
        means=bins.expand(x, np)[:, x.shape[1] :].mean(axis=0).reshape(slopes.shape)
    )


class BinnedNeuron(eqx.Module, BatchedNeuron):
    """A dense neuron on the columns and their bins, which are made only for the rows in hand."""

    bins: Bins
    dense: DenseNeuron = eqx.field(static=True)

    def size(self, features: int) -> int:
        return self.dense.size(features + self.bins.slopes.size)

    def factors(self, particles: Float[Array, "N p"], x: Float[Array, "n d"]) -> Factors:
        return self.dense.factors(particles, self.bins.expand(x))
