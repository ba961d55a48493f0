"""The experiments as data. Change one with `dataclasses.replace`."""

import dataclasses
from collections.abc import Callable

import numpy as np

from proxjax.experiments import datasets
from proxjax.experiments.recipes import PaperRecipe, Split
from proxjax.tabular.table import Plan


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A data set and two ways to learn it.

    Attributes:
        load: gives the features, and class numbers or real targets.
        training_rows: how many of the first rows to train on; None for a random half.
        paper: the talk's settings, if it gave them.
        published: the talk's weighted and unweighted test accuracy, by β.
        default: ours.
        note: printed under the results.
    """

    load: Callable[[], datasets.Rows]
    training_rows: int | None = None
    paper: PaperRecipe | None = None
    published: dict[float, tuple[float, float]] = dataclasses.field(default_factory=dict)
    default: Plan = Plan()
    note: str = ""

    def split(self, seed: int) -> Split:
        x, y = self.load()
        if self.training_rows is None:
            order = np.random.default_rng([seed, 1]).permutation(len(x))  # not the start's stream
            x, y = x[order], y[order]
        cut = self.training_rows or len(x) // 2
        return Split(x[:cut], y[:cut], x[cut:], y[cut:])


def _zero_to_eight(x: np.ndarray, training: np.ndarray) -> np.ndarray:
    return 8 * (x - training.min(axis=0)) / np.ptp(training, axis=0)


EXPERIMENTS = {
    "wdbc": Experiment(
        datasets.wdbc,
        training_rows=399,
        paper=PaperRecipe(
            beta=(0.03, 0.05, 0.07),
            step_size=1e-3,
            epsilon=1,
            n_steps=250_000,
            scale=lambda x, _: x,
            weight_range=1,
            mass=1000 / (0.04 * 2**30),  # a density over the starting box, at each particle
        ),
        published={0.03: (0.9118, 0.9118), 0.05: (0.9294, 0.9118), 0.07: (0.9176, 0.9059)},
    ),
    "banana": Experiment(
        datasets.banana,
        paper=PaperRecipe(0.05, 1e-4, 10, 3_500, _zero_to_eight, bias_range=0.3),
        published={0.05: (0.551, 0.535)},
    ),
    "diabetes": Experiment(
        datasets.diabetes,
        paper=PaperRecipe(0.65, 1e-4, 1, 500_000, lambda x, training: x / training.max(axis=0)),
        published={0.65: (0.736, 0.731)},
    ),
    "twonorm": Experiment(
        datasets.twonorm,
        paper=PaperRecipe(1.95, 1e-4, 1, 10_000, lambda x, _: 8 * x),
        published={1.95: (0.972, 0.972)},
    ),
    "semeion": Experiment(
        datasets.semeion,
        training_rows=1000,
        paper=PaperRecipe(
            beta=0.5,
            step_size=1e-3,
            epsilon=10,
            n_steps=1_000_000,
            scale=lambda x, _: 2 * x - 1,
            weight_range=1,
            n_particles=100,
            noise_scale=0.01,
        ),
        note="The talk's test risk, for --paper: .74 at 1e4 steps, .44 at 1e5 and .20 at 1e6.",
    ),
    "sinusoid": Experiment(
        datasets.sinusoid,
        note="The talk has no published settings for its sinusoid; this one is our own.",
    ),
}
