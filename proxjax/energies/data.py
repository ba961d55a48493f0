"""Training rows: their weights in the risk, minibatches, and the loss on a block."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from proxjax._internal import blocks, checks
from proxjax._internal.functions import Function, hold

T = TypeVar("T")
Loss = Callable[[Array, Array], Array]

# Losses that would take other labels without complaint, and learn something else.
LABELS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    optax.sigmoid_binary_cross_entropy: (lambda y: (y >= 0) & (y <= 1), "between 0 and 1"),
    optax.softmax_cross_entropy: (lambda y: y >= 0, "probabilities"),
    optax.hinge_loss: (lambda y: np.abs(y) == 1, "-1 or 1"),
}


class Data(eqx.Module):
    """Rows (x, y) and the loss of a prediction of each. See `Risk` for the arguments."""

    x: PyTree
    y: Array
    sample_weight: Float[Array, " n"] | None
    _loss: Function
    batch_size: int | None = eqx.field(static=True)
    # What was seen of the rows, for checks that must wait until they are traced.
    _class_range: tuple[int, int] | None = eqx.field(static=True)
    _float32_error: str | None = eqx.field(static=True)

    def __init__(
        self,
        x: PyTree,
        y: ArrayLike,
        loss: Loss,
        sample_weight: ArrayLike | None,
        batch_size: int | None,
    ) -> None:
        self._loss = hold("loss", loss, "(prediction, y)")
        self.x = checks.table("x", x)
        self.y = checks.table("y", checks.numbers("y", y), loss is not optax.squared_error)
        rows = blocks.length(self.x)
        if len(self.y) != rows:
            raise ValueError(f"y must have as many rows as x, {rows}, got {len(self.y)}")
        self.sample_weight = None
        if sample_weight is not None:
            weights = checks.weights("sample_weight", sample_weight, rows)
            self.sample_weight = jax.device_put(weights / weights.mean())
        for known, (test, wanted) in LABELS.items():
            if loss is known:
                checks.require("y", self.y, test, f"{wanted} for {known.__name__}")
        self._class_range = None
        if self.y.dtype.kind in "iu" and (labels := checks.visible(self.y)) is not None:
            low, high = int(labels.min()), int(labels.max())
            if self._takes_class_numbers(max(high + 1, 2)):
                self._class_range = low, high
        wide = [("x", a) for a in jax.tree.leaves(self.x)] + [("y", self.y)]
        errors = (checks.lost_digits(name, a, np.float32) for name, a in wide if a.dtype == float)
        self._float32_error = next(filter(None, errors), None)
        batched = batch_size is not None and checks.count("batch_size", batch_size) < rows
        self.batch_size = checks.count("batch_size", batch_size) if batched else None

    @property
    def loss(self) -> Loss:
        return self._loss.value

    def total(
        self,
        function: Callable[[Any, Array, Array], T],
        key: PRNGKeyArray,
        network: Callable[[PyTree], Array],
        dtype: Any,
    ) -> T:
        """Add up `function(x, y, row_weights)` over blocks of this step's rows; they sum to 1.

        The blocks are sized for what `network(x)` holds in memory.
        """
        if self._float32_error and dtype == jnp.float32:
            raise ValueError(f"{self._float32_error}, or give float64 particles")
        rows = (self.x, self.y, self.sample_weight)
        if self.batch_size is not None:
            # With replacement, so that the cost does not depend on the table's length.
            chosen = jax.random.randint(key, (self.batch_size,), 0, len(self.y), jnp.int32)
            rows = jax.tree.map(lambda a: a[chosen], rows)
        x, y, weight = checks.cast(rows, dtype)
        row_weights = (jnp.ones(len(y), dtype) if weight is None else weight) / len(y)
        width = blocks.row_width(network, x)
        return blocks.sum_rows(
            lambda xy, own: function(xy[0], xy[1], own), (x, y), row_weights, width
        )

    def risk(self, prediction: Array, y: Array, row_weights: Array) -> Float[Array, ""]:
        """A block's part of the risk: summed over outputs, averaged over rows."""
        if not self.check(prediction.shape[1:]):
            y = y.astype(prediction.dtype)
        else:  # a negative number would count from the end
            row_weights = jnp.where((y >= 0) & (y < prediction.shape[1]), row_weights, jnp.nan)
        losses = jax.vmap(lambda f, target: jnp.sum(self.loss(f, target)))(prediction, y)
        return jnp.sum(row_weights * losses.astype(row_weights.dtype))

    def check(self, outputs: tuple[int, ...]) -> bool:
        """Refuse a y that would broadcast against the prediction; say if it holds class numbers."""
        if self.y.shape[1:] == outputs:
            return False
        if len(outputs) != 1 or outputs == (1,) or not self._takes_class_numbers(outputs[0]):
            raise ValueError(
                f"y must have the prediction's shape {(len(self.y), *outputs)}, got {self.y.shape}"
            )
        low, high = self._class_range or (0, 0)
        if low < 0 or high >= outputs[0]:
            raise ValueError(
                f"y must hold class numbers from 0 to {outputs[0] - 1}, got {low} to {high}; "
                "number them with np.unique(y, return_inverse=True)[1]"
            )
        return True

    def _takes_class_numbers(self, classes: int) -> bool:
        if self.y.ndim != 1 or not jnp.issubdtype(self.y.dtype, jnp.integer):
            return False
        row = jax.ShapeDtypeStruct((classes,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        try:
            return jax.eval_shape(lambda *row: self.loss(*row), *row).shape == ()
        except (TypeError, ValueError):  # it wants targets of the prediction's shape
            return False
