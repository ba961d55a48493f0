"""Proximal mean-field learning (ProxLearn) in JAX."""

from proxjax import deep
from proxjax.checkpoint import CheckpointError, load
from proxjax.diagnostics import effective_sample_size, free_energy
from proxjax.energy import Potential, Risk
from proxjax.hyper import Hyper, Solver, grid
from proxjax.kernels import drift_potential, feature_matrix, interaction_matrix, predict
from proxjax.langevin import euler_maruyama
from proxjax.modules import module_cloud
from proxjax.neurons import (
    DenseNeuron,
    softmax_neuron,
    tanh_neuron,
    true_class_neuron,
)
from proxjax.paper import paper_step
from proxjax.prox import ProxInfo, prox_update
from proxjax.state import State, StepInfo, init
from proxjax.steps import langevin_step, step
from proxjax.sweeps import sweep
from proxjax.training import TrainingError, train
from proxjax.trajectory import History, run

__all__ = [
    "CheckpointError",
    "DenseNeuron",
    "History",
    "Hyper",
    "Potential",
    "ProxInfo",
    "Risk",
    "Solver",
    "State",
    "StepInfo",
    "TrainingError",
    "deep",
    "drift_potential",
    "effective_sample_size",
    "euler_maruyama",
    "feature_matrix",
    "free_energy",
    "grid",
    "init",
    "interaction_matrix",
    "langevin_step",
    "load",
    "module_cloud",
    "paper_step",
    "predict",
    "prox_update",
    "run",
    "softmax_neuron",
    "step",
    "sweep",
    "tanh_neuron",
    "train",
    "true_class_neuron",
]
