"""The talk's experiments: their data, their recipes, and the command line that runs them."""

from proxjax.experiments.catalogue import EXPERIMENTS, Experiment
from proxjax.experiments.datasets import DataError
from proxjax.experiments.recipes import PaperRecipe
from proxjax.experiments.runner import Result, run_experiment
from proxjax.tabular import Plan

__all__ = [
    "EXPERIMENTS",
    "DataError",
    "Experiment",
    "PaperRecipe",
    "Plan",
    "Result",
    "run_experiment",
]
