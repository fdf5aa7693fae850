"""Meta-learning as functions of tensors. Weights are (tasks, size) vectors, and nothing here reads a value back."""

from metasplit.meta.inner import adapt
from metasplit.meta.task import Objective, Outcome, Task

__all__ = ["Objective", "Outcome", "Task", "adapt"]
