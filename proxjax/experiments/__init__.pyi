from .catalogue import EXPERIMENTS as EXPERIMENTS
from .catalogue import Experiment as Experiment
from .datasets import DataError as DataError
from .recipes import PaperRecipe as PaperRecipe
from .recipes import Plan as Plan
from .runner import Result as Result
from .runner import run_experiment as run_experiment
