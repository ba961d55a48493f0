"""Run one experiment, and score it on its test rows."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from proxjax.energies.risk import Risk
from proxjax.experiments.catalogue import Experiment
from proxjax.experiments.recipes import Job, PaperRecipe, Split, paper_job, planned_job
from proxjax.networks.predict import predict
from proxjax.state import State
from proxjax.tabular.table import Plan
from proxjax.training import archive
from proxjax.training.train import train
from proxjax.trajectory import History


class Result(NamedTuple):
    """`scores` has an entry for each β. With several, `state` and `history` have a lane each."""

    scores: list[dict[str, Any]]
    state: State
    history: History
    job: Job
    split: Split


def run_experiment(
    experiment: Experiment,
    recipe: Plan | PaperRecipe | None = None,
    *,
    seed: int = 0,
    steps: int | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Result:
    """Train by the recipe, the experiment's default if None. Several β make one sweep.

    `steps` cuts the run short or extends it, and leaves any schedule as it is.
    """
    recipe, split = recipe or experiment.default, experiment.split(seed)
    if isinstance(recipe, Plan):
        job = planned_job(recipe, split, seed, _saved_penalty(checkpoint))
    else:
        job = paper_job(recipe, split, seed)
    state, history = train(
        job.state,
        job.energy,
        job.hyper,
        job.steps if steps is None else steps,
        step_fn=job.step_fn,
        record=jax.tree_util.Partial(_test_risks, job.test_energy),
        checkpoint=checkpoint,
    )
    columns: dict[str, Any] = {
        "beta": np.asarray(recipe.beta, float),
        "steps": state.step,
        "converged": history.converged.all(axis=-1),
    }
    for name, weighted in ("weighted", True), ("unweighted", False):
        columns[name] = _score(np.asarray(predict(state, job.x_test, job.neuron, weighted)), split)
        risk = history.record[name][..., -1]
        columns[f"{name}_risk"] = np.where(np.isfinite(risk), risk, None)
    lanes = zip(*(np.ravel(column).tolist() for column in columns.values()), strict=True)
    scores = [
        {"seed": seed, **dict(zip(columns, lane, strict=True)), **job.chosen} for lane in lanes
    ]
    return Result(scores, state, history, job, split)


def _saved_penalty(checkpoint: str | os.PathLike | None) -> float | None:
    if checkpoint is None or not (path := archive.real_path(checkpoint)).exists():
        return None
    return float(archive.read(path)[1]["hyper/weight_decay"].max())


def _test_risks(energy: Risk, state: State) -> dict[str, Any]:
    uniform = jnp.full_like(state.weights, 1 / len(state.weights))
    return {
        name: energy(state.particles, weights, jax.random.key(0))[0]
        for name, weights in (("weighted", state.weights), ("unweighted", uniform))
    }


def _score(prediction: np.ndarray, split: Split) -> np.ndarray:
    """Accuracy, or mean squared error."""
    if not split.classes:
        return np.mean((prediction - split.y_test) ** 2, axis=-1)
    labels = prediction.argmax(axis=-1) if split.classes > 2 else prediction > 0
    return np.mean(labels == split.y_test, axis=-1)
