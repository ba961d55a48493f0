"""Choose the penalty, and when to stop, on held-out training rows."""

import dataclasses
import math

import numpy as np

from proxjax._internal import checks
from proxjax.steps.langevin import langevin_step
from proxjax.tabular.table import Plan, Table, outputs, rounded
from proxjax.training.train import train

PENALTIES = np.array([1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 2e-4])  # for up to 1,000 rows
LONG_TABLE = 4096  # past this many rows, one held-out tenth is enough
LONGER, MOST_ROUNDS, WORTHWHILE = 3, 2, 0.95


def complete(plan: Plan, table: Table, seed: int) -> Plan:
    """The plan with its `weight_decay` and `n_steps` filled in.

    One sweep a fold compares penalties. If a light one wins, the data reward a closer fit: the run
    is then made longer, and the penalty lighter, for as long as that lowers the held-out error.
    """
    rows = len(table.x)
    batch = plan.batch(rounded(rows)) or rows
    steps = min(max(400, 8 * rows // batch), 2000) if plan.n_steps is None else plan.n_steps
    first = dataclasses.replace(plan, n_steps=checks.count("n_steps", steps))
    free_penalty, free_length = plan.weight_decay is None, plan.n_steps is None
    penalties = PENALTIES * min(1, math.sqrt(1000 / rows))
    if not free_penalty:
        penalties = checks.shaped("weight_decay", plan.weight_decay, ()).reshape(1)
    folds = _folds(table, checks.count("n_folds", plan.n_folds, least=2), seed)
    if not folds or not (free_penalty or free_length):
        penalty = float(np.median(penalties)) if free_penalty else plan.weight_decay
        return dataclasses.replace(first, weight_decay=penalty)

    # A given penalty leaves only the length to choose, and that takes one fold.
    folds = folds if free_penalty else folds[:1]
    errors = np.array([_errors(first, penalties, table, held, seed) for held in folds])
    winner = errors.sum(axis=0).argmin()
    penalty = float(penalties[winner]) if free_penalty else plan.weight_decay
    best, error = dataclasses.replace(first, weight_decay=penalty), errors[0, winner]
    if not free_length or winner < len(penalties) - 3:
        return best
    for _ in range(MOST_ROUNDS):
        longer = dataclasses.replace(best, n_steps=LONGER * best.n_steps)
        penalties = best.weight_decay * np.array([1, 1 / LONGER] if free_penalty else [1])
        errors = _errors(longer, penalties, table, folds[0], seed)
        if not errors.min() < WORTHWHILE * error:
            break
        best = dataclasses.replace(longer, weight_decay=float(penalties[errors.argmin()]))
        error = errors.min()
    return best


def probabilities(logits: np.ndarray, two_classes: bool) -> np.ndarray:
    """In the layout of `Table.y`."""
    if two_classes:
        return np.exp(-np.logaddexp(0, -logits))
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def _folds(table: Table, count: int, seed: int) -> list[np.ndarray]:
    """Masks of held-out rows, each spread evenly over the classes or the targets' range."""
    rows = len(table.x)
    if rows < 2 * count:
        return []
    rank = table.y if table.y.ndim == 1 else table.y.argmax(1) if table.classes else table.y[:, 0]
    order = np.lexsort((np.random.default_rng(seed).random(rows), rank))
    position = np.argsort(order)
    if rows > LONG_TABLE:
        return [position % 10 == 5]
    return [position % count == fold for fold in range(count)]


def _errors(
    plan: Plan, penalties: np.ndarray, table: Table, held: np.ndarray, seed: int
) -> np.ndarray:
    """Each penalty's squared error on the held-out rows; for classes, that of the probabilities,
    which one confident mistake cannot swamp as it does the log loss."""
    rows = rounded(len(table.x))
    plan = dataclasses.replace(plan, weight_decay=penalties, batch_size=plan.batch(rows))
    if len(table.x) <= LONG_TABLE:
        rows -= rows // plan.n_folds
    # Without the weights this compiles in a third of the time, and ranks the penalties alike.
    states, history = train(
        table.start(plan, seed),
        table.take(~held).risk(plan, rows),
        plan.schedule(),
        plan.n_steps,
        step_fn=langevin_step,
        every=plan.n_steps,
        progress=False,
    )
    test = table.take(held)
    predictions = outputs(states, test.x, table.neuron(plan))
    if table.classes:
        predictions = probabilities(predictions, table.y.ndim == 1)
    squares = np.square(predictions - test.y).reshape(len(penalties), len(test.x), -1)
    return np.where(history.converged.all(axis=1), squares.sum(axis=2) @ test.weight, np.inf)
