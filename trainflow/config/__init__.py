"""The experiment file, as frozen models."""

from trainflow.config.experiment import Experiment
from trainflow.config.loading import load_experiment, load_experiments

__all__ = ["Experiment", "load_experiment", "load_experiments"]
