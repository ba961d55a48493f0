"""Training rows: their shares of the risk, minibatches, and the loss on a block."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from proxjax import blocks, checks
from proxjax.mixture import scratch

T = TypeVar("T")
Loss = Callable[[Array, Array], Array]


class Data(eqx.Module):
    """Rows (x, y) and the loss that judges a prediction of each. See `Risk` for the arguments."""

    x: PyTree
    y: Array
    sample_weight: Float[Array, " n"] | None
    loss: Loss = eqx.field(static=True)
    batch_size: int | None = eqx.field(static=True)

    def __init__(
        self,
        x: PyTree,
        y: ArrayLike,
        loss: Loss,
        sample_weight: ArrayLike | None,
        batch_size: int | None,
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function of (prediction, y), got {loss!r}")
        self.x = checks.table("x", x)
        self.y = checks.table("y", checks.numbers("y", y), loss is not optax.squared_error)
        rows = blocks.length(self.x)
        if len(self.y) != rows:
            raise ValueError(f"y must have as many rows as x, {rows}, got {len(self.y)}")
        self.sample_weight = None
        if sample_weight is not None:
            shares = checks.shares("sample_weight", sample_weight, rows)
            self.sample_weight = jnp.asarray(shares / shares.mean())
        self.loss = loss
        batched = batch_size is not None and checks.count("batch_size", batch_size) < rows
        self.batch_size = checks.count("batch_size", batch_size) if batched else None

    def total(
        self,
        function: Callable[[Any, Array, Array], T],
        key: PRNGKeyArray,
        network: Callable[[PyTree], Array],
        dtype: Any,
    ) -> T:
        """Add up `function(x, y, shares)` over blocks of this step's rows. Shares sum to 1.

        The blocks are sized for what `network(x)` holds in memory.
        """
        rows = (self.x, self.y, self.sample_weight)
        if self.batch_size is not None:
            # With replacement, so that the cost does not depend on the table's length.
            chosen = jax.random.randint(key, (self.batch_size,), 0, len(self.y), jnp.int32)
            rows = jax.tree.map(lambda a: a[chosen], rows)
        x, y, weight = checks.cast(rows, dtype)
        shares = (jnp.ones(len(y), dtype) if weight is None else weight) / len(y)
        width = scratch(network, x)
        return blocks.sum_rows(
            lambda xy, share: function(xy[0], xy[1], share), (x, y), shares, width
        )

    def risk(self, prediction: Array, y: Array, shares: Array) -> Float[Array, ""]:
        """A block's part of the risk: summed over outputs, averaged over rows."""
        if not self.check(prediction.shape[1:]):
            y = y.astype(prediction.dtype)
        losses = jax.vmap(lambda f, target: jnp.sum(self.loss(f, target)))(prediction, y)
        return jnp.sum(shares * losses.astype(shares.dtype))

    def check(self, outputs: tuple[int, ...]) -> bool:
        """Refuse a y that would broadcast against the prediction; say if it holds class numbers."""
        if self.y.shape[1:] == outputs:
            return False
        if self.y.ndim == len(outputs) == 1 and jnp.issubdtype(self.y.dtype, jnp.integer):
            row = jax.ShapeDtypeStruct(outputs, jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
            if outputs[0] > 1 and jax.eval_shape(self.loss, *row).shape == ():
                return True
        raise ValueError(
            f"y must have the prediction's shape {(len(self.y), *outputs)}, got {self.y.shape}"
        )
