"""Meta-learning as functions of tensors. Weights are (tasks, size) vectors, and nothing here reads a value back."""

from metasplit.meta.heads import adapt, ridge
from metasplit.meta.method import Method
from metasplit.meta.settings import InnerSettings, SolverSettings
from metasplit.meta.splits import Split, Window
from metasplit.meta.task import Objective, Outcome, Task

__all__ = [
    "InnerSettings",
    "Method",
    "Objective",
    "Outcome",
    "SolverSettings",
    "Split",
    "Task",
    "Window",
    "adapt",
    "ridge",
]
