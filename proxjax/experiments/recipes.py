"""Turn a recipe and a split of the data into the arguments of a run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from proxjax.energies.risk import Risk
from proxjax.hyper import Hyper
from proxjax.networks.neurons import Neuron, softmax_neuron, tanh_neuron, true_class_neuron
from proxjax.state import State, init
from proxjax.steps.contract import StepFunction
from proxjax.steps.paper import paper_step
from proxjax.steps.proxlearn import step
from proxjax.tabular import table as tabular
from proxjax.tabular.table import Plan, Table
from proxjax.tabular.tuning import Search


class Split(NamedTuple):
    """Raw rows. Integer targets are class numbers."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    @property
    def classes(self) -> int:
        """How many there are; 0 for regression."""
        return int(max(self.y.max(), self.y_test.max())) + 1 if self.y.dtype.kind in "iu" else 0


class Job(NamedTuple):
    """A run that is ready to start, and how to judge it."""

    state: State
    energy: Risk
    hyper: Any
    steps: int
    step_fn: StepFunction
    test_energy: Risk
    neuron: Neuron  # for predictions
    x_test: np.ndarray  # scaled
    chosen: dict[str, float]


@dataclasses.dataclass(frozen=True)
class PaperRecipe:
    """The settings of the authors' scripts, for `paper_step`.

    Attributes:
        beta: one value, or several for a sweep.
        scale: maps (rows, training rows) to scaled rows.
        bias_range, weight_range: b and w start uniform within these of 0, and a in [0.9, 1.1].
            With more than two classes the neuron is a softmax, which has only w.
    """

    beta: float | Sequence[float]
    step_size: float
    epsilon: float
    n_steps: int
    scale: Callable[[np.ndarray, np.ndarray], np.ndarray]
    bias_range: float = 0.1
    weight_range: float = 2.0
    n_particles: int = 1000
    mass: float = 1.0
    noise_scale: float = 1.0


def paper_job(recipe: PaperRecipe, split: Split, seed: int) -> Job:
    if not split.classes:
        raise ValueError("a PaperRecipe is for classes: paper_step's flow ends at 2y")
    many, features = split.classes > 2, split.x.shape[1]
    x, x_test = (recipe.scale(rows, split.x) for rows in (split.x, split.x_test))

    def risk(x: np.ndarray, y: np.ndarray) -> Risk:
        if many:
            return Risk((x, tabular.encode(y, split.classes)), np.ones(len(y)), true_class_neuron)
        return Risk(x, 2 * y - 1, tanh_neuron)

    shape = (recipe.n_particles, split.classes * features if many else features + 2)
    unit = np.random.default_rng(seed).uniform(-1, 1, shape)
    particles = recipe.weight_range * unit
    if not many:
        particles[:, 0], particles[:, 1] = 1 + 0.1 * unit[:, 0], recipe.bias_range * unit[:, 1]
    beta = np.asarray(recipe.beta)
    return Job(
        state=init(jax.random.key(seed), particles, mass=recipe.mass),
        energy=risk(x, split.y),
        hyper=Hyper(beta, recipe.step_size, recipe.epsilon, noise_scale=recipe.noise_scale),
        steps=recipe.n_steps,
        step_fn=paper_step,
        test_energy=risk(x_test, split.y_test),
        neuron=softmax_neuron if many else tanh_neuron,
        x_test=x_test,
        chosen={},
    )


def planned_job(plan: Plan, split: Split, seed: int, penalty: float | None) -> Job:
    """What the estimators do. The test rows have no say in any choice.

    `penalty` is what the search chose when this run began, if it is being resumed. Another
    machine or version of JAX rounds differently, and would not choose quite the same.
    """
    moments = tabular.moments(split.x)

    def table(x: np.ndarray, y: np.ndarray) -> Table:
        targets = tabular.encode(y, split.classes) if split.classes else y
        return Table(tabular.standardise(x, *moments), targets, np.ones(len(y)), split.classes > 0)

    training, test = table(split.x, split.y), table(split.x_test, split.y_test)
    coldest = dataclasses.replace(plan, beta=float(np.max(plan.beta)))
    searched = plan.weight_decay is None
    with plan.traced_once():
        blend = Search(training, plan.n_folds, seed).choose(coldest)
        plan = dataclasses.replace(max(blend, key=lambda pair: pair[1])[0], beta=plan.beta)
        if searched:  # in float32, as a checkpoint holds it
            plan = dataclasses.replace(
                plan, weight_decay=penalty or float(np.float32(plan.weight_decay))
            )
        start = training.start(plan, seed)
    test.fitted_bins.update(training.fitted_bins)
    return Job(
        state=start,
        energy=training.risk(plan),
        hyper=plan.schedule(),
        steps=plan.n_steps,
        step_fn=step,
        test_energy=test.risk(dataclasses.replace(plan, batch_size=None)),
        neuron=training.neuron(plan),
        x_test=test.x,
        chosen={"weight_decay": plan.weight_decay},
    )
